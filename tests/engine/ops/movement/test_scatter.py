import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.nodes import WIDTHS, agrees, counting, fails, gives

REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@pytest.mark.parametrize("dtype", WIDTHS)
def test_every_width_is_written(dtype):
    x = counting(3, 4, dtype=dtype)
    agrees("ScatterElements", x, [[-1, 0], [1, 1]], x[1:, 2:], axis=1)
    agrees("ScatterND", x, [[2], [0]], x[:2])


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "int32", "uint64", "bool"]
)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_repeated_indices_are_reduced(dtype, reduction):
    x = (counting(3, 2) - 1).astype(dtype)
    updates = np.array([[3, 0], [2, 5], [1, 1]], dtype)
    wanted = x.copy()
    REDUCTIONS[reduction].at(wanted, [0, 0, 2], updates)
    gives(wanted, "ScatterND", x, [[0], [0], [-1]], updates, reduction=reduction)
    gives(wanted, "ScatterElements", x, [[0, 0], [0, 0], [2, 2]], updates, reduction=reduction)


def test_the_updates_may_be_the_data():
    graph = (
        "g (float[3] x) => (float[3] y) { a = Neg(x)  b = ScatterElements(a, at, a)  y = Neg(b) }"
    )
    oracle.assert_agrees(engine.text_model(graph, 17, {"at": [1, 2, 0]}), {"x": counting(3)})


def test_no_updates_and_the_old_name():
    gives(counting(3), "ScatterElements", counting(3), [], counting(0))
    agrees("Scatter", counting(3), [1], [9.0], opset=9)


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 2]), ("circular", [3, 5])])
def test_tensor_scatter(mode, starts):
    cache, update = counting(2, 2, 4, 3), -counting(2, 2, 2, 3)
    agrees("TensorScatter", cache, update, starts, mode=mode, opset=24, by="reference")


def test_faults_are_named():
    x = counting(3, 4)
    fails(r"index 3 .*\[-3, 2\]", "ScatterND", x, [[3]], x[:1])
    fails(r"must have shape \[1,4\]", "ScatterND", x, [[0]], x)
    fails("real numbers", "ScatterElements", ["a"], [0], ["b"], reduction="add")
    fails(r"index 3 .*\[0, 2\]", "TensorScatter", x[None].T, x[None, :1].T, [0, 0, 3, 0], opset=24)


def test_a_mean_includes_the_old_value_and_never_overflows():
    options = {"opset": 29, "reduction": "mean"}
    gives([-2, 5, 2], "ScatterElements", [-1, 5, 1], [0, 2, -3], [-1, 4, -2], **options)
    for top in np.int64(2**63 - 1), np.uint64(2**64 - 1), np.int8(127), np.finfo(np.float64).max:
        x = np.full((2, 2), top)
        gives(x, "ScatterND", x, np.int32([[1], [1]]), x, **options)
    fails("data is bool", "ScatterElements", [True], [0], [True], **options)
