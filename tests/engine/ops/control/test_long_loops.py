"""A loop's iterations cost the same however many came before.

Each case takes a fraction of a second, and would take minutes if its time were quadratic.
"""

import numpy as np
import pytest

from tests.support import engine

STEPS = 100_000
TIMEOUT = 30


def run_loop(start, carried, body, result, outputs="int64[M] y", **inputs):
    """The loop turns `first` into `last`. Its body turns `before` into `after`."""
    declared = "".join(f", {kind} {name}" for name, (kind, _) in inputs.items())
    model = engine.text_model(
        f"""g (int64 steps{declared}) => ({outputs}) {{
            {start}
            last = Loop (steps, "", first) <body = b (int64 i, bool go, {carried} before)
                                                  => (bool on, {carried} after) {{
                on = Identity (go)
                {body}
            }}>
            {result}
        }}""",
        initializers={"zero": np.array(0), "axes": np.array([0, 1]), "front": np.array([0])},
    )
    given = {"steps": np.array(STEPS), **{name: value for name, (_, value) in inputs.items()}}
    return engine.load(model).run(given, timeout=TIMEOUT)[0]


COUNT = np.arange(STEPS)
LISTS = {
    "append": ("after = SequenceInsert (before, i)", COUNT),
    "prepend": ("after = SequenceInsert (before, i, zero)", COUNT[::-1]),
    "stack": (
        """pushed = SequenceInsert (before, i)
           top = SequenceAt (pushed, i)
           popped = SequenceErase (pushed)
           negated = Neg (top)
           after = SequenceInsert (popped, negated)""",
        -COUNT,
    ),
    "queue": (
        """one = SequenceInsert (before, i)
           two = SequenceInsert (one, i)
           after = SequenceErase (two, zero)""",
        COUNT.repeat(2)[STEPS:],
    ),
}


@pytest.mark.parametrize("name", LISTS)
def test_a_sequence_is_edited_at_its_ends_in_constant_time(name):
    body, expected = LISTS[name]
    joined = "y = ConcatFromSequence <axis = 0, new_axis = 1> (last)"
    result = run_loop("first = SequenceEmpty <dtype = 7> ()", "seq(int64)", body, joined)
    np.testing.assert_array_equal(result, expected)


def test_a_carried_tensor_is_updated_in_place_but_the_callers_is_not():
    table = np.full(20 * STEPS, -1)
    body = """place = Unsqueeze (i, axes)
              update = Unsqueeze (i, front)
              after = ScatterND (before, place, update)"""
    result = run_loop(
        "first = Identity (x)", "int64[N]", body, "y = Identity (last)", x=("int64[N]", table)
    )
    np.testing.assert_array_equal(result, np.concatenate([COUNT, table[STEPS:]]))
    assert (table == -1).all()


def test_an_updated_value_that_is_also_a_scan_output_keeps_its_history():
    model = engine.text_model("""g (float[2] x, int64 steps) => (float[2] y, float[T,2] all) {
        y, all = Loop (steps, "", x) <body = b (int64 i, bool go, float[2] before)
                                            => (bool on, float[2] after, float[2] item) {
            on = Identity (go)
            after = Add (before, x)
            item = Identity (after)
        }>
    }""")
    y, history = engine.load(model).run({"x": np.float32([1, 2]), "steps": np.array(4)})
    assert history.tolist() == [[2, 4], [3, 6], [4, 8], [5, 10]]
    assert y.tolist() == [5, 10]


def test_taking_one_string_of_a_list_does_not_read_the_others():
    words = np.array([f"w{i}" for i in range(10 * STEPS)], object)
    result = run_loop(
        "first = Gather (x, zero)",
        "string",
        "after = Gather (x, i)",
        "y = Identity (last)",
        outputs="string y",
        x=("string[N]", words),
    )
    assert result == f"w{STEPS - 1}"


@pytest.mark.parametrize("keeps", ["item = Identity (after)", "item = StringConcat (after, x)"])
def test_strings_that_a_loop_keeps_count_against_the_budget(keeps):
    # The refusal must come from a node of the body, long before the items are joined.
    loaded = engine.load(
        engine.text_model(
            f"""g (string[1] x, int64 steps) => (string[N,1] y) {{
                last, y = Loop (steps, "", x) <body = b (int64 i, bool go, string[1] before)
                                              => (bool on, string[1] after, string[1] item) {{
                    on = Identity (go)
                    after = StringConcat (before, x)
                    {keeps}
                }}>
            }}""",
            opset=20,
        )
    )
    inputs = {"x": np.array(["a" * 10_000], object), "steps": np.array(200)}
    before = engine.memory_in_use()
    with (
        engine.memory_budget(before + (32 << 20)),
        pytest.raises(engine.RunError, match="StringConcat.*--memory-budget"),
    ):
        loaded.run(inputs)
    assert engine.memory_in_use() - before < 1 << 20
