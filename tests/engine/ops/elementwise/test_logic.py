import numpy as np
import pytest

from tests.support.one_node import normal, run_node
from tests.support.oracle import assert_same

COMPARISONS = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


@pytest.mark.parametrize("name", COMPARISONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_comparisons_of_every_pair_of_special_values(name, dtype):
    values = np.array([np.nan, -np.inf, -2, -1, -0.0, 0, 1, 2, np.inf], dtype)
    assert_same(run_node(name, values[:, None], values), COMPARISONS[name](values[:, None], values))


def test_large_integers_are_compared_exactly():
    a, b = np.uint64([2**64 - 1, 2**63]), np.uint64([2**64 - 2, 1])
    assert run_node("Greater", a, b).tolist() == [True, True]


def test_strings_are_compared_and_chosen():
    words = np.array(["a", "", "a long string, which is not stored inline"], object)
    empty = np.array("", object)
    assert run_node("Equal", words, empty).tolist() == [False, True, False]
    chosen = run_node("Where", np.array([[True], [False]]), words, empty)
    assert chosen.tolist() == [words.tolist(), ["", "", ""]]


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.int64])
def test_where_broadcasts_all_three_operands(dtype):
    operands = [normal(2, 1, 19), normal(3, 1), normal(3, 19)]
    for turn in range(3):
        condition, yes, no = operands[turn:] + operands[:turn]
        condition, yes, no = condition > 0, (yes * 3).astype(dtype), (no * 3).astype(dtype)
        assert_same(run_node("Where", condition, yes, no), np.where(condition, yes, no))


def test_infinities_are_told_apart():
    x = np.float32([np.nan, np.inf, -np.inf, 1])
    assert run_node("IsNaN", x).tolist() == [True, False, False, False]
    assert run_node("IsInf", x, detect_negative=0).tolist() == [False, True, False, False]
    assert run_node("IsInf", x, detect_positive=0).tolist() == [False, False, True, False]
