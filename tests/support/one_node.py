"""Seeded operands, and runs of a model of one node."""

import zlib
from typing import Any

import numpy as np
import numpy.typing as npt

from tests.support import engine, oracle


def normal(*shape: int, dtype: npt.DTypeLike = np.float32, seed: int = 0) -> np.ndarray:
    """Normal numbers. For an integer type they are whole, and from 1 to 9 in size."""
    random = np.random.default_rng([zlib.crc32(repr(shape).encode()), seed])
    values: np.ndarray = random.standard_normal(shape)
    if np.dtype(dtype).kind in "iu":
        sizes = random.integers(1, 10, shape)
        values = sizes * (np.sign(values) if np.dtype(dtype).kind == "i" else 1.0)
    return np.asarray(values).astype(dtype)


def _named(operands: tuple[Any, ...]) -> dict[str, Any]:
    return {f"x{i}": operand for i, operand in enumerate(operands)}


def run_node(op_type: str, *operands: Any, opset: int = 21, **options: Any) -> np.ndarray:
    """Our first output. The options are those of engine.node_model."""
    inputs = _named(operands)
    model = engine.node_model(op_type, inputs, opset, **options)
    return np.asarray(engine.load(model, threads=2).run(inputs)[0])


def check_node(
    op_type: str, *operands: Any, opset: int = 21, against: str = "onnxruntime", **options: Any
) -> None:
    """Compares all outputs with an oracle's."""
    inputs = _named(operands)
    model = engine.node_model(op_type, inputs, opset, **options)
    oracle.assert_agrees(model, inputs, against, atol=1e-4)
