"""Small files that stand for models of any size, for the tests of limits."""

from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from tests.support import engine
from tests.support.misfits import model_of

TERABYTES = {
    name: model_of(nodes)
    for name, nodes in {
        "fill": "s = Constant <value_ints = [1048576, 1048576]> () y = ConstantOfShape (s)",
        "expand": "s = Constant <value_ints = [1048576, 1048576, 2, 3]> () y = Expand (x, s)",
        "tile": "s = Constant <value_ints = [1048576, 1048576]> () y = Tile (x, s)",
        "overflow": "s = Constant <value_ints = [4611686018427387904, 4]> () y = Tile (x, s)",
        "range": "b = Constant <value_float = 1e13> () a = Sign (b) y = Range (a, b, a)",
    }.items()
}


def chain_of_functions(depth: int, calls: int, last: str = "Relu") -> onnx.ModelProto:
    """Each function calls the next one `calls` times."""
    model = model_of("y = my.F0 (x)")
    model.opset_import.add(domain="my", version=1)
    for level in range(depth):
        callee = last if level + 1 == depth else f"F{level + 1}"
        domain = "" if callee == "Relu" else "my"
        nodes = [
            helper.make_node(callee, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)
        ]
        model.functions.append(
            helper.make_function(
                "my", f"F{level}", ["v0"], [f"v{calls}"], nodes, model.opset_import
            )
        )
    return model


def nested_branches(depth: int) -> onnx.ModelProto:
    nodes = "r0 = Relu (x)"
    for level in range(depth):
        other = f"e () => (float[] o{level}) {{ o{level} = Neg (x) }}"
        inner = f"t () => (float[] r{level}) {{ {nodes} }}"
        nodes = f"r{level + 1} = If (c) <then_branch = {inner}, else_branch = {other}>"
    return engine.text_model(f"g (float[2] x, bool c) => (float[2] r{depth}) {{ {nodes} }}")


def sparse_model(indices: ArrayLike, dims: Sequence[int] = (2, 3)) -> onnx.ModelProto:
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "subject")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), dims)
    model = engine.text_model("g () => (float[A,B] y) { y = Identity(subject) }")
    model.graph.sparse_initializer.append(sparse)
    return model
