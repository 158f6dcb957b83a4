"""float16 and bfloat16 models are fused like float32 ones, and round where it matters."""

import re

import ml_dtypes
import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import normal

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TYPE_NUMBERS = {"float": 1, "float16": 10, "bfloat16": 16}
CONSTANTS = {
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "sixth": 1 / 6,
    "zero": 0.0,
    "root2": 2**0.5,
    "slope": (2 / np.pi) ** 0.5,
    "cubic": 0.044715,
    "small": 1e-3,
    "w": normal(8, 8),
    "row": normal(8),
    "row2": normal(8, seed=1),
    "filters": normal(8, 8, 3, 3) / 8,
    "variance": np.abs(normal(8)) + 1,
    "heads": np.array([2, 8, 2, 4]),
    "image": np.array([2, 8, 2, 4]),
    "joined": np.array([2, 8, 8]),
    "border": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "causal": np.tril(np.ones((8, 8), bool)),
    "picks": np.array([3, 1]),
}


def make_model(body, type_name, stored=None, inputs="T[2,8,8] x", outputs="T[] y", **constants):
    """T stands for the type. Float constants are rounded to `stored` on their way to it."""
    dtype = HALVES.get(type_name, np.float32)
    used = {}
    for name, value in (CONSTANTS | constants).items():
        array = np.asarray(value)
        if re.search(rf"\b{name}\b", body):
            is_float = array.dtype.kind == "f"
            used[name] = array.astype(stored or dtype).astype(dtype) if is_float else array
    body = body.replace("to=T", f"to={TYPE_NUMBERS[type_name]}")
    signature = f"({inputs}) => ({outputs})".replace("T[", f"{type_name}[")
    return engine.text_model(f"g {signature} {{ {body} }}", 22, used)


def steps(model, inputs, **options):
    return [step.op_type for step in engine.load(model, **options).profile(inputs)]


HEADS = "h = Reshape(x, heads) q = Transpose<perm=[0,2,1,3]>(h) k = Transpose<perm=[0,2,3,1]>(h)"
JOIN = "o = MatMul(p, q) t = Transpose<perm=[0,2,1,3]>(o) y = Reshape(t, joined)"
BLOCKS = {
    "gelu": """m = MatMul(x, w) n = Add(m, row) a = Div(n, root2) b = Erf(a) c = Add(b, one)
        d = Mul(n, c) e = Mul(d, half) f = MatMul(e, w) y = Add(f, x)""",
    "gelu-tanh": """a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, slope) e = Tanh(d)
        f = Add(one, e) g = Mul(x, f) y = Mul(g, half)""",
    "hard-swish": "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Mul(c, sixth)",
    "layer-norm": """l = Constant<value_ints=[-1]>() m = ReduceMean(x, l) c = Sub(x, m)
        s = Pow(c, two) v = ReduceMean(s, l) e = Add(v, small) r = Sqrt(e) n = Div(c, r)
        g = Mul(n, row) y = Add(g, row2)""",
    "attention": f"{HEADS} s = MatMul(q, k) d = Div(s, two) m = Add(d, row) p = Softmax(m) {JOIN}",
    "attention-with-identity-casts": f"""{HEADS} s = MatMul(q, k) m = Softmax(s) u = Cast<to=1>(m)
        v = Cast<to=T>(u) p = Cast<to=T>(v) {JOIN}""",
    "convolutions": """i = Reshape(x, image) p = Pad(i, border) c = Conv(p, filters)
        n = BatchNormalization(c, row, row2, row, variance) a = Add(n, i) r = Relu(a)
        d = Conv<pads=[1,1,1,1]>(r, filters) j = Concat<axis=1>(r, d)
        y = MaxPool<kernel_shape=[2,2]>(j)""",
    "movement": """m = MatMul(x, w) s = Shape(m) a, b = Split<axis=2, num_outputs=2>(m)
        c = Concat<axis=2>(b, a) r = Reshape(c, s) n = Where(causal, r, zero)
        g = Gather<axis=1>(n, picks) y = MatMul(g, w)""",
}


@pytest.mark.parametrize("type_name", HALVES)
@pytest.mark.parametrize("block", BLOCKS)
def test_runs_the_steps_of_float32_and_two_casts(block, type_name):
    dtype = HALVES[type_name]
    x = normal(2, 8, 8).astype(dtype)
    wide = {"x": x.astype(np.float32)}
    model = make_model(BLOCKS[block], type_name)
    found = steps(model, {"x": x})
    assert found.count("Cast") == 2
    in_float32 = steps(make_model(BLOCKS[block], "float"), wide)
    assert [step for step in found if step != "Cast"] == in_float32
    # One rounding of the result, and as much again for constants that a rule has made exact.
    (exact,) = oracle.expected(make_model(BLOCKS[block], "float", dtype), wide)
    tolerance = float(ml_dtypes.finfo(dtype).eps)
    for rewrites in (True, False):
        (y,) = engine.load(model, rewrites=rewrites).run({"x": x})
        assert y.dtype == dtype
        np.testing.assert_allclose(y.astype(np.float32), exact, tolerance, tolerance)


def test_a_constant_one_step_away_is_not_gelus():
    near = np.nextafter(np.float16(2**0.5), np.float16(2))
    body = "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"
    assert "Erf" in steps(make_model(body, "float16", root2=near), {"x": np.ones((2, 8, 8), "f2")})


def test_attention_that_masks_with_the_lowest_float16_is_fused():
    body = f"{HEADS} s = MatMul(q, k) m = Where(seen, s, lowest) p = Softmax(m) {JOIN}"
    # The first query sees no key, and so weighs them all alike.
    constants = {"seen": np.tril(np.ones((8, 8), bool), -1), "lowest": -65504.0}
    x = normal(2, 8, 8).astype(np.float16)
    model = make_model(body, "float16", **constants)
    assert "FusedAttention" in steps(model, {"x": x})
    wide = make_model(body, "float", **constants)
    (exact,) = oracle.expected(wide, {"x": x.astype(np.float32)})
    oracle.assert_same(engine.load(model).run({"x": x})[0], np.float16(exact), 1e-3, 1e-3)


X = np.float16([2048, 3, 0.1, 60000, 7.99, 1000, 0.3, 5])


def run_vector(body, output):
    model = make_model(body, "float16", inputs="T[8] x", outputs=f"{output}[] y", tenth=0.1)
    (fused,) = engine.load(model).run({"x": X})
    (plain,) = engine.load(model, rewrites=False).run({"x": X})
    np.testing.assert_array_equal(fused, plain)
    return fused


def test_activations_are_not_rounded_between_nodes():
    np.testing.assert_array_equal(run_vector("a = Add(x, one) y = Sub(a, x)", "T"), 1)


def test_a_cast_in_the_file_rounds():
    body = "a = Cast<to=1>(x) b = Sqrt(a) c = Cast<to=T>(b) d = Neg(c) y = Cast<to=1>(d)"
    np.testing.assert_array_equal(run_vector(body, "float"), -np.sqrt(X).astype(np.float32))


TENTH = np.float16(0.1)
with np.errstate(over="ignore"):
    DISCRETE = {
        "a = Add(x, one) y = Equal(a, x)": ("bool", X + 1 == X),
        "a = Add(x, one) b = Sub(a, x) y = Greater(b, zero)": ("bool", X + 1 - X > 0),
        "a = Mul(x, two) b = Sub(a, x) y = IsInf(b)": ("bool", np.isinf(X * 2 - X)),
        "a = Mul(x, tenth) b = Transpose(a) y = Floor(b)": ("T", np.floor(X * TENTH)),
        "a = Mul(x, tenth) y = Cast<to=7>(a)": ("int64", (X * TENTH).astype(np.int64)),
        "a = Mul(x, tenth) b = Cast<to=1>(a) y = Floor(b)": ("float", np.floor(X * TENTH)),
        "a = Div(x, three) m = ReduceMax(a) y = Equal(a, m)": ("bool", X.max() == X),
    }


@pytest.mark.parametrize("body", DISCRETE)
def test_discrete_results_are_those_of_float16_arithmetic(body):
    output, expected = DISCRETE[body]
    np.testing.assert_array_equal(run_vector(body, output), expected)


def test_a_comparison_leaves_the_layers_before_it_fused():
    body = BLOCKS["layer-norm"] + " z = Greater(y, zero)"
    model = make_model(body, "float16", outputs="bool[] z")
    assert "LayerNormalization" in steps(model, {"x": np.ones((2, 8, 8), np.float16)})


def test_values_that_are_only_moved_are_never_cast():
    model = make_model("t = Transpose(x) y = Concat<axis=0>(t, t)", "float16")
    assert steps(model, {"x": np.ones((2, 8, 8), np.float16)}) == ["Transpose", "Concat"]


def test_a_cache_is_joined_in_its_own_type():
    body = "n = Relu(x) y = Concat<axis=1>(past, n) z = MatMul(y, w)"
    model = make_model(body, "float16", inputs="T[2,8,8] x, T[2,8,8] past", outputs="T[] y, T[] z")
    x = normal(2, 8, 8).astype(np.float16)
    profile = engine.load(model).profile({"x": x, "past": x})
    assert [step.output for step in profile if step.op_type == "Concat"] == ["float16[2,16,8]"]
    oracle.assert_agrees(model, {"x": x, "past": x}, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("rewrites", [True, False])
def test_weights_are_upcast_at_load_whatever_folding_may_add(rewrites):
    model = make_model("y = MatMul(x, w)", "float16", w=normal(8, 4096))
    inputs = {"x": np.ones((2, 8, 8), np.float16)}
    assert steps(model, inputs, rewrites=rewrites, max_folded_bytes=1) == ["Cast", "MatMul", "Cast"]


@pytest.mark.parametrize(
    "body",
    [
        "g = Gather(table, x) y = MatMul(g, w)",
        "t = Cast<to=1>(table) g = Gather(t, x) s = Sin(g) y = Cast<to=T>(s)",
    ],
)
def test_a_large_table_is_gathered_from_in_float16(body):
    table = normal(1 << 17, 8)
    model = make_model(body, "float16", inputs="int64[3] x", table=table)
    inputs = {"x": np.array([5, 100_000, 7])}
    assert engine.load(model).profile(inputs)[0].output == "float16[3,8]"
    oracle.assert_agrees(model, inputs, rtol=2e-3, atol=2e-3)


def test_a_subgraph_keeps_its_own_activations_in_float32():
    body = """y = If(c) <
        then_branch = t () => (float16[] b) { a = Add(x, one) b = Sub(a, x) },
        else_branch = e () => (float16[] d) { d = Neg(x) }>"""
    model = make_model(body, "float16", inputs="T[8] x, bool c")
    (y,) = engine.load(model).run({"x": X, "c": np.array(True)})
    oracle.assert_same(y, np.ones(8, np.float16))
