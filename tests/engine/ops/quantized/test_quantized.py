"""Quantized operators. ONNX Runtime can saturate, so exact sums come from NumPy."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import engine, oracle
from tests.support.one_node import run_node

BYTES = [np.uint8, np.int8]
MICROSOFT = "com.microsoft"


def whole(dtype, *shape, seed=0, limit=128):
    """Values within `limit` of the middle of the type's range."""
    middle = 128 if dtype == np.uint8 else 0
    return np.random.default_rng(seed).integers(middle - limit, middle + limit, shape).astype(dtype)


def floats(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(size=shape), np.float32)


def scales(*shape, size=0.02):
    return np.asarray(np.random.default_rng(7).uniform(size, 2 * size, shape), np.float32)


def node(op_type, operands, fed=1, opset=21, **attributes):
    """The first `fed` operands are inputs, and the others constants."""
    named = {f"x{i}": value for i, value in enumerate(operands)}
    inputs = dict(list(named.items())[:fed])
    constants = dict(list(named.items())[fed:])
    return engine.node_model(op_type, inputs, opset, constants, **attributes), inputs


def assert_gives(model, inputs, wanted):
    for rewrites in (False, True):
        actual = engine.load(model, threads=1 + rewrites, rewrites=rewrites).run(inputs)[0]
        if wanted.dtype in BYTES:
            # Scales may be multiplied in another order, which moves a rare value by one step.
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            steps = abs(actual.astype(int) - wanted)
            assert steps.max() <= 1
            assert np.count_nonzero(steps) <= 1 + wanted.size // 100
        else:
            oracle.assert_same(actual, wanted, atol=1e-4)


def assert_agrees(op_type, operands, fed=1, judge="onnxruntime", **attributes):
    model, inputs = node(op_type, operands, fed, **attributes)
    assert_gives(model, inputs, oracle.expected(model, inputs, judge)[0])


@pytest.mark.parametrize("kind", ["UINT8", "INT8", "UINT16", "INT16", "UINT4", "INT4"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((), {}),
        ((1,), {"axis": 5}),
        ((3,), {"axis": 0}),
        ((70,), {"axis": -1}),
        ((3, 3, 70), {"axis": 1, "block_size": 2}),
        ((3, 5, 3), {"axis": 2, "block_size": 32}),
    ],
)
def test_each_granularity_and_integer_type(kind, shape, attributes):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind))
    zeros = np.random.default_rng(0).integers(0, 7, shape).astype(dtype)
    quantize = node("QuantizeLinear", [floats(3, 5, 70) * 3, scales(*shape), zeros], **attributes)
    oracle.assert_agrees(*quantize, "reference")
    values = oracle.expected(*quantize, "reference")[0]
    dequantize = node("DequantizeLinear", [values, scales(*shape), zeros], **attributes)
    oracle.assert_agrees(*dequantize, "reference", rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_ties_go_to_even_and_extremes_saturate(dtype):
    x = np.array([0.5, 1.5, -2.5, 1e30, -np.inf, np.inf, np.nan] * 9, np.float32)
    model, inputs = node("QuantizeLinear", [x, np.float32(1), dtype(1)])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert engine.load(model).run(inputs)[0].tolist() == [1, 3, -1, high, low, high, low] * 9


@pytest.mark.parametrize("x", [floats(70_001), abs(floats(5)), -abs(floats(33)), floats(4) * 0])
def test_dynamic_quantization(x):
    oracle.assert_agrees(*node("DynamicQuantizeLinear", [x], outputs=3), rtol=0, atol=0)


@pytest.mark.parametrize("a_type", BYTES)
@pytest.mark.parametrize("b_type", BYTES)
@pytest.mark.parametrize("fed", [1, 4])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_zero_shape", "b_zero_shape"),
    [
        ((7, 67), (67, 83), (), ()),
        ((2, 40, 64), (64, 130), (), (130,)),
        ((5, 9), (9, 4), (5,), (4,)),
        ((2, 1, 3, 9), (4, 9, 5), (2, 1, 3, 1), (4, 1, 5)),
        ((9,), (9, 4), (), ()),
        ((3, 9), (9,), (), ()),
        ((3, 0), (0, 4), (), ()),
    ],
)
def test_integer_products_are_exact(
    a_type, b_type, fed, a_shape, b_shape, a_zero_shape, b_zero_shape
):
    a, b = whole(a_type, *a_shape), whole(b_type, *b_shape, seed=1)
    a_zero, b_zero = whole(a_type, *a_zero_shape, seed=2), whole(b_type, *b_zero_shape, seed=3)
    by_row = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    wanted = (a.astype(np.int32) - by_row) @ (b.astype(np.int32) - b_zero)
    assert_gives(*node("MatMulInteger", [a, b, a_zero, b_zero], fed), wanted)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("columns", [(), (37,)])
def test_scaled_products(dtype, columns):
    a = [whole(dtype, 6, 50), scales(), whole(dtype, seed=1, limit=9)]
    b = [whole(np.int8, 50, 37, limit=64), scales(*columns), np.zeros(columns, np.int8)]
    y = [scales(size=0.5), whole(dtype, seed=2, limit=9)]
    assert_agrees("QLinearMatMul", a + b + y)
    bias = floats(37)
    to_float = [a[0], b[0], a[1], b[1], a[2], b[2], bias]
    assert_agrees("MatMulIntegerToFloat", to_float, domain=MICROSOFT)
    assert_agrees("DynamicQuantizeMatMul", [floats(2, 3, 50), *b, bias], domain=MICROSOFT)
    a[0], b[0] = a[0].T.copy(), b[0].T.copy()
    gemm = {"domain": MICROSOFT, "transA": 1, "transB": 1, "alpha": 0.5}
    assert_agrees("QGemm", [*a, *b, (bias * 999).astype(np.int32), *y], **gemm)
    assert_agrees("QGemm", a + b, **gemm)


CONVOLUTIONS = [
    ((2, 8, 9, 7), (20, 8, 1, 1), {}),
    ((1, 3, 17, 15), (70, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    ((2, 40, 6, 6), (16, 40, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
    ((1, 6, 9, 9), (4, 3, 2, 3), {"group": 2, "dilations": [2, 2], "pads": [0, 4, 5, 1]}),
    ((2, 70, 6, 5), (70, 1, 3, 3), {"group": 70, "pads": [1, 1, 1, 1]}),
    ((1, 5, 4, 4), (5, 1, 1, 1), {"group": 5}),
    ((2, 24, 17, 19), (24, 1, 5, 3), {"group": 24, "strides": [2, 3], "pads": [2, 0, 6, 4]}),
    ((1, 33, 9, 9), (33, 1, 3, 3), {"group": 33, "dilations": [2, 3], "pads": [1, 5, 2, 0]}),
    ((3, 48, 70), (48, 1, 7), {"group": 48, "pads": [6, 0]}),
    ((1, 8, 5, 5), (6, 4, 1, 1), {"group": 2}),
    ((2, 3, 11), (5, 3, 4), {"pads": [2, 1]}),
    ((1, 2, 4, 5, 3), (3, 2, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
]


@pytest.mark.parametrize(("x_shape", "w_shape", "attributes"), CONVOLUTIONS)
@pytest.mark.parametrize(("x_type", "w_type"), [BYTES, BYTES[::-1]])
@pytest.mark.parametrize(("fed", "after_relu"), [(1, False), (1, True), (2, False)])
def test_convolutions(x_shape, w_shape, attributes, x_type, w_type, fed, after_relu):
    x, w = whole(x_type, *x_shape), whole(w_type, *w_shape, seed=1)
    x_zero, w_zero = whole(x_type, seed=2), whole(w_type, len(w), seed=3, limit=5)
    if after_relu:
        x_zero = x_type(np.iinfo(x_type).min + 2)
    along_channels = (-1,) + (1,) * (w.ndim - 2)
    centred = [x.astype("f") - x_zero, w.astype("f") - w_zero.reshape(*along_channels, 1)]
    sums = oracle.expected(*node("Conv", centred, **attributes))[0].astype(np.int32)
    assert_gives(*node("ConvInteger", [x, w, x_zero, w_zero], fed, **attributes), sums)

    bias, w_scale = (floats(len(w)) * 999).astype(np.int32), scales(len(w))
    real = (sums + bias.reshape(along_channels)) * w_scale.reshape(along_channels) * 0.5
    wanted = np.clip(np.rint(real / 16) + 3, np.iinfo(x_type).min, np.iinfo(x_type).max)
    operands = [x, np.float32(0.5), x_zero, w, w_scale, w_zero, np.float32(16), x_type(3), bias]
    assert_gives(*node("QLinearConv", operands, 3 * fed - 2, **attributes), wanted.astype(x_type))


@pytest.mark.parametrize("dtype", BYTES)
def test_qlinear_family(dtype):
    def quantized(*shape, seed=0):
        return [
            whole(dtype, *shape, seed=seed),
            scales(size=0.02 + seed / 99),
            whole(dtype, limit=9),
        ]

    x, y = quantized(2, 3, 5, 6), [scales(size=0.0313), whole(dtype, seed=5, limit=9)]
    other, alike = quantized(3, 1, 6, seed=1), quantized(2, 3, 5, 6, seed=2)
    chances = [np.float32(1 / 256), dtype(np.iinfo(dtype).min)]
    for op_type, operands, attributes in [
        ("QLinearAdd", x + other + y, {}),
        ("QLinearMul", x + other + y, {}),
        ("QLinearSigmoid", x + chances, {}),
        ("QLinearLeakyRelu", x + y, {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", x + y, {}),
        ("QLinearAveragePool", x + y, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("QLinearConcat", y + x + alike, {"axis": 1}),
        ("QLinearWhere", [floats(5, 6) > 0, *x, *other, *y], {}),
    ]:
        assert_agrees(op_type, operands, domain=MICROSOFT, **attributes)


@pytest.mark.parametrize(("opset", "axes"), [(11, (1, 2)), (13, (1,))])
def test_qlinear_softmax_keeps_the_meaning_of_its_opset(opset, axes):
    x = whole(np.uint8, 2, 3, 4)
    powers = np.exp(x * 0.03)
    wanted = np.rint(powers / powers.sum(axes, keepdims=True) * 250).astype(np.uint8)
    operands = [x, np.float32(0.03), np.uint8(9), np.float32(1 / 250), np.uint8(0)]
    model, inputs = node("QLinearSoftmax", operands, domain=MICROSOFT, axis=1)
    model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    assert_gives(model, inputs, wanted)


def test_quantized_attention():
    operands = [whole(np.uint8, 2, 5, 16), whole(np.int8, 16, 48, limit=64), floats(48)]
    operands += [scales(size=0.01), scales(48, size=0.005), np.array([5, 3], np.int32)]
    operands += [np.uint8(120), np.zeros(48, np.int8)]
    assert_agrees("QAttention", operands, domain=MICROSOFT, num_heads=2)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("rows", "depth"), [(1, 96), (9, 96), (2, 70)])
@pytest.mark.parametrize("zeros", ["none", "packed", "float"])
def test_products_with_blocks_of_few_bits(bits, rows, depth, zeros):
    def unpack(packed):
        return (packed[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1).reshape(37, -1)

    a, b, scale, bias = (
        floats(rows, depth),
        whole(np.uint8, 37, 3, 4 * bits),
        scales(37, 3),
        floats(37),
    )
    packed = whole(np.uint8, 37, -(-3 * bits // 8), seed=1)
    given, zero = {
        "none": (None, np.full((37, 3), 1 << bits - 1)),
        "packed": (packed, unpack(packed)[:, :3]),
        "float": (floats(37, 3), floats(37, 3)),
    }[zeros]
    weights = (unpack(b) - zero.repeat(32, 1)) * scale.repeat(32, 1)
    sizes = {"K": depth, "N": 37, "bits": bits, "block_size": 32}
    model = node("MatMulNBits", [a, b, scale, given, None, bias], domain=MICROSOFT, **sizes)
    assert_gives(*model, (a @ weights[:, :depth].T + bias).astype(np.float32))


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "words"),
    [
        ("QuantizeLinear", [floats(2, 3), scales(4)], {}, r"\[3\] for axis 1"),
        ("QuantizeLinear", [floats(2, 3), scales(3)], {"axis": 2}, "axis 2"),
        ("QuantizeLinear", [floats(2, 5), scales(2, 2)], {"block_size": 2}, r"\[2,3\]"),
        ("DequantizeLinear", [whole(np.int8, 2, 3), scales(3), np.int8(0)], {}, "zero point"),
        ("MatMulInteger", [whole(np.int8, 2, 3), whole(np.int8, 4, 2)], {}, "3 elements"),
        (
            "MatMulInteger",
            [whole(np.int8, 2, 3), whole(np.int8, 3, 4), None, whole(np.int8, 3)],
            {},
            "zero point",
        ),
        (
            "MatMulNBits",
            [floats(1, 32), whole(np.uint8, 2, 1, 8), scales(2)],
            {"domain": MICROSOFT, "K": 32, "N": 2, "block_size": 32},
            "B must be 32 values",
        ),
        ("QLinearAdd", [whole(np.int8, 2), scales()], {"domain": MICROSOFT}, "input 3"),
    ],
)
def test_what_does_not_fit_is_refused(op_type, operands, attributes, words):
    with pytest.raises(engine.Refused, match=words):
        engine.load(node(op_type, operands, **attributes)[0])


def test_the_type_of_a_scale_is_checked_while_ranks_are_unknown():
    def model(scale):
        return engine.text_model(
            "g (uint8[] x) => (uint8[] y) { y = com.microsoft.QLinearSigmoid (x, s, z, s, z) }",
            initializers={"s": scale, "z": np.uint8(0)},
        )

    with pytest.raises(engine.Refused, match="float32 scale"):
        engine.load(model(np.float16(0.125)))
    (y,) = engine.load(model(np.float32(0.125))).run({"x": np.uint8([0, 255])})
    assert y.tolist() == [4, 8]


@pytest.mark.parametrize("dtype", ["float6_e2m3fn", "float6_e3m2fn"])
def test_float6_is_quantized_and_dequantized(dtype):
    x = np.linspace(-70, 70, 282, dtype=np.float32).reshape(-1, 2)
    scale, zero = np.float32([2, 8]), np.zeros(2, dtype)
    wanted = (x / scale).astype(dtype)
    for saturate in 0, 1:
        quantized = run_node("QuantizeLinear", x, scale, zero, opset=28, saturate=saturate)
        np.testing.assert_array_equal(quantized, wanted, strict=True)
    dequantized = run_node("DequantizeLinear", wanted, scale, zero, opset=28)
    np.testing.assert_array_equal(dequantized, wanted.astype(np.float32) * scale, strict=True)
