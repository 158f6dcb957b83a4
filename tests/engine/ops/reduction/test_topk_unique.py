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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [1, 7, 64, 65, 400])
def test_top_k_among_ties_and_nans(dtype, largest, k):
    random = np.random.default_rng(0)
    x = random.integers(-20, 20, (4, 400)).astype(dtype)
    x[1, ::3], x[2, :200], x[3] = np.nan, np.nan, np.sort(x[3])
    x[0, ::50], x[0, 7::50], x[0, 9::20] = np.inf, -np.inf, -0.0
    ranks = np.nan_to_num(x, nan=200, posinf=100, neginf=-100)
    order = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
    values = np.take_along_axis(x, order, 1)
    gives((values, order), "TopK", x, [k], largest=largest)
    gives((values.T, order.T), "TopK", x.T, [k], axis=0, largest=largest)


def test_unique_among_many_values():
    x = np.random.default_rng(0).integers(0, 40, (3000, 2))
    agrees("Unique", x * x[::-1], outputs=4)
    agrees("Unique", x, outputs=4, axis=0, sorted=0)
    gives(([0.0, np.nan], [1, 0], [1, 0, 1, 0], [2, 2]), "Unique", [np.nan, 0.0, np.nan, -0.0])
