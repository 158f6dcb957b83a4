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


APPENDS = {
    "always": ("after = Concat <axis = 0> (before, row)", COUNT),
    "a size that depends on data": (
        """odd = Mod (place, two)
           keep = Cast <to = 9> (odd)
           kept = Compress <axis = 0> (row, keep)
           after = Concat <axis = 0> (before, kept)""",
        COUNT[1::2],
    ),
    "in a branch": (
        """odd = Mod (place, two)
           keep = Cast <to = 9> (odd)
           after = If (keep) <
               then_branch = t () => (int64[A,64] more) { more = Concat <axis = 0> (before, row) },
               else_branch = e () => (int64[B,64] same) { same = Identity (before) }>""",
        COUNT[1::2],
    ),
}


@pytest.mark.parametrize("name", APPENDS)
def test_a_concat_onto_a_carried_tensor_copies_only_what_it_adds(name):
    append, expected = APPENDS[name]
    body = f"""two = Constant <value = int64 {{2}}> ()
               place = Unsqueeze (i, front)
               row = Add (x, i)
               {append}"""
    row = np.arange(64).reshape(1, 64)
    start, end = "first = Identity (x)", "y = Identity (last)"
    result = run_loop(start, "int64[N,64]", body, end, "int64[M,64] y", x=("int64[1,64]", row))
    np.testing.assert_array_equal(result, np.concatenate([row, expected[:, None] + row]))


@pytest.mark.parametrize(("rows", "axis"), [(1, 1), (1, -1), (2, 1)])
def test_tensors_that_grow_from_one_value_do_not_overwrite_each_other(rows, axis):
    # `twin` branches off the carried value before it grows.
    loaded = engine.load(
        engine.text_model(f"""g (float[R,N] x, float[R,1] v, int64 steps)
                                  => (float[R,A] y, float[R,B] z) {{
            y, z = Loop (steps, "", x, x) <body = b (int64 i, bool go, float[R,C] before,
                                                     float[R,D] unused)
                                          => (bool on, float[R,E] after, float[R,F] twin) {{
                on = Identity (go)
                number = Cast <to = 1> (i)
                item = Add (v, number)
                negated = Neg (item)
                twin = Concat <axis = {axis}> (before, negated)
                after = Concat <axis = {axis}> (before, item)
            }}>
        }}""")
    )
    x = np.arange(rows * 1100, dtype=np.float32).reshape(rows, -1)
    v = np.full((rows, 1), 0.5, np.float32)
    for steps in (1, 2, 3, 700, 4):
        y, z = loaded.run({"x": x, "v": v, "steps": np.array(steps)})
        expected = np.concatenate([x, v + np.arange(steps)], axis=1)
        np.testing.assert_array_equal(y, expected)
        expected[:, -1] *= -1
        np.testing.assert_array_equal(z, expected)


def test_a_growing_tensor_that_is_cut_back_keeps_what_was_taken_from_it():
    # Each iteration drops the last element and adds two, while a sequence keeps every stage.
    model = engine.text_model(
        """g (int64[N] x, int64 steps) => (int64[M] y) {
            none = SequenceEmpty <dtype = 7> ()
            last, all = Loop (steps, "", x, none)
                <body = b (int64 i, bool go, int64[A] before, seq(int64) earlier)
                        => (bool on, int64[B] after, seq(int64) stages) {
                    on = Identity (go)
                    item = Unsqueeze (i, front)
                    cut = Slice (before, front, back)
                    after = Concat <axis = 0> (cut, item, item)
                    stages = SequenceInsert (earlier, after)
                }>
            y = ConcatFromSequence <axis = 0> (all)
        }""",
        initializers={"front": np.array([0]), "back": np.array([-1])},
    )
    stages = [np.arange(600)]
    for i in range(20):
        stages.append(np.concatenate([stages[-1][:-1], [i, i]]))
    (y,) = engine.load(model).run({"x": stages[0], "steps": np.array(20)})
    np.testing.assert_array_equal(y, np.concatenate(stages[1:]))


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
        pytest.raises(engine.RunError, match="StringConcat.*set_memory_budget"),
    ):
        loaded.run(inputs)
    assert engine.memory_in_use() - before < 1 << 20
