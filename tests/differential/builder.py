"""Seeded random small graphs, for comparing runtimes.

A graph grows by steps. A step may propose nonsense: it is kept only if ONNX Runtime runs it, gives
finite values, and gives the shape that ONNX's own inference gives.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.models.zoo import Tensors

OPSET = helper.make_opsetid("", 21)
MAX_ELEMENTS = 200_000


class Discarded(Exception):
    """The proposed node is invalid, or its right result is in doubt."""


def run_unoptimized(model: onnx.ModelProto, inputs: Tensors) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


class Graph:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._numbers = np.random.default_rng(seed)
        self.values: Tensors = {}
        self.inputs: Tensors = {}
        self.nodes: list[onnx.NodeProto] = []

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def picks(self, count: int, *choices: Any) -> list[Any]:
        return self.random.choices(choices, k=count)

    def chance(self, probability: float = 0.5) -> bool:
        return self.random.random() < probability

    def shape(self, name: str) -> list[int]:
        return list(self.values[name].shape)

    def axis(self, name: str) -> int:
        rank = len(self.shape(name))
        if rank == 0:
            raise Discarded
        return self.random.randrange(-rank, rank)

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"v{len(self.values)}"
        self.values[name] = np.asarray(value, dtype)
        return name

    def weight(self, shape: Sequence[int], scale: float = 1, offset: float = 0) -> str:
        return self.constant(self._numbers.uniform(-scale, scale, shape) + offset, np.float32)

    def input(self, shape: Sequence[int], scale: float = 2) -> str:
        name = self.weight(shape, scale)
        self.inputs[name] = self.values[name]
        return name

    def operand(self, shape: Sequence[int], scale: float = 1) -> str:
        return self.input(shape, scale) if self.chance(0.25) else self.weight(shape, scale)

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.values)}"
        node = helper.make_node(op, inputs, [name], **attributes)
        alone = self._model([node], [], [name])
        try:
            alone = onnx.shape_inference.infer_shapes(alone, strict_mode=True)
            (result,) = run_unoptimized(alone, {})
        except Exception as error:
            raise Discarded from error
        inferred = [dim.dim_value for dim in alone.graph.output[0].type.tensor_type.shape.dim]
        if inferred != list(result.shape) or result.size > MAX_ELEMENTS:
            raise Discarded
        if not np.all(np.abs(result) < 1e4):
            raise Discarded
        self.values[name] = result
        self.nodes.append(node)
        return name

    def finish(self, outputs: list[str]) -> onnx.ModelProto:
        """The model, with a random choice of its inputs' dimensions left free."""
        free_share = self.pick(0, 0.3, 1)
        used = {name for node in self.nodes for name in node.input}
        self.inputs = {name: value for name, value in self.inputs.items() if name in used}
        declared = [
            helper.make_tensor_value_info(
                name,
                onnx.TensorProto.FLOAT,
                [None if self.chance(free_share) else size for size in value.shape],
            )
            for name, value in self.inputs.items()
        ]
        model = self._model(self.nodes, declared, outputs)
        for output in model.graph.output:
            free = [None] * self.values[output.name].ndim
            output.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, free))
        return model

    def _model(
        self, nodes: list[onnx.NodeProto], inputs: list[onnx.ValueInfoProto], outputs: list[str]
    ) -> onnx.ModelProto:
        given = {"", *(value.name for value in inputs), *(node.output[0] for node in nodes)}
        needed = sorted({name for node in nodes for name in node.input} - given)
        constants = [numpy_helper.from_array(self.values[name], name) for name in needed]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(nodes, "random", inputs, results, constants)
        return helper.make_model_gen_version(graph, opset_imports=[OPSET])


Step = Callable[[Graph, str], str]


def grow(graph: Graph, first: str, steps: Sequence[Step]) -> onnx.ModelProto:
    """Chains a few steps. Some inner values are outputs too, which a fusion must not lose."""
    chain = [first]
    length = graph.random.randint(1, 6)
    while len(chain) <= length:
        kept = len(graph.nodes)
        try:
            chain.append(graph.pick(*steps)(graph, chain[-1]))
        except Discarded:
            del graph.nodes[kept:]
    return graph.finish([name for name in chain[1:-1] if graph.chance(0.15)] + chain[-1:])
