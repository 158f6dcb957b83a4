"""Models that are off the specification in a way that has one sensible reading."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support import engine

X = np.array([[1, -2, 3], [-4, 5, 6]], np.float32)


@dataclass
class Misfit:
    code: str
    model: onnx.ModelProto
    expected: np.ndarray


def model_of(nodes: str, opset: int = 17, output: str = "float[] y") -> onnx.ModelProto:
    return engine.text_model(f"g (float[2,3] x) => ({output}) {{ {nodes} }}", opset)


def _misfit(
    code: str,
    nodes: str,
    expected: np.ndarray,
    opset: int = 17,
    edit: Callable[[onnx.ModelProto], object] = lambda _: None,
) -> Misfit:
    shape = ",".join(map(str, expected.shape))
    model = model_of(nodes, opset, f"float[{shape}] y")
    edit(model)
    return Misfit(code, model, expected)


def _add_twice(model: onnx.ModelProto) -> None:
    model.graph.initializer.extend([numpy_helper.from_array(X, "w")] * 2)


def _list_output_twice(model: onnx.ModelProto) -> None:
    model.graph.output.append(model.graph.output[0])


def _use_ir_3(model: onnx.ModelProto) -> None:
    model.ir_version = 3
    model.graph.initializer.append(numpy_helper.from_array(X, "w"))


FORM, MOVED = "attribute-other-form", "attribute-became-input"
AXIS_1 = "a = Constant <value = int64[1] {1}> ()"
MISFITS = {
    "int for float": _misfit(FORM, "y = LeakyRelu <alpha = 2> (x)", np.where(X > 0, X, 2 * X)),
    "float for int": _misfit(FORM, "y = Flatten <axis = 0.0> (x)", X.reshape(1, 6)),
    "list for int": _misfit(FORM, "y = Concat <axis = [1]> (x, x)", np.hstack([X, X])),
    "int for list": _misfit(FORM, "y = ReduceMax <axes = 1> (x)", X.max(1, keepdims=True)),
    "floats for ints": _misfit(FORM, "y = Transpose <perm = [1.0, 0.0]> (x)", X.T),
    "tensor for list": _misfit(FORM, "y = Transpose <perm = int64[2] {1, 0}> (x)", X.T),
    "name for type": _misfit(FORM, 'y = Cast <to = "FLOAT"> (x)', X),
    "axes attribute": _misfit(MOVED, "y = Unsqueeze <axes = [0]> (x)", X[None]),
    "bound attributes": _misfit(MOVED, "y = Clip <min = 0.0, max = 4.0> (x)", X.clip(0, 4)),
    "slice attributes": _misfit(
        MOVED, "y = Slice <starts = [1], ends = [3], axes = [1]> (x)", X[:, 1:]
    ),
    "pad attributes": _misfit(
        MOVED,
        "y = Pad <pads = [0, 1, 0, 0], value = 9.0> (x)",
        np.pad(X, [(0, 0), (1, 0)], constant_values=9),
    ),
    "axes input": _misfit("input-was-attribute", f"{AXIS_1} y = Unsqueeze (x, a)", X[:, None], 11),
    "old broadcast": _misfit("attribute-of-other-opset", "y = Add <broadcast = 1> (x, x)", 2 * X),
    "later default": _misfit(
        "attribute-of-other-opset",
        "s = Constant <value = int64[1] {6}> () y = Reshape <allowzero = 0> (x, s)",
        X.ravel(),
        13,
    ),
    "attribute twice": _misfit("attribute-repeated", "y = Flatten <axis = 1, axis = 1> (x)", X),
    "int32 shape": _misfit(
        "input-int32-for-int64",
        "s = Constant <value = int32[1] {6}> () y = Reshape (x, s)",
        X.ravel(),
    ),
    "float16 scales": _misfit(
        "input-float-width",
        "f = Constant <value = float[2] {1, 2}> () s = Cast <to = 10> (f) y = Resize (x, , s)",
        X.repeat(2, axis=1),
    ),
    "later operator": _misfit(
        "operator-of-other-opset", "y = HardSwish (x)", X * (X / 6 + 0.5).clip(0, 1), 13
    ),
    "later type": _misfit(
        "type-of-other-opset", "e = Equal (x, x) y = Cast <to = 1> (e)", np.ones_like(X), 9
    ),
    "unsorted": _misfit("nodes-unsorted", "y = Neg (b) b = Relu (a) a = Neg (x)", X.clip(None, 0)),
    "initializer twice": _misfit("initializer-repeated", "y = Add (x, w)", 2 * X, edit=_add_twice),
    "ir 3 initializer": _misfit("initializer-not-an-input", "y = Add (x, w)", 2 * X, 8, _use_ir_3),
    "spatial 0": _misfit(
        "batch-norm-not-spatial",
        """two = Constant <value = float[2] {2, 2}> () four = Mul (two, two)
           image = Unsqueeze <axes = [0]> (x)
           y = BatchNormalization <spatial = 0, epsilon = 0.0> (image, four, two, two, four)""",
        2 * X[None] - 2,
        8,
    ),
    "output twice": _misfit("declaration-repeated", "y = Neg (x)", -X, edit=_list_output_twice),
    "opset twice": _misfit(
        "opset-imported-twice", "y = Neg (x)", -X, edit=lambda m: m.opset_import.add(version=9)
    ),
    "no ir version": _misfit(
        "ir-version-unknown", "y = Neg (x)", -X, edit=lambda m: m.ClearField("ir_version")
    ),
    "untyped output": _misfit(
        "output-type-missing",
        "y = Neg (x)",
        -X,
        edit=lambda m: m.graph.output[0].ClearField("type"),
    ),
    "stale output": Misfit("declaration-stale", model_of("y = Neg (x)", output="float[6] y"), -X),
}
