"""Rewrites keep the results of the plain graph for NaN, infinities and extreme constants."""

import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import normal


def run(body, x, **constants):
    """The result and the profile, once the result is checked against ONNX Runtime's."""
    graph = f"g (float[{','.join(map(str, x.shape))}] x) => (float[] y) {{ {body} }}"
    model = engine.text_model(graph, 17, constants)
    (wanted,) = oracle.expected(model, {"x": x})
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    oracle.assert_agrees(model, {"x": x}, atol=1e-4 * float(largest))
    return wanted, engine.load(model).profile({"x": x})


def types(profile):
    return [step.op_type for step in profile]


@pytest.mark.parametrize(
    ("channels", "size", "attributes"),
    [(32, 12, "group=1"), (96, 12, "group=4"), (128, 27, "strides=[2,2]")],
)
@pytest.mark.parametrize("tail", ["y = Identity(c)", "y = LeakyRelu(c)"])
def test_winograd_keeps_nan_and_infinity_in_their_windows(channels, size, attributes, tail):
    x = normal(2, channels, size, size)
    x[0, 3, 1, 1], x[0, 20, 5, 6], x[0, 21, 6, 6], x[0, 9, -1, 0] = np.inf, -np.inf, np.inf, np.nan
    w = normal(channels, channels // (4 if "4" in attributes else 1), 3, 3, seed=1)
    w[::3, 3, 1, 1] = 0  # Zero times infinity is NaN.
    body = f"c = Conv <pads=[1,1,1,1], {attributes}> (x, w, b) {tail}"
    y, profile = run(body, x, w=w, b=normal(channels))
    assert "WinogradConv" in types(profile)
    assert np.isposinf(y).any() and np.isneginf(y).any() and np.isfinite(y[0]).mean() > 0.7


@pytest.mark.parametrize(
    ("outputs", "attributes", "op_type"),
    [(32, "group=1", "WinogradConv"), (32, "strides=[2,2]", "Conv"), (20, "group=1", "Conv")],
)
def test_a_first_layer_keeps_nan_and_infinity_in_their_windows(outputs, attributes, op_type):
    x = normal(2, 3, 14, 70)
    x[0, 0, 1, 1], x[0, 2, 7, 65], x[0, 1, -1, -1] = np.inf, -np.inf, np.nan
    body = f"c = Conv <pads=[1,1,1,1], {attributes}> (x, w, b) y = LeakyRelu(c)"
    y, profile = run(body, x, w=normal(outputs, 3, 3, 3, seed=1), b=normal(outputs))
    assert op_type in types(profile)
    assert np.isposinf(y).any() and np.isneginf(y).any() and np.isfinite(y[0]).mean() > 0.9


def test_winograd_adds_its_residual_beside_an_infinity():
    x = normal(1, 32, 12, 12)
    x[0, 0, 4, 4] = np.inf
    _, profile = run("c = Conv <pads=[1,1,1,1]> (x, w) y = Add(c, x)", x, w=normal(32, 32, 3, 3))
    assert types(profile) == ["Transpose", "WinogradConv", "Transpose"]


def test_winograd_does_not_overflow_where_the_result_is_finite():
    x = normal(1, 32, 12, 12)
    x[0, 0, 4:6, 4:6] = 3e38
    y, profile = run("y = Conv <pads=[1,1,1,1]> (x, w)", x, w=normal(32, 32, 3, 3) / 100)
    assert "WinogradConv" in types(profile) and np.isfinite(y).all()


def test_an_infinite_weight_rules_out_winograd():
    w = normal(32, 32, 3, 3)
    w[0, 0, 1, 1] = np.inf
    y, profile = run("y = Conv(x, w)", normal(1, 32, 14, 14), w=w)
    assert "WinogradConv" not in types(profile) and np.isinf(y[0, 0]).all()


def test_explicit_zeros_meet_an_infinite_depthwise_weight():
    w = normal(8, 1, 3, 3)
    w[0, 0, 0, 0] = np.inf
    body = "a = Conv(x, first) p = Pad(a, pads) y = Conv <group=8> (p, w)"
    constants = {"first": normal(8, 8, 1, 1), "pads": np.int64([0, 0, 1, 1] * 2), "w": w}
    y, _ = run(body, normal(1, 8, 5, 5), **constants)
    assert np.isnan(y[0, 0, 0]).all()


@pytest.mark.parametrize(
    ("op", "x", "w", "scale"),
    [("MatMul", (3, 4), (4, 4), (4,)), ("Conv", (1, 4, 2, 2), (4, 4, 1, 1), (4, 1, 1))],
)
def test_a_scale_is_not_folded_into_weights_that_it_would_overflow(op, x, w, scale):
    constants = {"w": normal(*w) * 1e25, "scale": normal(*scale) * 1e25}
    y, _ = run(f"p = {op}(x, w) y = Mul(p, scale)", normal(*x) * 1e-30, **constants)
    assert np.isfinite(y).all()


def test_gelu_of_minus_infinity_is_nan_as_in_its_formula():
    body = "a = Div(x, root) e = Erf(a) s = Add(e, one) p = Mul(x, s) y = Mul(p, half)"
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    y, profile = run(body, np.float32([-np.inf, np.inf, np.nan, -20, 1]), **numbers)
    assert types(profile) == ["Gelu"] and np.isnan(y[0])


def test_an_exponent_near_two_is_not_a_square():
    body = """s = Pow(x, almost) v = ReduceMean <axes = [-1]> (s) e = Add(v, small) r = Sqrt(e)
        y = Div(x, r)"""
    x = np.float32([[1, 2], [1, -2]])
    y, _ = run(body, x, almost=np.float32(2.00001), small=np.float32(1e-5))
    assert np.isnan(y[1]).all()


def test_a_float32_graph_keeps_a_constant_that_was_rounded_to_bfloat16():
    body = "a = Add(x, three) c = Clip(a, zero, six) p = Mul(x, c) y = Mul(p, sixth)"
    numbers = {"three": 3, "zero": 0, "six": 6, "sixth": 0.1669921875}
    _, profile = run(body, normal(9), **{name: np.float32(n) for name, n in numbers.items()})
    assert "HardSwish" not in types(profile)
