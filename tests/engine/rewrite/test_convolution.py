"""Each graph must give ONNX Runtime's answer, and run as the stated steps."""

import re

import numpy as np
import pytest

from tests.support import engine, oracle

RANDOM = np.random.default_rng(0)


def floats(*shape, low=-1.0):
    return RANDOM.uniform(low, 1, shape).astype(np.float32)


CONSTANTS = {
    "w": floats(16, 16, 1, 1),
    "w2": floats(16, 16, 1, 1),
    "w33": floats(16, 16, 3, 3) / 4,
    "w22": floats(16, 16, 2, 2),
    "halves": floats(16, 8, 2, 2),
    "depthwise": floats(16, 1, 3, 3),
    "expand": floats(48, 16, 1, 1),
    "expanded": floats(48, 1, 3, 3),
    "project": floats(16, 48, 1, 1) / 8,
    "widen": floats(128, 16, 1, 1),
    "w128": floats(128, 128, 3, 3) / 30,
    "bias": floats(16),
    "mean": floats(16),
    "var": floats(16, low=0.5),
    "channels": floats(16, 1, 1, low=0.5),
    "columns": floats(16),
    "zero": np.float32(0),
    "six": np.float32(6),
    "spatial_pads": np.int64([0, 0, 1, 0, 0, 0, 2, 1]),
    "twice": np.float32([1, 1, 2, 2]),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "nine": np.int64([9]),
    "narrow": floats(16, 4, 3, 3),
    "pair": floats(2),
    "in_two": np.int64([0, 2, -1]),
    "all_in_two": np.int64([1, 2, -1]),
    "split": np.int64([0, 2, 8, 12, 16]),
    "joined": np.int64([0, 16, 12, 16]),
}
NORM = "BatchNormalization({}, columns, bias, mean, var)"


def steps(body, shape=(2, 16, 12, 16), declared="N,16,12,16", opset=17, rank=4):
    """The steps between the transposition of x and that of y."""
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
    graph = f"g (float[{declared}] x) => (float[{','.join('?' * rank)}] y) {{ {body} }}"
    model = engine.text_model(graph, opset, used)
    inputs = {"x": floats(*shape)}
    oracle.assert_agrees(model, inputs, atol=2e-4)
    return " ".join(step.op_type for step in engine.load(model).profile(inputs))


def between_transposes(names):
    return f"Transpose {names} Transpose"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"a = Conv(x, w, bias)  b = {NORM.format('a')}  y = Clip(b, zero, six)", "Conv"),
        (
            f"a = ConvTranspose<group=2>(x, halves)  b = {NORM.format('a')}  y = Tanh(b)",
            "ConvTranspose",
        ),
        ("a = Conv(x, w)  b = Mul(channels, a)  c = Sub(six, b)  y = Div(c, channels)", "Conv"),
        ("a = Conv(x, w)  b = Add(x, a)  y = Relu(b)", "Conv"),
        ("a = Conv<pads=[1,1,1,1]>(x, w33)  b = Add(a, x)  y = Sigmoid(b)", "WinogradConv"),
        (
            "a = Pad(x, spatial_pads)  b = Conv(a, w)  c = Pad(b, spatial_pads)  y = Conv(c, w22)",
            "Conv Conv",
        ),
        (
            f"a = Conv(x, w)  b = Relu(a)  c = {NORM.format('b')}  d = Mul(c, six)  y = Relu(d)",
            "Conv BatchNormalization",
        ),
        # Near misses.
        ("a = Conv(x, w)  y = Mul(a, columns)", "Conv Mul"),
        ("a = Conv(x, w)  b = Relu(a)  y = Mul(b, channels)", "Conv Mul"),
        ("a = Conv(x, w)  b = Relu(a)  y = Add(b, x)", "Conv Add"),
        ("a = Conv(x, w)  b = Relu(a)  y = Sub(b, a)", "Conv Relu Sub"),
        ("a = Conv(x, w)  b = Add(a, x)  y = Mul(b, channels)", "Conv Mul"),
        ("a = Conv<group=16, pads=[1,1,1,1]>(x, depthwise)  y = Add(a, x)", "Conv Add"),
        ("a = Conv(x, w)  b = Pad(a, spatial_pads, six)  y = Conv(b, w22)", "Conv Pad Conv"),
    ],
)
def test_fusion(body, expected):
    assert steps(body).removeprefix("Pad ") == between_transposes(expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = AveragePool<kernel_shape=[3,3]>(x)", between_transposes("AveragePool")),
        ('y = Resize<mode="linear">(x, , twice)', between_transposes("Resize")),
        # Near misses.
        ("y = GlobalAveragePool(x)", "GlobalAveragePool"),
        ("y = Resize(x, , twice)", "Resize"),
    ],
)
def test_pools_and_interpolation_are_worth_their_own_transpositions(body, expected):
    assert steps(body) == expected


@pytest.mark.parametrize(
    "middle",
    [
        "b = MaxPool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1]>(a)",
        "b = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
        "b = LpPool<kernel_shape=[2,2]>(a)",
        "b = LRN<size=3, alpha=0.5>(a)",
        'b = Resize<mode="linear">(a, , twice)',
        "b = Resize(a, , twice)",
        "c, d = Split<axis=1>(a)  b = Concat<axis=-3>(d, c)",
        "c = Concat<axis=2>(a, a)  b = Slice(c, one, nine, two)",
        'b = Pad<mode="reflect">(a, spatial_pads)',
        "b = Softmax<axis=1>(a)",
        "c = GlobalAveragePool(a)  d = Conv(c, w)  e = Sigmoid(d)  b = Mul(a, e)",
        "c = ReduceMean<axes=[2,3]>(a)  b = Add(c, a)",
        "c = ReduceMax<axes=[1]>(a)  b = Mul(a, c)",
        "c = Greater(a, zero)  d = Cast<to=1>(c)  b = Where(c, d, channels)",
        "c = Transpose<perm=[0,2,3,1]>(a)  d = Softmax(c)  b = Transpose<perm=[0,3,1,2]>(d)",
        "c = Shape(a)  d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)  b = Resize(d, , , c)",
    ],
)
def test_the_layout_is_carried(middle):
    body = f"a = Conv(x, w)  {middle}  y = Conv(b, w2)"
    assert steps(body, declared="N,16,H,W").split().count("Transpose") == 2


def test_attributes_of_old_opsets_are_moved():
    body = """a = Conv(x, w)
              b = Slice<starts=[1], ends=[9], axes=[3]>(a)
              c = Pad<mode="edge", pads=[0,0,1,0,0,0,2,3]>(b)
              d, e = Split<axis=1, split=[3,13]>(c)
              f = Concat<axis=1>(e, d)
              y = Conv(f, w2)"""
    assert steps(body, opset=9).split().count("Transpose") == 2


@pytest.mark.parametrize(("axes", "rank"), [("2,3", 2), ("1", 3), ("2", 3), ("0,-1", 2)])
def test_reductions_that_drop_axes(axes, rank):
    ran = steps(f"a = Conv(x, w)  y = ReduceMean<axes=[{axes}], keepdims=0>(a)", rank=rank)
    assert ran.split().count("Transpose") == (1 if axes in ("2,3", "1") else 2)


def test_a_channels_last_model_is_never_transposed():
    body = """a = Transpose<perm=[0,3,1,2]>(x)
              b = Pad(a, spatial_pads)
              c = Conv(b, w22)
              d = Transpose<perm=[0,2,3,1]>(c)
              e = Add(d, bias)
              y = Relu(e)"""
    assert steps(body, shape=(2, 5, 6, 16), declared="N,5,6,16") == "Conv"


@pytest.mark.parametrize("shape", [(1, 16, 75, 130), (3, 16, 9, 8), (2, 16, 31, 200)])
@pytest.mark.parametrize(
    "window", ["pads=[1,1,1,1]", "strides=[2,2], pads=[0,0,1,1]", "strides=[5,1], pads=[9,0,9,0]"]
)
def test_separable_convolutions(shape, window):
    expand = "a = Conv(x, expand)  b = Clip(a, zero, six)"
    depthwise = f"c = Conv<group=48, {window}>(b, expanded)  d = HardSwish(c)"
    for body in (
        f"{expand}  {depthwise}  y = Conv(d, project, bias)",
        f"{expand}  {depthwise}  y = Identity(d)",
        f"c = Conv<group=16, {window}>(x, depthwise)  y = Conv(c, w)",
    ):
        assert steps(body, shape, "N,16,H,W") == between_transposes("SeparableConv")


def test_an_inverted_residual_is_one_step():
    body = """a = Conv(x, expand)
              b = Conv<group=48, pads=[1,1,1,1]>(a, expanded)
              c = Conv(b, project)
              y = Add(c, x)"""
    assert steps(body) == between_transposes("SeparableConv")


GATE = "m = ReduceMean<axes=[{}]>(a)  g = Sigmoid(m)  b = Mul(g, a)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("b = Concat<axis=1>(a, x, a)  c = Conv(b, project)  y = Add(c, x)", "PrologueConv"),
        (
            f"b = Concat<axis=1>(a, x)  c, d = Split<axis=1>(b)  e = {NORM.format('d')}"
            "  f = Relu(e)  y = Conv(f, w2, bias)",
            "Concat Split PrologueConv",
        ),
        (f"{GATE.format('2,3')}  y = Conv(b, w2)", "ReduceMean Sigmoid PrologueConv"),
        (f"{GATE.format('2,3')}  c = Tanh(b)  y = Conv(c, w2)", "ReduceMean Sigmoid PrologueConv"),
        # Near misses.
        (f"{GATE.format('2')}  y = Conv(b, w2)", "ReduceMean Sigmoid Mul Conv"),
        (f"{GATE.format('2,3')}  y = Conv(b, w22)", "ReduceMean Sigmoid Mul Conv"),
        (f"{GATE.format('2,3')}  c = Conv(b, w2)  y = Add(c, b)", "ReduceMean Sigmoid Mul Conv"),
        ("b = Concat<axis=2>(a, a)  y = Conv(b, w2)", "Concat Conv"),
    ],
)
def test_a_pointwise_convolution_prepares_its_own_input(body, expected):
    ran = steps(f"a = Conv(x, w)  {body}", declared="N,16,H,W")
    assert ran == between_transposes(f"Conv {expected}")


def test_group_normalization_stays_channels_last():
    body = """a = Conv(x, w)  b = Reshape(a, {})  c = InstanceNormalization(b, pair, pair)
        s = Shape(a)  d = Reshape(c, s)  e = Mul(d, channels)  f = Add(e, channels)  y = Relu(f)"""
    ran = steps(body.format("in_two"), declared="N,16,H,W")
    assert ran == between_transposes("Conv GroupNormalization")
    # Here a group spans the images of a batch.
    assert "GroupNormalization" not in steps(body.format("all_in_two"))
    ran = steps("a = Conv(x, w)  b = InstanceNormalization(a, bias, mean)  y = Tanh(b)")
    assert ran == between_transposes("Conv InstanceNormalization")


@pytest.mark.parametrize(("order", "transposes"), [("0,2,1,3,4", 3), ("0,2,1,4,3", 5)])
def test_a_channel_shuffle_is_one_transposition(order, transposes):
    body = f"""a = Conv(x, w)  b = Reshape(a, split)  c = Transpose<perm=[{order}]>(b)
        d = Reshape(c, joined)  y = Conv(d, w2)"""
    assert steps(body).split().count("Transpose") == transposes


@pytest.mark.parametrize("window", ["pads=[1,1,1,1]", "strides=[2,1]", "dilations=[1,3]"])
def test_narrow_groups(window):
    body = f"a = Conv<group=4, {window}>(x, narrow)  y = Relu(a)"
    assert steps(body) == between_transposes("Conv")


@pytest.mark.parametrize(
    "window", ["strides=[2,2], pads=[1,1,1,1]", 'strides=[2,2], auto_pad="SAME_UPPER"']
)
def test_winograd_with_stride_two(window):
    body = f"a = Conv(x, widen)  y = Conv<{window}>(a, w128)"
    assert steps(body, (1, 16, 30, 27), "N,16,30,27") == between_transposes("Conv WinogradConv")


def test_equal_nodes_that_read_one_value_in_two_layouts_stay_apart():
    body = """t = Transpose<perm=[0,3,1,2]>(x)  a = MaxPool<kernel_shape=[1,2]>(t)
        b = MaxPool<kernel_shape=[1,2]>(x)  c = Add(a, b)  y = Conv(c, w)"""
    assert steps(body, (2, 16, 16, 16), "N,16,16,16").count("MaxPool") == 2


def test_an_axis_that_is_reduced_twice_counts_once():
    steps("a = Conv(x, w)  y = ReduceMax<axes=[2,-2], keepdims=0>(a)", rank=3)


def test_a_convolution_whose_bias_has_no_declared_shape_is_left_as_it_is():
    text = "g (float[1,16,12,16] x, float[] b) => (float[] y) { y = Conv(x, w33, b) }"
    model = engine.text_model(text, initializers={"w33": CONSTANTS["w33"]})
    inputs = {"x": floats(1, 16, 12, 16), "b": floats(16)}
    oracle.assert_agrees(model, inputs, atol=2e-4)
    assert [step.op_type for step in engine.load(model).profile(inputs)] == ["Conv"]


DEQUANTIZED = "g () => (float[] y) {{ x = DequantizeLinear(q, scale)  y = {} }}"


def test_a_convolution_that_the_rewrites_find_constant_is_folded():
    q = RANDOM.integers(-9, 9, (1, 16, 12, 16), np.int8)
    constants = {"q": q, "scale": np.float32(0.1), "w33": CONSTANTS["w33"]}
    model = engine.text_model(DEQUANTIZED.format("Conv(x, w33)"), 17, constants)
    oracle.assert_agrees(model, {}, atol=2e-4)
    assert engine.load(model).profile({}) == []


def test_one_that_would_take_too_long_to_fold_is_left_to_the_run_and_its_deadline():
    constants = {"q": np.ones((1, 1, 1000, 1000), np.int8), "scale": np.float32(1)}
    body = DEQUANTIZED.format("Conv<pads=[500,500,500,500]>(x, x)")
    loaded = engine.load(engine.text_model(body, 17, constants), max_folding_seconds=1)
    with pytest.raises(engine.RunError, match="deadline"):
        loaded.run({}, timeout=0.1)
