import numpy as np
import pytest

from tests.support import engine
from tests.support.nodes import agrees, counting, fails, gives

X = counting(2, 1, 3, 4)


@pytest.mark.parametrize("target", [[-1], [0, -1], [4, 0, 3, 2], [2, 2, -1, 1]])
def test_reshape(target):
    agrees("Reshape", X, target)
    gives(X.reshape(2, -1), "Reshape", X, opset=1, shape=[0, -1])


def test_an_empty_batch_keeps_its_other_sizes():
    gives(np.zeros((0, 12), np.float32), "Reshape", counting(0, 3, 4), [0, -1])
    agrees("Reshape", counting(0, 3, 4), [-1, 12])
    agrees("Reshape", counting(0, 3, 4), [3, 0], allowzero=1)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([5, 5], "has 24 elements, not 25"),
        ([-1, 5], "in place of -1"),
        ([-1, -1], "only one"),
        ([-2, 12], "below -1"),
        ([1, 1, 1, 24, 0], "copies an axis"),
        ([2**62, 2**62, 4], "elements"),
        ([[24]], "rank 1"),
    ],
)
def test_a_wrong_target_is_named(target, message):
    fails(message, "Reshape", X, target)


def test_axes_are_added_and_removed():
    agrees("Squeeze", X)
    agrees("Squeeze", X, [-3])
    agrees("Squeeze", X, opset=11, axes=[1])
    agrees("Unsqueeze", counting(2, dtype=str), [-1, 0])
    for axis in range(-4, 5):
        agrees("Flatten", X, axis=axis)
    fails("must have size 1", "Squeeze", X, [0])
    fails("twice", "Unsqueeze", X, [0, -6])
    fails("outside", "Flatten", X, axis=5)


def test_shape_and_size():
    agrees("Size", X)
    for start, end in [(0, 9), (-2, -1), (3, 1), (-(2**63), 2**63 - 1)]:
        agrees("Shape", X, start=start, end=end)


def test_dropout_drops_nothing_and_refuses_to_train():
    gives((X, X > 0), "Dropout", X, 0.5, False)
    gives(X, "Dropout", X, 0.0, True)
    fails("training", "Dropout", X, 0.5, True)


def test_sizes_are_carried_through_shape_arithmetic_at_load():
    """Only the inferred head count, 4, can show that Squeeze is wrong."""
    graph = """g (float[B,S,64] x) => (float y) {
        shape = Shape(x)
        narrow = Cast<to = 6>(shape)
        wide = Cast<to = 7>(narrow)
        b = Gather(wide, zero)
        bs = Unsqueeze(b, zeros)
        ss = Slice(wide, ones, twos)
        target = Concat<axis = 0>(bs, ss, heads)
        split = Reshape(x, target)
        y = Squeeze(split, twos)
    }"""
    constants = {"zero": 0, "zeros": [0], "ones": [1], "twos": [2], "heads": [-1, 16]}
    report = engine.check(engine.text_model(graph, 17, constants))
    assert "must have size 1 to be removed, but has 4" in report.text
