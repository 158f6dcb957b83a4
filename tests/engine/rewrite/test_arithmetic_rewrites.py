"""Each rule gives ONNX Runtime's results, and leaves a near miss alone."""

import re

import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import normal

NUMBERS = {
    "zero": 0,
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "six": 6,
    "root2": 2**0.5,
    "slope": (2 / np.pi) ** 0.5,
    "cubic": 0.044715,
    "small": 1e-5,
    "lowest": np.finfo(np.float32).min,
}
CONSTANTS = {
    **{name: np.float32(value) for name, value in NUMBERS.items()},
    "w": normal(8, 8),
    "row": normal(8),
    "row2": normal(8, seed=1),
    "positive": np.abs(normal(8)),
    "first": np.array(0),
    "last": np.array([-1]),
    "flat": np.array([-1, 8]),
    **{f"at{index}": np.array([index]) for index in (0, 4, 8)},
}
X = {"x": normal(2, 5, 8) * 2}


def profile(body, inputs=X, outputs="y", free=False):
    """The steps of a run, once the results are checked. `free` makes all sizes symbols."""

    def declare(name, array):
        sizes = [f"{name}{axis}" if free else str(size) for axis, size in enumerate(array.shape)]
        return f"{'bool' if array.dtype == bool else 'float'}[{','.join(sizes)}] {name}"

    signature = ", ".join(declare(name, array) for name, array in inputs.items())
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
    model = engine.text_model(f"g ({signature}) => ({results}) {{ {body} }}", 17, used)
    oracle.assert_agrees(model, inputs, atol=1e-4)
    return engine.load(model).profile(inputs)


def steps(*args, **options):
    return [step.op_type for step in profile(*args, **options)]


ERF_GATE = "a = Div(x, root2) b = Erf(a) gate = Add(b, one)"
TANH_GATE = """a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, slope) e = Tanh(d)
    gate = Add(one, e)"""
GATED = [
    "p = Mul(x, gate) y = Mul(p, half)",
    "p = Mul(half, x) y = Mul(p, gate)",
    "p = Div(gate, two) y = Mul(p, x)",
]
NORM = """mean = ReduceMean <axes = [{}]> (x) d = Sub(x, mean) s = Pow(d, two)
    v = ReduceMean <axes = [-1]> (s) e = Add(v, small) r = Sqrt(e) n = Div(d, r) m = Mul(n, row)
    y = Add(m, row2)"""
ROTARY = """low = Slice(x, at0, at4, last) high = Slice(x, at4, at8, last) n = Neg({})
    turned = Concat <axis = -1> (n, {}) a = Mul(x, row) b = Mul(turned, row2) y = Add(a, b)"""


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        *[(f"{ERF_GATE} {rest}", "Gelu") for rest in GATED],
        *[(f"{TANH_GATE} {rest}", "FastGelu") for rest in GATED],
        ("s = Sigmoid(x) y = Mul(s, x)", "Swish"),
        ("a = Mul(x, root2) s = Sigmoid(a) y = Mul(x, s)", "Swish"),
        ("s = HardSigmoid <alpha = 0.16666667> (x) y = Mul(x, s)", "HardSwish"),
        ("a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)", "HardSwish"),
        (NORM.format(2), "LayerNormalization"),
        (ROTARY.format("high", "low"), "RotateHalves"),
        (
            """s = Mul(x, x) v = ReduceMean <axes = [-1]> (s) e = Add(v, small) r = Sqrt(e)
            i = Div(one, r) n = Mul(x, i) y = Mul(row, n)""",
            "RMSNormalization",
        ),
    ],
)
def test_spelled_out_functions_become_one_node(body, fused):
    assert steps(body) == [fused]


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        (f"{ERF_GATE} p = Mul(x, gate) y = Mul(p, slope)", "Erf"),
        ("a = Mul(x, row) s = Sigmoid(a) y = Mul(x, s)", "Sigmoid"),
        ("s = HardSigmoid(x) y = Mul(x, s)", "HardSigmoid"),
        (NORM.format(1), "Sub"),
        (ROTARY.format("low", "high"), "Concat"),
    ],
)
def test_near_misses_stay(body, kept):
    assert kept in steps(body)


def test_an_inner_value_that_is_needed_elsewhere_stops_a_rule():
    assert steps("s = Sigmoid(x) y = Mul(s, x)", outputs="y s") == ["Sigmoid", "Mul"]
    assert steps("p = MatMul(x, w) r = Relu(p) y = Add(r, p)") == ["MatMul", "Relu", "Add"]


def test_equal_nodes_run_once():
    assert steps("a = Elu(x) b = Elu(x) y = Sub(a, b)") == ["Elu", "Sub"]
    assert steps("a = Elu(x) b = Elu <alpha = 2.0> (x) y = Sub(a, b)") == ["Elu", "Elu", "Sub"]


def test_nodes_that_change_nothing_go():
    body = """a = Transpose <perm = [1, 2, 0]> (x) b = Transpose <perm = [2, 0, 1]> (a)
        c = Mul(b, one) d = Cast <to = 1> (c) y = Neg(d)"""
    assert steps(body) == ["Neg"]


@pytest.mark.parametrize(
    "rest",
    [
        "a = Add(row, p) b = Add(a, x) y = Tanh(b)",
        "a = Add(p, row) b = Mul(a, row2) c = Div(b, three) y = Add(x, c)",
        "a = Add(p, x) y = Add(a, row)",
    ],
)
def test_a_product_takes_in_what_follows(rest):
    assert steps(f"p = MatMul(x, w) {rest}") == ["MatMul"]


def test_the_skip_of_an_rms_normalization_becomes_a_residual():
    body = """p = MatMul(x, w)
        y, mean, inverse, sum = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.01>
            (x, p, row)"""
    assert steps(body, outputs="y sum") == ["MatMul", "RMSNormalization"]


def test_nothing_is_added_after_a_fused_activation():
    assert steps("p = MatMul(x, w) a = Relu(p) y = Add(a, x)") == ["MatMul", "Add"]


@pytest.mark.parametrize("shape", [(2, 5, 8), (1, 1, 8), (2, 5, 1), (3, 2, 5, 8)])
def test_a_fused_residual_still_broadcasts(shape):
    inputs = {**X, "z": normal(*shape)}
    body = "p = MatMul(x, w) a = Add(p, row) b = Add(a, z) y = Relu(b)"
    assert steps(body, inputs, free=True) == ["MatMul"]


def test_batch_normalization_folds_into_gemm():
    body = "p = Gemm <transB = 1> (x, w, row) y = BatchNormalization(p, row, row2, row, positive)"
    assert steps(body, {"x": normal(3, 8)}) == ["Gemm"]


def test_flattening_and_transposing_around_a_product_go():
    body = "a = Reshape(x, flat) p = Gemm(a, w, row) s = Shape(x) b = Reshape(p, s) y = Relu(b)"
    assert steps(body) == ["Gemm"]
    assert steps("t = Transpose <perm = [0, 2, 1]> (x) y = MatMul(x, t)") == ["MatMul"]


BLOCK = """p = MatMul(x, w) h = Add(p, z) n = LayerNormalization <axis = {}> (h, row)
    q = MatMul(n, w) e = Elu(q) o = Add(e, h) y = Gather <axis = {}> (o, {})"""


@pytest.mark.parametrize(
    ("body", "outputs", "shapes"),
    [
        (BLOCK.format(-1, 1, "first"), "y", ["[2,1,8]", "[2,1,8]"]),
        (BLOCK.format(2, 0, "last"), "y", ["[1,5,8]", "[1,5,8]"]),
        (BLOCK.format(-1, 1, "last"), "y h", ["[2,5,8]", "[2,1,8]"]),
        (BLOCK.format(-1, 2, "first"), "y", ["[2,5,8]", "[2,5,8]"]),
    ],
)
@pytest.mark.parametrize("z_shape", [(2, 5, 8), (1, 8)])
def test_products_skip_the_tokens_that_nothing_reads(body, outputs, shapes, z_shape):
    run = profile(body, {**X, "z": normal(*z_shape)}, outputs, free=True)
    assert [
        step.output.removeprefix("float32") for step in run if step.op_type == "MatMul"
    ] == shapes


HEADS = """qt = Transpose <perm = [0, 2, 1, 3]> (q) kt = Transpose <perm = [0, 2, 3, 1]> (k)
    vt = Transpose <perm = [0, 2, 1, 3]> (v)"""
MIX = "o = MatMul(p, vt) y = Transpose <perm = [0, 2, 1, 3]> (o)"
EAGER = "s = MatMul(qt, kt) a = Div(s, three) b = Add(a, mask) p = Softmax(b)"
SDPA = """qs = Mul(qt, half) ks = Mul(kt, half) s = MatMul(qs, ks) b = Add(mask, s) n = Softmax(b)
    bad = IsNaN(n) p = Where(bad, zero, n)"""


def attention_inputs(queries, mask_shape, key_heads=3):
    return {
        "q": normal(2, queries, 3, 12),
        "k": normal(2, 19, key_heads, 12),
        "v": normal(2, 19, key_heads, 10),
        "mask": normal(*mask_shape),
    }


@pytest.mark.parametrize("scores", [EAGER, SDPA])
@pytest.mark.parametrize(
    ("queries", "mask_shape", "key_heads"),
    [(1, (2, 1, 1, 19), 3), (110, (110, 19), 3), (7, (3, 7, 1), 1), (1, (4, 19), 3)],
)
def test_attention_becomes_one_node_whatever_broadcasts(scores, queries, mask_shape, key_heads):
    inputs = attention_inputs(queries, mask_shape, key_heads)
    assert steps(f"{HEADS} {scores} {MIX}", inputs, free=True) == ["FusedAttention"]


@pytest.mark.parametrize("scores", [EAGER, SDPA])
def test_a_query_that_sees_no_key_gets_what_the_graph_says(scores):
    inputs = attention_inputs(4, (4, 19))
    inputs["mask"][2] = -np.inf
    assert steps(f"{HEADS} {scores} {MIX}", inputs) == ["FusedAttention"]


def test_masking_by_where_is_fused_only_with_an_overwhelming_fill():
    inputs = {**attention_inputs(5, (19,)), "seen": normal(5, 19) > 0}
    body = "s = MatMul(qt, kt) a = Where(seen, s, {}) b = Add(a, mask) p = Softmax(b)"
    assert "FusedAttention" in steps(f"{HEADS} {body.format('lowest')} {MIX}", inputs)
    assert "Softmax" in steps(f"{HEADS} {body.format('zero')} {MIX}", inputs)


def test_a_softmax_over_queries_is_no_attention():
    scores = EAGER.replace("Softmax", "Softmax <axis = 2>")
    assert "Softmax" in steps(f"{HEADS} {scores} {MIX}", attention_inputs(5, (19,)))


def test_a_long_chain_with_a_shared_constant_is_rewritten_throughout():
    links = 10_000
    body = " ".join(
        f"s{i} = Sigmoid(x{i}) m{i} = Mul(x{i}, s{i}) x{i + 1} = Add(m{i}, half)"
        for i in range(links)
    )
    model = engine.text_model(
        f"g (float[1] x0) => (float[1] x{links}) {{ {body} }}", 17, {"half": CONSTANTS["half"]}
    )
    run = engine.load(model).profile({"x0": normal(1)})
    assert [step.op_type for step in run] == ["Swish", "Add"] * links


def test_a_constant_times_the_sigmoid_of_its_multiple_is_no_swish():
    model = engine.text_model(
        "g (float[N] x) => (float[] y) { a = Mul(c, x) s = Sigmoid(a) y = Mul(c, s) }",
        initializers={"c": np.float32([2])},
    )
    oracle.assert_agrees(model, {"x": normal(5)})


def test_a_number_with_axes_still_adds_them_to_an_input_of_unknown_rank():
    model = engine.text_model(
        f"g (float[] x) => (float[] y) {{ {ERF_GATE} {GATED[0]} }}",
        initializers={**CONSTANTS, "half": np.float32([[[0.5]]])},
    )
    oracle.assert_agrees(model, {"x": normal(5)})


def test_operands_that_could_not_be_checked_at_load_are_checked_in_the_run():
    model = engine.text_model(
        "g (float[] x) => (float[] y) { y = com.microsoft.BiasGelu(x, b) }",
        initializers={"b": np.ones(8, np.int8)},
    )
    with pytest.raises(engine.RunError, match="BiasGelu.*int8"):
        engine.load(model).run(X)


def test_a_profile_names_the_rules_behind_each_step():
    body = "a = Mul(x, one) p = MatMul(a, w) b = Sum(p, x) s = Sigmoid(b) c = Mul(b, s) y = Neg(c)"
    assert [sorted(step.rewrites) for step in profile(body)] == [
        ["drop-times-one", "fuse-activation", "fuse-residual", "fuse-silu"],
        [],
    ]


@pytest.mark.parametrize(("axis", "fused"), [(2, True), (1, False)])
def test_log_softmax_is_fused_if_both_reductions_have_one_axis(axis, fused):
    body = f"""m = ReduceMax <axes = [{axis}]> (x) s = Sub(x, m) e = Exp(s) t = ReduceSum(e, last)
        l = Log(t) y = Sub(s, l)"""
    assert (steps(body) == ["LogSoftmax"]) == fused
