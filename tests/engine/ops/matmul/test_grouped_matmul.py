import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.nodes import fails
from tests.support.one_node import normal


@pytest.mark.parametrize(("tokens", "k", "n"), [(1, 40, 50), (700, 33, 70), (5, 3, 2), (4, 0, 3)])
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("constant", [False, True])
def test_each_selection_uses_its_group(tokens, k, n, transposed, constant):
    x, weights, bias = normal(tokens, k), normal(5, k, n), normal(5, n)
    groups = np.random.default_rng(0).choice([0, 1, 4], (tokens, 2))
    parameters = {"w": weights.swapaxes(1, 2).copy() if transposed else weights, "b": bias}
    inputs = {"x": x, "g": groups} | ({} if constant else parameters)
    model = engine.node_model(
        "GroupedMatMul",
        inputs,
        29,
        parameters if constant else None,
        order=["x", "w", "g", "b"],
        transB=transposed,
    )
    wanted = np.einsum("mk,mskn->msn", x, weights[groups]) + bias[groups]
    oracle.assert_same(engine.load(model, threads=2).run(inputs), [wanted], atol=1e-4)


def test_refusals():
    x, weights = normal(2, 3), normal(4, 3, 5)
    for group in -1, 4:
        message = rf"\[0, 4\), but element 1 is {group}"
        fails(message, "GroupedMatMul", x, weights, [[0], [group]], opset=29)
    fails("group_indices must have shape", "GroupedMatMul", x, weights, [[0]], opset=29)
    fails("the input must have shape", "GroupedMatMul", x, weights, [[0], [0]], opset=29, transB=1)
    fails("the bias must have shape", "GroupedMatMul", x, weights, [[0], [0]], x, opset=29)
