import numpy as np
import pytest

from tests.support.nodes import agrees, fails


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(centered):
    random = np.random.default_rng(0)
    boxes, scores = random.random((2, 60, 4), np.float32), random.random((2, 3, 60), np.float32)
    for limits in [(), ([5], [0.3]), ([2**63 - 1], [0.5], [0.4])]:
        agrees("NonMaxSuppression", boxes, scores, *limits, center_point_box=centered)
    fails("iou_threshold", "NonMaxSuppression", boxes, scores, [1], [1.5])
    fails("boxes and scores", "NonMaxSuppression", boxes, scores[:, :, 1:])
