"""Sample constants of every element type, and models that only return them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support import engine

EVERY_TYPE = [name for name, number in TensorProto.DataType.items() if number != 0]


def sample_of(type_name: str, raw: bool, name: str = "subject") -> TensorProto:
    """Five values, which is an odd count for the packed types, with the type's extremes."""
    data_type = TensorProto.DataType.Value(type_name)
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    if type_name == "STRING":
        return numpy_helper.from_array(np.array(["", "a", "é", "12", "x y"], object), name)
    if "INT" in type_name:
        bits = int(type_name.rpartition("INT")[2])
        lowest = 0 if type_name.startswith("U") else -(2 ** (bits - 1))
        values = np.array([lowest, lowest + 2**bits - 1, 1, 0, lowest + 1], object).astype(dtype)
    elif type_name.startswith("COMPLEX"):
        values = np.array([1 + 2j, -0.5j, 3, 0, 4 - 1j], dtype)
    else:
        values = np.array([0.5, 1, 2, 4, 1 if type_name == "FLOAT8E8M0" else 0]).astype(dtype)
    if raw:
        return numpy_helper.from_array(values, name)
    return helper.make_tensor(name, data_type, [5], values)


def model_returning(tensor: TensorProto, place: str = "initializer") -> onnx.ModelProto:
    """`place` is "initializer", "constant", or "subgraph" for an initializer in a branch."""
    output = helper.make_tensor_value_info(tensor.name, tensor.data_type, None)
    graph = helper.make_graph([], "holder", [], [output])
    if place == "constant":
        graph.node.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
    else:
        graph.initializer.append(tensor)
    model = engine.text_model("g () => () { yes = Constant <value = bool {1}> () }", opset=28)
    if place == "subgraph":
        branch = helper.make_node("If", ["yes"], ["y"], then_branch=graph, else_branch=graph)
        model.graph.node.append(branch)
        model.graph.output.append(helper.make_tensor_value_info("y", tensor.data_type, None))
    else:
        model.graph.CopyFrom(graph)
    model.ir_version = 14
    return model
