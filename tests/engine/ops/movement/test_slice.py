import itertools

import numpy as np
import pytest

from tests.support import engine
from tests.support.nodes import WIDTHS, agrees, counting, fails, gives

LARGEST = 2**63 - 1


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_split_and_concat_undo_each_other(dtype, axis):
    x = counting(5, 5, 5, dtype=dtype)
    parts = np.split(x, [2, 2, 3], axis)
    gives(tuple(parts), "Split", x, [2, 0, 1, 2], axis=axis)
    gives(x, "Concat", *parts, axis=axis)
    gives(x[1::2, :, ::-2], "Slice", x, [1, -1], [9, -9], [0, 2], [2, -2])


def test_split_into_equal_parts():
    agrees("Split", counting(2, 7), outputs=3, num_outputs=3, axis=1)
    agrees("Split", counting(2, 6), outputs=3, axis=1, opset=13)
    agrees("Split", counting(6), outputs=2, split=[1, 5], opset=11)


def test_bounds_are_clamped():
    x = counting(5)
    lists = {name: np.int64([1]) for name in ["starts", "ends", "axes", "steps"]}
    model = engine.load(engine.node_model("Slice", {"x": x, **lists}))
    bounds = [-LARGEST - 1, -6, -5, -1, 0, 2, 5, LARGEST]
    for start, end, step in itertools.product(
        bounds, bounds, [1, 2, -1, -3, LARGEST, -LARGEST - 1]
    ):
        given = dict(zip(lists, np.int64([[start], [end], [0], [step]]), strict=True))
        # Unlike Python, ONNX clamps a start before the front to the first element.
        wanted = x[max(start, -5) : end : step]
        np.testing.assert_array_equal(model.run({"x": x, **given})[0], wanted)


def test_older_and_shorter_forms():
    x = counting(3, 4)
    agrees("Slice", x, opset=9, starts=[1], ends=[1000], axes=[1])
    agrees("Slice", x, np.int32([1, 0]), np.int32([3, -1]))
    agrees("Slice", counting(0, 4), [-1], [-9], [0], [-1])


def test_faults_are_named():
    x = counting(2, 3)
    fails("input 1 is float32.3,3", "Concat", x, counting(3, 3), axis=1)
    fails("agree", "Concat", x, counting(3), axis=1)
    fails("adds up to 4", "Split", x, [2, 2], outputs=2, axis=1)
    fails("negative", "Split", x, [4, -1], outputs=2, axis=1)
    fails("2 equal parts", "Split", x, outputs=2, axis=1, opset=13)
    fails("must not be 0", "Slice", x, [0], [1], [0], [0])
    fails("equally long", "Slice", x, [0], [1, 1])
    fails("twice", "Slice", x, [0, 0], [1, 1], [1, -1])
