import itertools

import numpy as np
import pytest

from tests.support import engine
from tests.support.one_node import normal, run_node
from tests.support.oracle import assert_same

DEFINITIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceMin": np.min,
    "ReduceMax": np.max,
    "ReduceL1": lambda x, **how: np.sum(np.abs(x), **how),
    "ReduceL2": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
    "ReduceSumSquare": lambda x, **how: np.sum(x * x, **how),
    "ReduceLogSumExp": lambda x, **how: np.log(np.sum(np.exp(x), **how)),
}


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_set_of_axes(name, dtype):
    x = normal(3, 35, 1, 11, dtype=dtype)
    for count in (1, 2, 3, 4):
        for axes in itertools.combinations(range(-4, 0), count):
            wanted = DEFINITIONS[name](x, axis=axes, keepdims=count % 2 == 1)
            assert_same(run_node(name, x, np.array(axes), keepdims=count % 2), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("axes", "shape"), [([1, 1], [2, 4, 5]), ([3, -1], [2, 3, 4]), ([0, 2], [3, 5])]
)
def test_the_rank_left_by_axes_given_at_run_time(axes, shape):
    model = engine.load(
        engine.text_model("""g (float[2,3,4,5] x, int64[2] axes) => (int64[n] shape) {
            y = ReduceSum <keepdims = 0> (x, axes)
            shape = Shape(y)
        }""")
    )
    (actual,) = model.run({"x": normal(2, 3, 4, 5), "axes": np.array(axes)})
    assert actual.tolist() == shape


def test_no_axes_mean_all_or_none():
    x, no_axes = normal(2, 3), np.zeros(0, np.int64)
    assert_same(run_node("ReduceSum", x, no_axes), x.sum(keepdims=True))
    assert_same(run_node("ReduceSum", x, no_axes, noop_with_empty_axes=1), x)
    assert_same(run_node("ReduceSumSquare", x, noop_with_empty_axes=1), x * x)


@pytest.mark.parametrize(
    ("name", "dtype", "identity"),
    [
        ("ReduceSum", np.float32, 0),
        ("ReduceProd", np.float32, 1),
        ("ReduceMax", np.float32, -np.inf),
        ("ReduceMax", np.int8, -128),
        ("ReduceMin", np.bool_, True),
        ("ReduceMean", np.int32, 0),
    ],
)
def test_an_empty_axis_gives_the_identity(name, dtype, identity):
    assert_same(
        run_node(name, np.zeros((2, 0, 3), dtype), np.array([1])),
        np.full((2, 1, 3), identity, dtype),
    )


def test_long_sums_keep_their_digits():
    x = np.full(3_000_000, 0.1, np.float32)
    assert run_node("ReduceMean", x).item() == pytest.approx(0.1, rel=2e-5)


def test_nan_reaches_the_extremes():
    x = normal(40, 40)
    np.fill_diagonal(x, np.nan)
    for axis in (0, 1):
        assert np.isnan(run_node("ReduceMax", x, np.array([axis]))).all()
        assert run_node("ArgMin", x, axis=axis, keepdims=0).tolist() == list(range(40))


def test_an_axis_out_of_range_fails_the_run():
    with pytest.raises(engine.RunError, match=r"axis 2 is outside \[-2, 1\]"):
        run_node("ReduceSum", normal(2, 3), np.array([2]))
    with pytest.raises(engine.RunError, match=r"axis -3 is outside \[-2, 1\]"):
        run_node("CumSum", normal(2, 3), np.array(-3))


def test_ties_go_to_the_first_or_the_last_index():
    x = np.array([1, 5, 5, 1])
    assert run_node("ArgMax", x).tolist() == [1]
    assert run_node("ArgMax", x, select_last_index=1).tolist() == [2]
    with pytest.raises(engine.Refused, match="axis 1 is empty"):
        run_node("ArgMax", normal(2, 0), axis=1)


def test_cumulative_sums_and_products():
    x, axis = np.array([[1, 2], [3, 4], [5, 6]]), np.array(0)
    assert run_node("CumSum", x, axis, exclusive=1, reverse=1).tolist() == [[8, 10], [5, 6], [0, 0]]
    assert run_node("CumProd", x, axis, opset=26).tolist() == [[1, 2], [3, 8], [15, 48]]
