import numpy as np
import pytest

from tests.support.nodes import agrees, counting, fails, gives


def test_non_zero():
    agrees("NonZero", np.random.default_rng(0).integers(-3, 4, (3, 1, 5)))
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
