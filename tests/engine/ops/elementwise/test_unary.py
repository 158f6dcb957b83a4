import math

import numpy as np
import pytest

from tests.support import engine
from tests.support.one_node import check_node, normal, run_node
from tests.support.oracle import assert_same

EDGES = [0, 1e-30, 1e-7, 0.5, 1, 1.5, 2.5, 20, 87, 100, 1e10, np.inf]
VALUES = np.concatenate([EDGES, np.negative(EDGES), [np.nan], np.linspace(-9, 9, 301)])

DEFINITIONS = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.round,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Atanh": np.arctanh,
    "Erf": np.vectorize(math.erf),
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_functions_are_accurate_over_the_whole_range(name):
    for dtype, rtol in [(np.float32, 3e-6), (np.float64, 1e-12)][: 1 if name == "Celu" else 2]:
        x = VALUES.astype(dtype)
        with np.errstate(all="ignore"):
            wanted = DEFINITIONS[name](x.astype(np.float64)).astype(dtype)
        assert_same(run_node(name, x), wanted, rtol, 1e-6 if name == "HardSwish" else 1e-37)


@pytest.mark.parametrize("name", ["Sin", "Cos"])
def test_waves_are_accurate_at_their_zeros_far_from_the_origin(name):
    x = np.float32(np.pi / 2 * np.arange(-700_000, 700_000, 7))
    assert_same(run_node(name, x), np.float32(DEFINITIONS[name](np.float64(x))), 3e-7, 0)
    assert np.signbit(run_node("Sin", np.float32([-0.0, 0]))).tolist() == [True, False]


def test_clip_takes_its_bounds_from_attributes_or_inputs():
    x = np.float32([-5, 0, 5])
    assert run_node("Clip", x, opset=6, min=-1.0).tolist() == [-1, 0, 5]
    assert run_node("Clip", x, None, np.float32(2)).tolist() == [-5, 0, 2]
    assert run_node("Clip", x, np.float32(3), np.float32(1)).tolist() == [1, 1, 1]
    large = np.array([2**62 + 1, -(2**62) - 1])
    assert run_node("Clip", large, np.int64(0)).tolist() == [2**62 + 1, 0]


def test_a_clip_bound_of_several_numbers_is_refused():
    with pytest.raises(engine.Refused, match="min must be one number"):
        run_node("Clip", normal(3), normal(3))


@pytest.mark.parametrize(
    ("name", "biased"),
    [
        ("Gelu", False),
        ("QuickGelu", False),
        ("FastGelu", False),
        ("FastGelu", True),
        ("BiasGelu", True),
    ],
)
def test_microsoft_gelus(name, biased):
    check_node(name, normal(2, 5, 19) * 3, *[normal(19)] * biased, domain="com.microsoft")
