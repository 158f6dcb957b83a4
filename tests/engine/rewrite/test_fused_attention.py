"""FusedAttention gives the plain graph's results, also for NaN, infinities and huge numbers."""

import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import normal

LARGEST = np.finfo(np.float32).max
KEYS = 21
GUARDED = "n = Softmax(m) bad = IsNaN(n) p = Where(bad, zero, n)"


def operands(queries):
    return {"q": normal(2, 3, queries, 8), "k": normal(2, 3, KEYS, 8), "v": normal(2, 3, KEYS, 5)}


def check(scores, inputs, softmax="p = Softmax(m)", **numbers):
    """`scores` computes m from q and kt. Returns the result."""
    signature = ", ".join(
        f"{'bool' if array.dtype == bool else 'float'}{list(array.shape) or ''} {name}"
        for name, array in inputs.items()
    )
    body = f"kt = Transpose <perm = [0, 1, 3, 2]> (k) {scores} {softmax} y = MatMul(p, v)"
    constants = {name: np.float32(number) for name, number in {"zero": 0, **numbers}.items()}
    model = engine.text_model(f"g ({signature}) => (float[] y) {{ {body} }}", 17, constants)
    with np.errstate(all="ignore"):
        oracle.assert_agrees(model, inputs, "reference")
    loaded = engine.load(model)
    assert "FusedAttention" in [step.op_type for step in loaded.profile(inputs)]
    return loaded.run(inputs)[0]


@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("fill", [-np.inf, -LARGEST, -1e4])
@pytest.mark.parametrize("where", ["Where(mask, s, fill)", "Where(mask, fill, s)"])
def test_a_where_hides_keys_that_are_not_finite(queries, fill, where):
    inputs = operands(queries)
    hidden = np.arange(KEYS) % 5 == 0
    inputs["k"][:, :, hidden] = np.float32([np.nan, np.inf, -np.inf, 1e30, LARGEST])[:, None]
    inputs["mask"] = hidden if "fill, s" in where else ~hidden
    assert np.isfinite(check(f"s = MatMul(q, kt) m = {where}", inputs, fill=fill)).all()


@pytest.mark.parametrize("softmax", ["p = Softmax(m)", GUARDED])
@pytest.mark.parametrize("fill", [-np.inf, -LARGEST, -3])
@pytest.mark.parametrize("shape", [(), (4, 1), (2, 1, 4, KEYS), (3, 1, KEYS)])
def test_fully_masked_rows_whatever_broadcasts(softmax, fill, shape):
    inputs = operands(4) | {"mask": np.array(normal(*shape) > 0)}
    inputs["mask"].reshape(-1, shape[-1] if shape else 1)[0] = False
    inputs["q"][0, 0, 0] = np.nan
    inputs["v"][1, 2, 3, 1] = np.inf
    check("s = MatMul(q, kt) m = Where(mask, s, fill)", inputs, softmax, fill=fill)


@pytest.mark.parametrize(
    "masks",
    [
        "a = Add(s, bias) m = Where(mask, a, fill)",
        "a = Where(mask, s, fill) m = Add(bias, a)",
        "a = Where(mask, s, fill) b = Add(a, bias) m = Where(other, fill, b)",
    ],
)
def test_masks_apply_in_the_graphs_order(masks):
    inputs = operands(4) | {"mask": normal(4, KEYS) > 0, "other": normal(3, 1, KEYS) > 1}
    inputs["bias"] = normal(2, 1, 4, KEYS)
    inputs["bias"][0, 0, :, 0] = [np.nan, np.inf, -np.inf, -LARGEST]
    check(f"s = MatMul(q, kt) {masks}", inputs, fill=-LARGEST)


def test_two_biases_that_cancel_still_round_the_scores_away():
    inputs = operands(4) | {"down": np.full(KEYS, -1e12, np.float32)}
    inputs["up"] = -inputs["down"]
    result = check("s = MatMul(q, kt) a = Add(s, down) m = Add(a, up)", inputs)
    oracle.assert_same(result, inputs["v"].mean(2, keepdims=True).repeat(4, 2))


@pytest.mark.parametrize("queries", [1, 7])
def test_scaled_operands_and_huge_values_do_not_overflow(queries):
    inputs = operands(queries)
    inputs["k"][0, :, 2] = LARGEST
    inputs["v"][1] = LARGEST / 2
    scores = "a = Mul(q, factor) b = Mul(kt, factor) m = MatMul(a, b)"
    assert np.isfinite(check(scores, inputs, factor=0.125)).all()


def test_an_operand_that_overflows_when_it_is_scaled_still_does():
    inputs = operands(4)
    inputs["q"][0] *= 1e10
    inputs["k"] *= 1e-30
    result = check("a = Mul(q, huge) m = MatMul(a, kt)", inputs, huge=1e30)
    assert np.isnan(result[0]).all()
    assert np.isfinite(result[1]).all()
