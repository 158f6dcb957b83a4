"""Precision bf16. On a CPU without it, the same models must give their float32 results."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import encoder, engine, oracle
from tests.support.one_node import normal


def rounded(values):
    if not engine.cpu_has_bf16():
        return values
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def error_of(actual, wanted):
    return np.abs(actual - wanted).max() / np.abs(wanted).max()


def assert_is_near_float32(actual, wanted, most=0.02):
    error = error_of(actual, wanted)
    assert 1e-4 < error < most if engine.cpu_has_bf16() else error < 1e-4


def assert_rounds_both_operands(op_type, x, w, bias=None, threads=1, **attributes):
    def model(weights):
        constants = {"w": weights} | ({} if bias is None else {"b": bias})
        return engine.node_model(op_type, {"x": x}, constants=constants, **attributes)

    (wanted,) = oracle.expected(model(rounded(w)), {"x": rounded(x)})
    (actual,) = engine.load(model(w), threads=threads, bf16=True).run({"x": x})
    assert actual.shape == wanted.shape and error_of(actual, wanted) < 1e-5


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(1, 96), (2, 35, 97), (300, 66), (20, 2100)])
def test_matmul(shape, threads):
    w = normal(shape[-1], 150, seed=1)
    assert_rounds_both_operands("MatMul", normal(*shape), w, threads=threads)


@pytest.mark.parametrize("threads", [1, 3])
def test_matmul_of_mostly_zeros(threads):
    x = np.maximum(normal(60, 400) - 1.5, 0)
    assert_rounds_both_operands("MatMul", x, normal(400, 520, seed=1), threads=threads)


def test_gemm_with_transposed_operands():
    x, w, bias = normal(70, 9), normal(100, 70, seed=1), normal(100, seed=2)
    assert_rounds_both_operands("Gemm", x, w, bias, transA=1, transB=1, alpha=0.5, beta=2.0)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((2, 72, 9, 9), (80, 72, 1, 1), {}),
        ((1, 72, 9, 9), (80, 72, 1, 1), {"strides": [2, 2]}),
        ((1, 3, 61, 61), (64, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ((1, 33, 12, 12), (40, 33, 3, 3), {"dilations": [2, 2], "pads": [2, 2, 2, 2]}),
        ((1, 45, 8, 8), (40, 45, 5, 5), {"pads": [1, 2, 0, 2]}),
        ((1, 70, 30), (96, 35, 3), {"group": 2}),
        ((1, 9, 5, 6, 7), (32, 9, 3, 3, 3), {}),
    ],
)
def test_direct_convolutions(image, weights, attributes, threads):
    w, bias = normal(*weights, seed=1), normal(weights[0], seed=2)
    assert_rounds_both_operands("Conv", normal(*image), w, bias, threads, **attributes)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("channels", "stride"), [(256, 1), (131, 1), (256, 2)])
def test_winograd_convolutions_are_close_and_confine_a_nan(channels, stride, threads):
    x, w = normal(1, channels, 10 * stride, 10 * stride), normal(200, channels, 3, 3, seed=1)
    model = engine.node_model(
        "Conv", {"x": x}, constants={"w": w}, pads=[1] * 4, strides=[stride] * 2
    )
    loaded = engine.load(model, threads=threads, bf16=True)
    assert_is_near_float32(loaded.run({"x": x})[0], oracle.expected(model, {"x": x})[0])
    x[0, 5, 3, 3] = np.nan
    (wanted,) = oracle.expected(model, {"x": x})
    np.testing.assert_array_equal(np.isnan(loaded.run({"x": x})[0]), np.isnan(wanted))


def test_a_separable_block():
    weights = {"a": normal(128, 40, 1, 1), "b": normal(128, 1, 3, 3), "c": normal(40, 128, 1, 1)}
    model = engine.text_model(
        """g (float[1,40,30,30] x) => (float[1,40,30,30] y) {
            wide = Conv (x, a)
            mixed = Conv <group = 128, pads = [1, 1, 1, 1]> (wide, b)
            y = Conv (mixed, c)
        }""",
        initializers=weights,
    )
    inputs = {"x": normal(1, 40, 30, 30, seed=1)}
    (actual,) = engine.load(model, bf16=True).run(inputs)
    assert_is_near_float32(actual, oracle.expected(model, inputs)[0])


def test_a_recurrent_layer():
    inputs = {"x": normal(9, 2, 80)}
    weights = {"w": normal(1, 384, 80, seed=1) / 8, "r": normal(1, 384, 96, seed=2) / 8}
    model = engine.node_model("LSTM", inputs, constants=weights, hidden_size=96)
    (actual,) = engine.load(model, bf16=True).run(inputs)
    assert_is_near_float32(actual, oracle.expected(model, inputs)[0])


@pytest.mark.parametrize(
    ("op_type", "x", "w", "attributes"),
    [
        ("MatMul", (5, 64), (64, 300), {}),
        ("MatMul", (5, 600), (600, 10), {}),
        ("Conv", (1, 64, 9, 9), (64, 1, 7, 7), {"group": 64}),
    ],
)
def test_short_narrow_and_depthwise_layers_stay_in_float32(op_type, x, w, attributes):
    inputs = {"x": normal(*x)}
    model = engine.node_model(op_type, inputs, constants={"w": normal(*w, seed=1)}, **attributes)
    oracle.assert_same(engine.load(model, bf16=True).run(inputs), oracle.expected(model, inputs))


def test_models_with_the_same_weights_keep_their_own_precision():
    inputs = {"x": normal(4, 128)}
    model = engine.node_model("MatMul", inputs, constants={"w": normal(128, 128, seed=1)})
    (wanted,) = oracle.expected(model, inputs)
    low, exact = engine.load(model, bf16=True), engine.load(model)
    assert_is_near_float32(low.run(inputs)[0], wanted)
    assert error_of(exact.run(inputs)[0], wanted) < 1e-6


@pytest.mark.parametrize("attention", ["ATTENTION", "OPTIMIZED_ATTENTION"])
def test_packed_requests_with_fused_attention(attention):
    model = encoder.encoder(getattr(encoder, attention), inner=160)
    requests = [encoder.sentences(7), encoder.sentences(33), encoder.sentences(12, 5)]
    loaded = engine.load(model, bf16=True)
    assert loaded.report.packs_tokens
    assert any("Attention" in step.op_type for step in loaded.profile(requests))
    for request, together in zip(requests, loaded.run_together(requests), strict=True):
        assert_is_near_float32(together[0], oracle.expected(model, request)[0])
        oracle.assert_same(together, loaded.run(request))
