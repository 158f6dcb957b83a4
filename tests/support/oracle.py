"""Independent answers: ONNX Runtime, and ONNX's reference implementation."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from tests.support import engine


def expected(
    model: onnx.ModelProto, inputs: engine.Inputs, oracle: str = "onnxruntime"
) -> list[Any]:
    fed = {name: value for name, value in inputs.items() if value is not None}
    if oracle == "reference":
        return list(ReferenceEvaluator(model).run(None, fed))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    arrays = {name: np.asarray(v) if isinstance(v, np.generic) else v for name, v in fed.items()}
    return list(session.run(None, arrays))


def assert_same(actual: Any, wanted: Any, rtol: float = 1e-4, atol: float = 1e-5) -> None:
    """Same kind, type and shape. Floats are close, and everything else is equal."""
    if wanted is None or isinstance(wanted, list):
        assert type(actual) is type(wanted)
        for item, wanted_item in zip(actual or [], wanted or [], strict=True):
            assert_same(item, wanted_item, rtol, atol)
        return
    wanted = np.asarray(wanted)
    assert actual.shape == wanted.shape, f"shape {actual.shape}, expected {wanted.shape}"
    if wanted.dtype.kind in "OSU":
        assert actual.tolist() == wanted.tolist()
        return
    assert actual.dtype == wanted.dtype, f"type {actual.dtype}, expected {wanted.dtype}"
    if "float" in wanted.dtype.name:
        np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), rtol, atol)
    else:
        np.testing.assert_array_equal(actual, wanted)


def assert_agrees(
    model: onnx.ModelProto,
    inputs: engine.Inputs,
    oracle: str = "onnxruntime",
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> None:
    """We give the oracle's outputs, with rewrites on two threads and without them on one."""
    wanted = expected(model, inputs, oracle)
    for rewrites in (True, False):
        loaded = engine.load(model, threads=2 if rewrites else 1, rewrites=rewrites)
        assert_same(loaded.run(inputs), wanted, rtol, atol)
