"""If, Loop, Scan and sequences, beyond ONNX's own cases."""

import numpy as np
import pytest

from tests.support import engine, oracle

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2

GROWING_LOOP = """
    g (float[N,3] x, int64 turns, float limit) => (float[M,3] grown, float[T,3] sums) {
        yes = Constant <value = bool {1}> ()
        grown, sums = Loop (turns, yes, x) <body = b (int64 i, bool c, float[] before)
                => (bool go_on, float[] after, float[3] sum) {
            step = Cast <to = 1> (i)
            shifted = Add (x, step)
            after = Concat <axis = 0> (before, shifted)
            axes = Constant <value_ints = [0]> ()
            sum = ReduceSum <keepdims = 0> (shifted, axes)
            go_on = Less (step, limit)
        }>
    }"""


@pytest.mark.parametrize(("turns", "limit"), [(0, 9), (1, 9), (4, 9), (100, 2), (80, 99)])
def test_a_loop_carries_a_growing_value_and_stops_at_either_bound(turns, limit):
    inputs = {"x": X, "turns": np.array(turns), "limit": np.array(limit, "f")}
    oracle.assert_agrees(engine.text_model(GROWING_LOOP), inputs)


def test_a_loop_with_only_a_trip_count_has_scan_outputs():
    model = engine.text_model("""
        g (int64 n) => (int64[T] y) {
            y = Loop (n, ) <body = b (int64 i, bool c) => (bool d, int64 square) {
                d = Identity (c)
                square = Mul (i, i)
            }>
        }""")
    del model.graph.node[0].input[1:]
    model.graph.node[0].input.append("")
    assert engine.load(model).run({"n": np.array(4)})[0].tolist() == [0, 1, 4, 9]


def test_a_loop_that_never_ends_stops_at_the_deadline():
    model = engine.text_model("""
        g (bool yes, float x) => (float y) {
            y = Loop ("", yes, x) <body = b (int64 i, bool c, float a) => (bool c, float a) {}>
        }""")
    with pytest.raises(engine.RunError, match="DEADLINE_EXCEEDED"):
        engine.load(model).run({"yes": np.array(True), "x": np.float32(1)}, timeout=0.05)


def test_a_loop_that_gathers_without_end_meets_the_memory_budget():
    loaded = engine.load(engine.text_model(GROWING_LOOP))
    inputs = {"x": np.ones((100_000, 3), "f"), "turns": np.array(2**62), "limit": np.float32("inf")}
    with engine.memory_budget(100 << 20), pytest.raises(engine.RunError, match="set_memory_budget"):
        loaded.run(inputs)


SQUEEZE_IF_ONE = """
    g (float[{}] x) => (float[] y) {{
        one = Constant <value_ints = [1]> ()
        width = Shape <start = 1> (x)
        is_one = Equal (width, one)
        y = If (is_one) <
            then_branch = t () => (float[] a) {{ a = Squeeze (x, one) }},
            else_branch = e () => (float[] b) {{ b = Identity (x) }} >
    }}"""


@pytest.mark.parametrize("declared", ["N,W", "N,3"])
def test_a_branch_that_is_not_taken_need_not_fit_the_shapes(declared):
    loaded = engine.load(engine.text_model(SQUEEZE_IF_ONE.format(declared)))
    assert loaded.report.findings == []
    assert loaded.run({"x": X})[0].tolist() == X.tolist()


def test_branches_may_differ_in_rank():
    loaded = engine.load(engine.text_model(SQUEEZE_IF_ONE.format("N,W")))
    assert loaded.run({"x": X[:, :1]})[0].tolist() == X[:, 0].tolist()


def test_branches_of_different_types_are_refused():
    model = engine.text_model("""
        g (bool c, float[2] x) => (float[2] y) {
            y = If (c) <then_branch = t () => (float[2] a) { a = Neg (x) },
                        else_branch = e () => (int64[1] b) { b = Shape (x) }>
        }""")
    assert "different types" in engine.check(model).text


def test_nested_subgraphs_read_values_from_every_level_and_pack_their_weights():
    model = engine.text_model(
        """
        g (float[2,3] x, int64 n, bool c) => (float[2,3] y) {
            doubled = Add (x, x)
            y = Loop (n, "", x) <body = b (int64 i, bool go, float[2,3] v)
                    => (bool on, float[2,3] r) {
                on = Identity (go)
                r = If (c) <then_branch = t () => (float[2,3] p) {
                                q = MatMul (v, w)
                                p = Add (q, doubled) },
                            else_branch = e () => (float[2,3] s) { s = Sub (v, x) }>
            }>
        }""",
        initializers={"w": np.arange(9, dtype="f").reshape(3, 3) / 9},
    )
    for condition in (True, False):
        oracle.assert_agrees(model, {"x": X, "n": np.array(3), "c": np.array(condition)})


@pytest.mark.parametrize("axes", [(0, 0), (1, 0), (-1, 1), (0, -1)])
@pytest.mark.parametrize("directions", [(0, 0), (1, 0), (0, 1)])
def test_scan_follows_its_axes_and_directions(axes, directions):
    model = engine.text_model(f"""
        g (float[S] start, float[A,B] x) => (float[S] total, float[C,D] partial) {{
            total, partial = Scan <num_scan_inputs = 1,
                scan_input_axes = [{axes[0]}], scan_output_axes = [{axes[1]}],
                scan_input_directions = [{directions[0]}],
                scan_output_directions = [{directions[1]}],
                body = b (float[S] sum, float[S] item) => (float[S] next, float[S] seen) {{
                    next = Add (sum, item)
                    seen = Identity (next)
                }}> (start, x)
        }}""")
    oracle.assert_agrees(model, {"start": np.ones(2 if axes[0] else 3, "f"), "x": X})


def test_scan_of_opset_8_gives_each_row_its_own_length():
    model = engine.text_model(
        """
        g (int64[2] lengths, float[2,1] start, float[2,3,1] x)
                => (float[2,1] total, float[2,3,1] all) {
            total, all = Scan <num_scan_inputs = 1,
                body = b (float[1] sum, float[1] item) => (float[1] next, float[1] seen) {
                    next = Add (sum, item)
                    seen = Identity (next)
                }> (lengths, start, x)
        }""",
        opset=8,
    )
    inputs = {"lengths": np.array([2, 3]), "start": np.ones((2, 1), "f"), "x": X[..., None]}
    oracle.assert_agrees(model, inputs)


def test_a_sequence_keeps_its_items_after_their_memory_is_reused():
    model = engine.text_model("""
        g (float[2,3] x) => (float[] y) {
            a = Neg (x)
            s = SplitToSequence <axis = 0> (a)
            b = Exp (a)
            c = Sqrt (b)
            t = SequenceInsert (s, c)
            y = ConcatFromSequence <axis = 0> (t)
        }""")
    oracle.assert_agrees(model, {"x": X})


@pytest.mark.parametrize("position", [2, -3])
def test_a_position_outside_a_sequence_names_the_range(position):
    text = (
        "g (float[2,3] x, int64 i) => (float[] y) { s = SplitToSequence (x) y = SequenceAt (s, i) }"
    )
    with pytest.raises(engine.RunError, match=rf"position {position} is outside \[-2, 1\]"):
        engine.load(engine.text_model(text)).run({"x": X, "i": np.array(position)})
