"""Quantized graphs become 8-bit products, and give what the graph as written gives."""

import numpy as np
import pytest

from tests.support import engine, oracle

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "s": np.float32(0.023),
    "t": np.float32(0.071),
    "u": np.uint8(120),
    "i": np.int8(-7),
    "filter": RANDOM.integers(-127, 128, (20, 20, 3, 3), np.int8),
    "matrix": RANDOM.integers(-127, 128, (20, 20), np.int8),
    "steps": RANDOM.uniform(0.001, 0.002, 20).astype(np.float32),
    "step": np.float32(0.002),
    "zeros": np.zeros(20, np.int8),
    "sums": RANDOM.integers(-999, 999, 20, np.int32),
    "bias": RANDOM.normal(size=20).astype(np.float32),
    "planes": RANDOM.normal(size=(20, 1, 1)).astype(np.float32),
}
CONVOLVED = """
    q = QuantizeLinear(x, s, {zero})
    d = DequantizeLinear(q, s, {zero})
    w = DequantizeLinear <axis = 0> (filter, steps, zeros)
    b = DequantizeLinear <axis = 0> (sums, steps)
    c = Conv <pads = [1, 1, 1, 1]> (d, w, b)
"""


def steps_of(body, shape=(2, 20, 7, 5), step=0.0):
    """Compares with ONNX Runtime, which may be `step` away on a few values."""
    sizes = ",".join(["N", *map(str, shape[1:])])
    model = engine.text_model(f"g (float[{sizes}] x) => (y) {{ {body} }}", 19, CONSTANTS)
    inputs = {"x": np.random.default_rng(1).normal(size=shape).astype(np.float32)}
    loaded = engine.load(model, threads=2)
    actual, wanted = loaded.run(inputs)[0], oracle.expected(model, inputs)[0]
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    errors = abs(actual.astype(float) - wanted)
    assert errors.max() <= step + 1e-4
    assert (errors > 1e-4).mean() < 0.01
    return [step.op_type for step in loaded.profile(inputs) if step.op_type != "Transpose"]


@pytest.mark.parametrize("zero", ["u", "i"])
def test_a_residual_block_stays_in_bytes(zero):
    body = """
        cq = QuantizeLinear(c, t, {zero})
        cd = DequantizeLinear(cq, t, {zero})
        sum = Add(d, cd)
        r = Relu(sum)
        rq = QuantizeLinear(r, s, {zero})
        rd = DequantizeLinear(rq, s, {zero})
        p = MaxPool <kernel_shape = [2, 2]> (rd)
        y = QuantizeLinear(p, s, {zero})
    """
    steps = steps_of((CONVOLVED + body).format(zero=zero), step=4)
    assert steps == ["QuantizeLinear", "Int8Conv", "MaxPool"]


@pytest.mark.parametrize(
    ("tail", "rest"),
    [
        ("y = Identity(c)", []),
        ("r = Relu(c) y = QuantizeLinear(r, t, i)", []),
        ("y = QuantizeLinear(c, t)", []),
        ("a = Add(x, c) y = Sigmoid(a)", []),
        ("r = Tanh(c) y = QuantizeLinear(r, s, u)", ["QuantizeLinear"]),
        ("y = QuantizeLinear(c, bias, zeros)", ["QuantizeLinear"]),
        ("r = Relu(c) y = Sub(r, c)", ["Relu", "Sub"]),
    ],
)
def test_what_follows_a_convolution(tail, rest):
    steps = steps_of(CONVOLVED.format(zero="u") + tail, step=1)
    assert steps == ["QuantizeLinear", "Int8Conv", *rest]


def test_pooling_between_different_scales_stays_in_floats():
    body = """
        q = QuantizeLinear(x, s, u)
        d = DequantizeLinear(q, s, u)
        p = MaxPool <kernel_shape = [2, 2]> (d)
        y = QuantizeLinear(p, t, u)
    """
    assert steps_of(body) == ["QuantizeLinear", "DequantizeLinear", "MaxPool", "QuantizeLinear"]


@pytest.mark.parametrize(
    ("axis", "product", "fused"),
    [
        (1, "m = MatMul(d, w) y = Add(bias, m)", True),
        (0, "y = Gemm <transB = 1, alpha = 0.5> (d, w, bias)", True),
        (0, "y = MatMul(d, w)", False),
        (1, "y = MatMul(x, w)", False),
    ],
)
def test_matrix_products_need_scales_along_the_columns(axis, product, fused):
    body = f"""
        q = QuantizeLinear(x, s, u)
        d = DequantizeLinear(q, s, u)
        w = DequantizeLinear <axis = {axis}> (matrix, steps, zeros)
        {product}
    """
    steps = steps_of(body, (9, 20))
    assert (steps == ["QuantizeLinear", "Int8MatMul"]) == fused
    assert steps.count("DequantizeLinear") <= 1


@pytest.mark.parametrize(
    ("product", "weights", "scale", "bias", "shape", "fused"),
    [
        ("MatMulInteger", "matrix", "step", "bias", (2, 3, 20), "Int8MatMul"),
        ("MatMulInteger", "matrix", "steps", "bias", (2, 3, 20), "Int8MatMul"),
        (
            "ConvInteger <pads = [1, 1, 1, 1]>",
            "filter",
            "step",
            "planes",
            (2, 20, 4, 20),
            "Int8Conv",
        ),
    ],
)
def test_a_dynamic_chain_becomes_one_product(product, weights, scale, bias, shape, fused):
    # With seven bits ONNX Runtime's products cannot saturate.
    body = f"""
        two = Constant <value = int8 {{2}}> ()
        w = Div({weights}, two)
        q, qs, qz = DynamicQuantizeLinear(x)
        both = Mul(qs, {scale})
        m = {product} (q, w, qz)
        f = Cast <to = 1> (m)
        real = Mul(f, both)
        biased = Add({bias}, real)
        sum = Add(biased, x)
        y = Relu(sum)
    """
    assert steps_of(body, shape) == ["DynamicQuantizeLinear", fused]


def test_convolutions_that_differ_only_in_their_windows_are_not_merged():
    tail = "e = Conv <pads = [2, 2, 0, 0]> (d, w, b) y = Sub(c, e)"
    assert steps_of(CONVOLVED.format(zero="u") + tail).count("Int8Conv") == 2
