"""Memory plans must never let one value spoil another."""

import numpy as np
import pytest

from tests.support import engine, oracle

X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Neg (x) b = Relu (a) y = Add (a, b)",
        "a = Neg (x) v = Flatten <axis = 0> (a) b = Exp (a) w = Reshape (v, square) y = Add (w, b)",
        "a = Neg (x) row = Slice (a, zero, one) b = Add (a, row) y = Neg (b)",
        "a = Neg (x) b = Mul (a, a) y = Exp (b)",
        "a = Neg (x) p = MatMul (a, w4) b = Add (p, a) y = Neg (b)",
        "a = Neg (x) top, bottom = Split (a) b = Exp (top) c = Abs (bottom) y = Sub (b, c)",
        "a = Neg (x) y = Slice (a, zero, one) b = Exp (x) z = Neg (b)",
        "y = Relu (x) z = Neg (x)",
        "a = Neg (x) i = NonZero (a) b = Exp (a) f = Cast <to = 1> (i) m = ReduceSum (f) "
        "y = Add (b, m)",
    ],
)
def test_views_and_overwritten_inputs_give_the_oracles_result(nodes):
    outputs = "float[] y, float[] z" if " z =" in nodes else "float[] y"
    constants = {"square": [4, 4], "zero": [0], "one": [1], "w4": X.T.copy()}
    model = engine.text_model(
        f"g (float[4,4] x) => ({outputs}) {{ {nodes} }}", initializers=constants
    )
    given = X.copy()
    oracle.assert_agrees(model, {"x": given})
    assert (given == X).all()


def test_more_shapes_than_the_cache_holds_all_get_their_own_plan():
    loaded = engine.load(
        engine.text_model("""
            g (float[N] x) => (float[N] y) {
                n = Size (x)
                count = Cast <to = 1> (n)
                a = Neg (x)
                y = Div (a, count)
            }""")
    )
    for length in [*range(150), 3, 149]:
        x = np.arange(length, dtype=np.float32)
        np.testing.assert_allclose(loaded.run({"x": x})[0], -x / max(length, 1), rtol=1e-6)


def test_a_run_past_the_memory_budget_is_refused_and_the_model_lives_on():
    text = "g (float[N,1] a, float[1,M] b) => (float[1,1] y) { s = Add (a, b) y = ReduceMax (s) }"
    loaded = engine.load(engine.text_model(text))
    column = np.ones((100_000, 1), "f")
    with engine.memory_budget(1 << 30), pytest.raises(engine.RunError, match="set_memory_budget"):
        loaded.run({"a": column, "b": column.T})
    assert loaded.run({"a": column[:2], "b": column[:3].T})[0].tolist() == [[2]]


@pytest.mark.parametrize("op_type", ["Expand", "Gather"])
def test_a_long_string_cannot_be_repeated_past_the_memory_budget(op_type):
    operand = np.array([100_000]) if op_type == "Expand" else np.zeros(100_000, np.int64)
    inputs = {"text": np.array(["x" * 1_000_000], object), "operand": operand}
    loaded = engine.load(engine.node_model(op_type, inputs))
    with engine.memory_budget(1 << 30), pytest.raises(engine.RunError, match="set_memory_budget"):
        loaded.run(inputs)


def wide_middle(last_node):
    """Has 4 MB between its nodes for each row."""
    graph = f"""
        g (float[N,1024,1] a, float[N,1,1024] b) => (float[] y, float[] flat) {{
            s = Add (a, b)
            m = ReduceMax <axes = [2]> (s)
            y = {last_node}
            flat = Flatten <axis = 2> (m)
        }}"""
    return engine.load(engine.text_model(graph))


@pytest.mark.parametrize("rows", [9, 50])
def test_a_large_batch_needs_no_more_memory_than_a_small_one(rows):
    a, b = np.random.default_rng(rows).normal(size=(2, rows, 1024, 1)).astype(np.float32)
    loaded = wide_middle("Neg (m)")
    with engine.memory_budget(100 << 20):
        y, flat = loaded.run({"a": a, "b": b.reshape(rows, 1, 1024)})
    largest = a + b.max(axis=1, keepdims=True)
    np.testing.assert_array_equal(y, -largest)
    np.testing.assert_array_equal(flat, largest.reshape(-1, 1))


def test_a_large_batch_whose_rows_meet_is_run_whole():
    a = np.arange(20 * 1024, dtype=np.float32).reshape(20, 1024, 1)
    inputs = {"a": a, "b": np.zeros((20, 1, 1024), np.float32)}
    np.testing.assert_array_equal(wide_middle("ReduceMax <axes = [0]> (m)").run(inputs)[0], a[-1:])


def test_the_nodes_of_loaded_models_count_against_the_memory_budget():
    nodes = " ".join(f"v{i + 1} = Sin (v{i})" for i in range(5000))
    model = engine.text_model(f"g (float v0) => (float v5000) {{ {nodes} }}")
    held = []
    with engine.memory_budget(32 << 20), pytest.raises(engine.Refused, match="set_memory_budget"):
        for _ in range(40):
            held.append(engine.load(model))
    assert held
