import numpy as np
import pytest

from tests.support import engine
from tests.support.one_node import check_node, normal, run_node


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_each_opset_has_its_own_meaning_of_axis(name, opset, axis):
    check_node(name, normal(3, 70, 203) * 20, opset=opset, axis=axis)
    if name != "Hardmax":
        check_node(name, normal(2, 3, 4, dtype=np.float64), opset=opset, axis=axis)


def test_masked_and_huge_scores():
    x = np.float32([[-np.inf, 1e30, 1e30], [-np.inf, -np.inf, -np.inf], [0, np.nan, 0]])
    y = run_node("Softmax", x)
    assert y[0].tolist() == [0, 0.5, 0.5]
    assert np.isnan(y[1:]).all()


@pytest.mark.parametrize("name", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses_weigh_and_ignore_labels(name):
    labels = np.array([[0, 2], [-1, 1]])
    check_node(
        name, normal(2, 3, 2), labels, np.float32([1, 2, 3]), ignore_index=-1, against="reference"
    )
    with pytest.raises(engine.RunError, match=r"label -1 is outside \[0, 2\]"):
        run_node(name, normal(2, 3, 2), labels)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_softmax_keeps_the_log_probability_of_a_confident_prediction(axis, dtype):
    x = 50 * np.eye(37, dtype=dtype)
    wanted = x - 50 - np.log1p(36 * np.exp(-50.0))
    np.testing.assert_allclose(run_node("LogSoftmax", x, axis=axis), wanted, rtol=1e-5)
