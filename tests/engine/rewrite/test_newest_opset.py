"""A model that is merely exported at the newest opset runs as it did before."""

import numpy as np
import onnx
import pytest

from tests.support import engine, oracle
from tests.support.one_node import normal

CONSTANTS = {
    "w": normal(16, 16),
    "b": normal(16),
    "int8": normal(16, 16, dtype=np.int8),
    "s": np.float32(0.02),
    "zero": np.uint8(128),
    "filter": normal(16, 16, 3, 3),
    "image": np.int64([1, 16, 2, 2]),
}
BODIES = {
    "linear": "t = Transpose(w) g = Gemm(x, t, b) a = Add(g, x) y = Relu(a)",
    "quantized": """q = QuantizeLinear(x, s, zero) d = DequantizeLinear(q, s, zero)
        v = DequantizeLinear(int8, s) g = Gemm <transB = 1> (d, v, b) y = Relu(g)""",
    "casts": 'c = Cast <to = 1> (x) e = Celu(c) y = Einsum <equation = "ij,jk"> (e, w)',
    "image": """r = Reshape(x, image) c = Conv <pads = [1, 1, 1, 1]> (r, filter)
        u = DepthToSpace <blocksize = 2> (c) m = MeanVarianceNormalization(u)
        d = SpaceToDepth <blocksize = 2> (m) y = ReduceLogSumExp(d)""",
}


@pytest.mark.parametrize("name", BODIES)
def test_the_steps_are_those_of_opset_27(name):
    inputs = {"x": normal(4, 16)}
    old, new = (
        engine.load(
            engine.text_model(f"g (float[4,16] x) => (y) {{ {BODIES[name]} }}", n, CONSTANTS)
        )
        for n in (27, onnx.defs.onnx_opset_version())
    )
    assert [s.op_type for s in new.profile(inputs)] == [s.op_type for s in old.profile(inputs)]
    oracle.assert_same(new.run(inputs), old.run(inputs))


def test_no_operator_falls_back_to_its_function_body_in_a_later_opset():
    for op in engine.operators():
        if op.domain == "ai.onnx" and onnx.defs.has(op.name):
            assert onnx.defs.get_schema(op.name).since_version in op.versions, op.name


def test_a_quantized_gemm_may_have_leading_axes():
    inputs = {"x": normal(2, 4, 16)}
    model = engine.text_model(
        f"g (float[N,4,16] x) => (y) {{ {BODIES['quantized']} }}", 29, CONSTANTS
    )
    oracle.assert_agrees(model, inputs, "reference")
