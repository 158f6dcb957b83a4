import numpy as np
import pytest

from tests.support.nodes import agrees, counting, fails, gives


def few_values(*shape):
    return np.random.default_rng(0).integers(-3, 4, shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_puts_the_first_of_equals_first(dtype, largest):
    x = few_values(6, 90, 40).astype(dtype)
    for axis, k in [(0, 6), (1, 2), (-1, 9), (1, 0)]:
        agrees("TopK", x, [k], outputs=2, axis=axis, largest=largest)


def test_top_k_orders_every_value():
    x = [0.0, np.nan, -0.0, -np.inf, np.inf]
    gives(([np.nan, np.inf, 0, 0], [1, 4, 0, 2]), "TopK", x, [4])
    gives((np.uint64([2**63]), [1]), "TopK", np.uint64([5, 2**63]), [1])
    gives(([3.0], [2]), "TopK", counting(3), opset=1, k=1)
    fails("3 at most", "TopK", counting(3), [4], outputs=2)
    fails("negative", "TopK", counting(3), [-1], outputs=2)


@pytest.mark.parametrize("ordered", [0, 1])
def test_unique(ordered):
    agrees("Unique", few_values(4, 9).astype(np.float32), outputs=4, sorted=ordered)
    agrees("Unique", ["b", "", "a", "b"], outputs=4, sorted=ordered)
    for axis in [0, 1, -1]:
        agrees("Unique", few_values(2, 12, 2) // 4, outputs=4, sorted=ordered, axis=axis)
    gives(([], [], [], []), "Unique", [], sorted=ordered)


def test_non_zero():
    agrees("NonZero", few_values(3, 1, 5))
    agrees("NonZero", [0.0, -0.0, np.nan])
    gives([[1]], "NonZero", ["", "0"])
    gives(np.zeros((2, 0), np.int64), "NonZero", counting(0, 3))
    gives(np.zeros((0, 1), np.int64), "NonZero", 5)


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(centered):
    random = np.random.default_rng(0)
    boxes, scores = random.random((2, 60, 4), np.float32), random.random((2, 3, 60), np.float32)
    for limits in [(), ([5], [0.3]), ([2**63 - 1], [0.5], [0.4])]:
        agrees("NonMaxSuppression", boxes, scores, *limits, center_point_box=centered)
    fails("iou_threshold", "NonMaxSuppression", boxes, scores, [1], [1.5])
    fails("boxes and scores", "NonMaxSuppression", boxes, scores[:, :, 1:])
