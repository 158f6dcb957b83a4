"""The proof that rows are independent, held against running rows joined and apart."""

import itertools

import numpy as np
import pytest

from tests.support import engine, oracle

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "s0": 0,
    "s1": 1,
    "l0": [0],
    "l1": [1],
    "l2": [2],
    "l3": [3],
    "rest": [-1],
    "far": [-99],
    "l12": [1, 2],
    "by2": [-1, 2],
    "by3": [-1, 3],
    "by16": [-1, 16],
    "back": [-1, 4, 6],
    "keep": [0, -1],
    "twice0": [2, 1, 1],
    "twice1": [1, 2, 1],
    "pad0": [1, 0, 0, 0, 0, 0],
    "pad1": [0, 1, 0, 0, 2, 0],
    "half": np.float32(0.5),
    "w": RANDOM.standard_normal((6, 6), np.float32),
    "kernel": RANDOM.standard_normal((3, 4, 3), np.float32),
    "token": RANDOM.standard_normal((1, 1, 6), np.float32),
    "table": RANDOM.standard_normal((50, 6), np.float32),
}
# n is the number of rows, and m the free size after it, each as a scalar and as a list.
SIZES = """
    shape = Shape(x)  n = Gather(shape, s0)  m = Gather(shape, s1)
    ns = Unsqueeze(n, l0)  ms = Unsqueeze(m, l0)
"""
NUMBERS = "rows = Range(s0, n, s1)  row = Unsqueeze(rows, l1)  columns = Range(s0, m, s1) "

APART = {
    "perceptron": "a = MatMul(x, w)  b = Relu(a)  y = Softmax(b)",
    "convolution": "a = Conv(x, kernel)  b = GlobalAveragePool(a)  y = Flatten(b)",
    "a later axis": "a = Transpose<perm = [1, 0, 2]>(x)  y = ReduceSum<keepdims = 0>(a, l0)",
    "several outputs a row": "y = Reshape(x, by3)",
    "heads folded into the batch": """
        a = Reshape(x, by2)  b = Softmax(a)
        t = Concat<axis = 0>(ns, ms, rest)  y = Reshape(b, t)""",
    "a computed size beside the batch": """
        k = Mul(ms, l2)  t = Concat<axis = 0>(ns, k, rest)  y = Reshape(x, t)""",
    "a class token": """
        t = Concat<axis = 0>(ns, l1, l1)  a = Expand(token, t)  y = Concat<axis = 1>(a, x)""",
    "a state of zeros": "z = ConstantOfShape(shape)  y = Add(x, z)",
    "positions": "p = Range(s0, m, s1)  e = Gather(table, p)  y = Add(x, e)",
    "a mask looked up by flat index": NUMBERS
    + """
        v = ReduceSum<keepdims = 0>(x, l2)  flat = Flatten<axis = 2>(v)
        start = Mul(row, ms)  at = Add(columns, start)  y = Gather(flat, at)""",
    "a mask looked up by coordinates": NUMBERS
    + """
        both = Max(row, columns)  t = Shape(both)  r = Expand(row, t)  c = Expand(columns, t)
        r1 = Unsqueeze(r, rest)  c1 = Unsqueeze(c, rest)  at = Concat<axis = -1>(r1, c1)
        y = GatherND(x, at)""",
    "a mixing node that nothing needs": "unused = Softmax<axis = 0>(x)  y = Relu(x)",
}

MIXED = {
    "Softmax": "y = Softmax<axis = 0>(x)",
    "ReduceMean": "mean = ReduceMean<axes = [0]>(x)  y = Sub(x, mean)",
    "DynamicQuantizeLinear": "y, scale, zero = DynamicQuantizeLinear(x)",
    "RandomNormalLike": "noise = RandomNormalLike<seed = 1.0>(x)  y = Add(x, noise)",
    "RandomUniform": "noise = RandomUniform<shape = [6]>()  y = Add(x, noise)",
    "Div": "count = Cast<to = 1>(n)  y = Div(x, count)",
    "Mul": "all = Size(x)  count = Cast<to = 1>(all)  y = Mul(x, count)",
    "CumSum": "y = CumSum(x, s0)",
    "MatMul": "a = Flatten(x)  b = Transpose(a)  c = MatMul(a, b)  y = MatMul(c, a)",
    "Slice": "y = Slice(x, l0, ns, l1)",
    "Expand": "a = ReduceSum(x, l12)  t = Concat<axis = 0>(ns, ns, l1)  y = Expand(a, t)",
    "Reshape": "t = Concat<axis = 0>(rest, ns)  y = Reshape(x, t)",
    "Range": "r = Range(s0, n, s1)  f = Cast<to = 1>(r)  u = Unsqueeze(f, l12)  y = Add(x, u)",
    "Gather": NUMBERS
    + """
        v = ReduceSum<keepdims = 0>(x, l2)  flat = Flatten<axis = 2>(v)
        at = Add(columns, row)  y = Gather(flat, at)""",
}

# Each takes `i` and gives `o`, mostly in the same rank. Some keep rows apart, wherever they are.
STEPS = [
    *(f"o = Softmax<axis = {axis}>(i)" for axis in range(3)),
    *(f"o = Concat<axis = {axis}>(i, i)" for axis in range(2)),
    *(f"o, o_ = TopK<axis = {axis}>(i, l1)" for axis in range(2)),
    *(f"o = Gather<axis = {axis}>(i, l0)" for axis in range(2)),
    *(f"o = Slice(i, rest, far, {axis}, rest)" for axis in ["l0", "l1"]),
    *(f"o = Reshape(i, {target})" for target in ["by3", "by16", "back", "keep"]),
    *(f"o = Tile(i, {repeats})" for repeats in ["twice0", "twice1"]),
    *(f"o = Pad(i, {pads})" for pads in ["pad0", "pad1"]),
    "o = Transpose<perm = [1, 0, 2]>(i)",
    "o = Transpose<perm = [2, 0, 1]>(i)",
    "o = Flatten<axis = 2>(i)",
    "o = Reshape(i, shape)",
    "o = Add(i, x)",
    "o = MatMul(i, w)",
    "o = Trilu(i)",
    "o = ReduceMax<axes = [1]>(i)",
    "o = LayerNormalization<axis = 1>(i, half)",
]


def model_of(body, x="float[N,M,6]"):
    model = engine.text_model(f"g ({x} x) => (float y) {{ {SIZES} {body} }}", 17, CONSTANTS)
    model.graph.output[0].ClearField("type")
    return model


def assert_joining_changes_nothing(model):
    x = np.random.default_rng(1).standard_normal((6, 4, 6), np.float32)
    joined = model.run({"x": x})[0]
    for part in [slice(0, 1), slice(1, 4), slice(4, 6)]:
        block = len(joined) // len(x)
        oracle.assert_same(
            joined[part.start * block : part.stop * block], model.run({"x": x[part]})[0]
        )


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_are_proved_to(name):
    model = engine.load(model_of(APART[name]))
    assert model.report.rows_independent, model.report.batching_obstacle
    assert_joining_changes_nothing(model)


@pytest.mark.parametrize("op_type", MIXED)
def test_the_node_that_mixes_rows_is_named(op_type):
    model = engine.load(model_of(MIXED[op_type]))
    assert not model.report.rows_independent
    assert f"({op_type}," in model.report.batching_obstacle
    with pytest.raises(AssertionError):
        assert_joining_changes_nothing(model)


@pytest.mark.parametrize(
    ("body", "x", "obstacle"),
    [
        ("y = Relu(x)", "float[1,M,6]", 'input "x" has the fixed size 1'),
        ("y = Relu(x)", "float[]", 'input "x" declares no shape'),
        ("y = Identity(shape)", "float[N,M]", 'output "y" has no rows'),
        ("y = Relu(w)", "float[N,M]", 'output "y" has no rows'),
        ("y = Transpose(x)", "float[N,M]", 'output "y" has its rows on axis 1'),
    ],
)
def test_an_input_or_output_without_rows_is_named(body, x, obstacle):
    assert obstacle in engine.check(model_of(body, x)).batching_obstacle


@pytest.mark.parametrize(
    "body",
    [
        "y = Squeeze(x, l0)",
        "t = Concat<axis = 0>(ms, l2, l3)  y = Reshape(x, t)",
        "k = Mul(ms, l2)  t = Concat<axis = 0>(k, l3)  y = Reshape(x, t)",
    ],
)
def test_a_model_that_takes_one_row_only_is_not_proved(body):
    model = engine.load(model_of(body))
    assert "fits only one number of rows" in model.report.batching_obstacle
    model.run({"x": np.zeros((1, 4, 6), np.float32)})
    with pytest.raises(engine.RunError):
        model.run({"x": np.zeros((2, 4, 6), np.float32)})


def test_whatever_is_proved_of_a_chain_of_operators_holds():
    def link(step, source, target):
        step = step.replace("o, o_", f"o, {target}_").replace("(i, i", f"(i, {source}")
        return target + step[1:].replace("(i", f"({source}")

    proved = 0
    for first, second in itertools.product(STEPS, STEPS):
        body = f"{link(first, 'x', 'a')}  {link(second, 'a', 'y')}"
        model = engine.Model(model_of(body, "float[N,4,6]"), 1, True, {})
        if not model.report.rows_independent:
            continue
        try:
            model.run({"x": np.zeros((6, 4, 6), np.float32)})
        except engine.RunError:
            continue
        print(body)
        assert_joining_changes_nothing(model)
        proved += 1
    assert proved > 100
