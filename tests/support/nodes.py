"""Checks of one node, with its small operands both as constants and as inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import pytest

from tests.support import engine, oracle

# One type of each width that the engine moves.
WIDTHS = [np.uint8, np.float16, np.float32, np.int64, str]


def counting(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """1, 2, 3 and so on. Strings are long enough to live on the heap."""
    numbers = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    if dtype is str:
        texts = [f"the element numbered {n}" for n in numbers.flat]
        return np.array(texts, object).reshape(shape)
    return numbers.astype(dtype)


def _operand(value: Any) -> np.ndarray | None:
    if value is None or isinstance(value, np.ndarray | np.generic):
        return None if value is None else np.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return array.astype(object)
    return array.astype(np.float32 if array.size else np.int64) if array.dtype == float else array


def forms(
    op_type: str, *operands: Any, **options: Any
) -> Iterator[tuple[onnx.ModelProto, engine.Inputs]]:
    """Models and their inputs. Python's ints and floats become int64 and float32."""
    named = [(f"x{i}", _operand(value)) for i, value in enumerate(operands)]
    options.setdefault("opset", 21)
    for fed in sorted({1, len(named)}):
        inputs = dict(named[:fed])
        yield engine.node_model(op_type, inputs, constants=dict(named[fed:]), **options), inputs


def agrees(op_type: str, *operands: Any, by: str = "onnxruntime", **options: Any) -> None:
    for model, inputs in forms(op_type, *operands, **options):
        oracle.assert_agrees(model, inputs, by)


def gives(wanted: Any, op_type: str, *operands: Any, **options: Any) -> None:
    """`wanted` is the one output, or a tuple of them all."""
    outputs = [_operand(item) for item in (wanted if isinstance(wanted, tuple) else [wanted])]
    for model, inputs in forms(op_type, *operands, outputs=len(outputs), **options):
        oracle.assert_same(engine.load(model, threads=2).run(inputs), outputs)


def fails(message: str, op_type: str, *operands: Any, **options: Any) -> None:
    """At load or in the run, whichever first knows the operands."""
    for model, inputs in forms(op_type, *operands, **options):
        with pytest.raises((engine.Refused, engine.RunError), match=message):
            engine.load(model).run(inputs)
