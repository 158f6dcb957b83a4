"""Quantized graphs become 8-bit products, and give what the graph as written gives."""

import gc

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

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


def wide_convolution(attributes, x, weights, weight_zero):
    """Compares the sums with the reference's, and returns whether the rule chose Winograd."""
    constants = {"w": weights, "xz": np.uint8(0), "wz": np.array(weight_zero or 0, weights.dtype)}
    operands = "x, w, xz" if weight_zero is None else "x, w, xz, wz"
    body = f"y = ConvInteger <pads = [1, 1, 1, 1] {attributes}> ({operands})"
    model = engine.text_model(f"g (uint8[N,64,H,W] x) => (y) {{ {body} }}", 19, constants)
    loaded = engine.load(model, threads=2)
    wanted = ReferenceEvaluator(model).run(None, {"x": x})[0]
    np.testing.assert_array_equal(loaded.run({"x": x})[0], wanted)
    return any("choose-int8-winograd" in step.rewrites for step in loaded.profile({"x": x}))


@pytest.mark.parametrize(
    ("attributes", "size", "weight_zero", "chosen"),
    [
        ("", 16, 0, True),
        # This one falls back on the direct algorithm as it runs.
        ("", 5, 0, True),
        (", strides = [2, 1]", 16, 0, False),
        (", dilations = [1, 2]", 16, 0, False),
    ],
)
def test_winograd_takes_only_plain_3x3_windows(attributes, size, weight_zero, chosen):
    random = np.random.default_rng(2)
    x = random.integers(0, 256, (2, 64, size, size), np.uint8)
    x[random.random(x.shape) < 0.8] = 0
    weights = random.integers(-128, 128, (128, 64, 3, 3), np.int8)
    assert wide_convolution(attributes, x, weights, weight_zero) == chosen


@pytest.mark.parametrize(
    ("dtype", "zero", "chosen"),
    [
        (np.int8, None, True),
        (np.int8, 3, False),
        (np.int8, [0] * 63 + [-128], False),
        (np.uint8, 128, True),
        (np.uint8, 0, False),
        (np.uint8, None, False),
    ],
)
def test_winograd_takes_only_symmetric_weights(dtype, zero, chosen):
    random = np.random.default_rng(2)
    x = random.integers(0, 256, (1, 64, 16, 16), np.uint8)
    weights = random.integers(0, 256, (64, 64, 3, 3), np.uint8).view(dtype)
    assert wide_convolution("", x, weights, zero) == chosen


def test_subgraphs_share_the_memory_for_winograd():
    random = np.random.default_rng(4)
    weights = {f"w{i}": random.integers(-9, 10, (256, 256, 3, 3), np.int8) for i in range(12)}
    branch = (
        "{0} () => (int32[1,256,32,32] y{0}) {{ y{0} = ConvInteger <pads=[1,1,1,1]> (x, {0}) }}"
    )
    body = " ".join(
        f"y{i} = If (c) <then_branch = {branch.format(f'w{i}')},"
        f" else_branch = {branch.format(f'w{i + 6}')}>"
        for i in range(6)
    )
    graph = f"g (uint8[1,256,32,32] x, bool c) => (y0, y1, y2, y3, y4, y5) {{ {body} }}"
    model = engine.text_model(graph, 19, weights)
    gc.collect()
    before = engine.memory_in_use()
    loaded = engine.load(model)
    assert engine.memory_in_use() - before < 1.7 * model.ByteSize() + (24 << 20)
    del loaded


def test_a_sum_overwrites_only_an_addend_that_nothing_else_reads():
    random = np.random.default_rng(3)
    constants = CONSTANTS | {"wide": random.integers(-63, 64, (64, 64, 3, 3), np.int8)}
    block = """
        c{n} = Conv <pads = [1, 1, 1, 1]> ({source}, w)
        cq{n} = QuantizeLinear(c{n}, t, u)
        cd{n} = DequantizeLinear(cq{n}, t, u)
        sum{n} = Add(d0, cd{n})
        q{n} = QuantizeLinear(sum{n}, t, u)
        d{n} = DequantizeLinear(q{n}, t, u)
    """
    # The first block's addend is also its input, and is read again by the second.
    body = f"""
        q0 = QuantizeLinear(x, s, u)
        d0 = DequantizeLinear(q0, s, u)
        w = DequantizeLinear(wide, step)
        {block.format(n=1, source="d0")}
        {block.format(n=2, source="d1")}
        y = Identity(q2)
    """
    model = engine.text_model(f"g (float[1,64,16,16] x) => (y) {{ {body} }}", 19, constants)
    inputs = {"x": random.normal(size=(1, 64, 16, 16)).astype(np.float32)}
    actual, wanted = engine.load(model).run(inputs)[0], oracle.expected(model, inputs)[0]
    errors = abs(actual.astype(int) - wanted)
    assert errors.max() <= 2
    assert errors.mean() < 0.02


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
