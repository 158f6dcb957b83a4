import numpy as np

from tests.support.nodes import agrees, counting, gives


def test_non_zero():
    agrees("NonZero", np.random.default_rng(0).integers(-3, 4, (3, 1, 5)))
    agrees("NonZero", [0.0, -0.0, np.nan])
    gives([[1]], "NonZero", ["", "0"])
    gives(np.zeros((2, 0), np.int64), "NonZero", counting(0, 3))
    gives(np.zeros((0, 1), np.int64), "NonZero", 5)
