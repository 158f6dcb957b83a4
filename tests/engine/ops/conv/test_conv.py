import numpy as np
import pytest

from tests.support import engine, oracle

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def check(op_type, x, w, channels, attributes):
    """With constant weights and a bias, with weights that come with the request, and in float64."""
    inputs = {"x": floats(*x)}
    weights = {"w": floats(*w), "b": floats(channels)}
    model = engine.node_model(op_type, inputs, constants=weights, **attributes)
    oracle.assert_agrees(model, inputs, atol=1e-4)
    inputs["w"] = weights["w"]
    oracle.assert_agrees(engine.node_model(op_type, inputs, **attributes), inputs, atol=1e-4)
    # ONNX Runtime has no float64 kernel. With whole numbers, its float32 one is exact.
    inputs = {name: np.round(8 * value) for name, value in {**inputs, **weights}.items()}
    (exact,) = oracle.expected(engine.node_model(op_type, inputs, **attributes), inputs)
    beyond_float32 = 1 + 2.0**-30
    inputs = {k: np.float64(v) * (1 if k == "w" else beyond_float32) for k, v in inputs.items()}
    got = engine.load(engine.node_model(op_type, inputs, **attributes), threads=2).run(inputs)
    oracle.assert_same(got, [np.float64(exact) * beyond_float32], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 3, 40), (5, 3, 7), {"dilations": [3], "pads": [9, 2]}),
        ((1, 12, 600), (12, 1, 3), {"group": 12, "dilations": [9], "pads": [9, 9]}),
        ((2, 4, 9, 8), (6, 2, 3, 2), {"group": 2, "strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        ((1, 4, 9, 8), (8, 1, 3, 3), {"group": 4, "auto_pad": "SAME_UPPER"}),
        ((1, 19, 9, 8), (19, 1, 5, 3), {"group": 19, "strides": [1, 2], "pads": [0, 4, 6, 1]}),
        ((2, 32, 15, 13), (24, 32, 3, 3), {"pads": [1, 0, 2, 1]}),
        ((1, 5, 4, 4), (3, 5, 1, 1), {"pads": [2, 0, 0, 1]}),
        ((1, 3, 5, 6, 4), (4, 3, 2, 3, 3), {"pads": [1, 1, 0, 0, 1, 2], "strides": [1, 2, 1]}),
        ((1, 3, 4, 4, 4), (3, 1, 3, 3, 3), {"group": 3, "pads": [1] * 6}),
        ((1, 2, 3, 4, 3, 4), (3, 2, 2, 2, 2, 2), {"auto_pad": "VALID"}),
        ((0, 3, 5, 5), (4, 3, 3, 3), {}),
    ],
)
def test_conv(x, w, attributes):
    check("Conv", x, w, w[0], attributes)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((3, 10, 1, 1), (10, 16, 4, 4), {}),
        ((1, 4, 5, 400), (4, 48, 1, 6), {"pads": [1, 2, 3, 1]}),
        ((1, 6, 3000), (6, 20, 16), {"strides": [8], "pads": [4, 4]}),
        ((2, 4, 5, 4), (4, 3, 3, 2), {"strides": [2, 3], "output_padding": [1, 2], "group": 2}),
        ((1, 2, 5, 4), (2, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((1, 2, 5, 4), (2, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 5, 4), (2, 3, 3, 3), {"strides": [3, 2], "output_shape": [12, 8]}),
        ((1, 2, 3, 4, 3), (2, 2, 2, 3, 2), {"strides": [2, 2, 1], "dilations": [2, 3, 2]}),
        ((1, 2, 9, 8), (2, 3, 9, 7), {"strides": [7, 10], "dilations": [3, 6], "pads": [5] * 4}),
        ((1, 2, 9000), (2, 40, 6), {"strides": [5], "dilations": [7], "pads": [3, 1]}),
    ],
)
def test_conv_transpose(x, w, attributes):
    check("ConvTranspose", x, w, w[1] * attributes.get("group", 1), attributes)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize(
    ("activation", "apply"),
    [
        ({"activation": "Relu"}, lambda y: np.maximum(y, 0)),
        ({"activation": "Clip", "activation_params": [-0.5, 1.0]}, lambda y: y.clip(-0.5, 1)),
        ({"activation": "LeakyRelu", "activation_params": [0.5]}, lambda y: np.maximum(y, y / 2)),
    ],
)
def test_fused_conv_adds_before_it_activates(groups, activation, apply):
    x = {"x": floats(1, 8, 5, 5)}
    weights = {"w": floats(8, 8 // groups, 3, 3), "b": floats(8)}
    z = floats(1, 8, 3, 3)
    (plain,) = oracle.expected(engine.node_model("Conv", x, constants=weights, group=groups), x)
    model = engine.node_model(
        "FusedConv", x, 1, {**weights, "z": z}, domain="com.microsoft", group=groups, **activation
    )
    for rewrites in (True, False):
        oracle.assert_same(engine.load(model, rewrites=rewrites).run(x), [apply(plain + z)])


def test_an_image_without_channels_gives_the_bias():
    x = {"x": floats(1, 0, 3, 3)}
    constants = {"w": floats(2, 0, 3, 3), "b": np.float32([1, 2])}
    (y,) = engine.load(engine.node_model("Conv", x, constants=constants)).run(x)
    assert y.tolist() == [[[[1]], [[2]]]]


@pytest.mark.parametrize(
    ("w", "attributes", "message"),
    [
        ((4, 2, 3, 3), {}, "expect 2 input channels"),
        ((4, 3, 3), {}, "need rank 4"),
        ((4, 1, 3, 3), {"group": 3}, "multiple of group"),
        ((4, 3, 3, 3), {"group": 0}, "group must be at least 1"),
        ((4, 3, 3, 3), {"strides": [0, 1]}, "strides must be in"),
        ((4, 3, 3, 3), {"pads": [1, 1]}, "pads needs 4 values"),
        ((4, 3, 3, 3), {"pads": [1] * 4, "auto_pad": "VALID"}, "keep one of the two"),
        ((4, 3, 3, 3), {"pads": [1 << 40] * 4}, "too large"),
        ((4, 3, 3, 3), {"kernel_shape": [2, 2]}, "kernel_shape is"),
        ((4, 3, 3, 3), {"dilations": [3, 1]}, "window spans 7"),
        ((4, 3, 0, 3), {}, "is empty"),
    ],
)
def test_refusals_name_their_cause(w, attributes, message):
    x = {"x": floats(1, 3, 5, 5)}
    with pytest.raises(engine.Refused, match=message):
        engine.load(engine.node_model("Conv", x, constants={"w": floats(*w)}, **attributes))
