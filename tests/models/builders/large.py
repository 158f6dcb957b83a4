"""A model beyond the 2 GB that one protobuf message can hold."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.models.zoo import Tensors

WIDTH = 8192
LAYERS = 9


def perceptron(path: Path) -> list[Tensors]:
    random = np.random.default_rng(0)
    nodes, weights = [], []
    with (path.parent / "weights.bin").open("wb") as data:
        for layer in range(LAYERS):
            values = (random.random((WIDTH, WIDTH), np.float32) - 0.5) * (24 / WIDTH) ** 0.5
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=values.shape)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": "weights.bin", "offset": data.tell(), "length": values.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            values.tofile(data)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", weight.name], [f"y{layer}"]))
            nodes.append(helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, ["batch", WIDTH])
        for index in (0, LAYERS)
    )
    graph = helper.make_graph(nodes, "perceptron", [first], [last], weights)
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return [{"x0": random.standard_normal((2, WIDTH), np.float32)}]
