"""Random operators cannot match stored outputs, so their distributions are checked."""

import math

import numpy as np
import pytest

from tests.support import engine

COUNT = 50_000
# By the Dvoretzky-Kiefer-Wolfowitz bound, a right generator strays this far once in 10^9 runs.
MAX_DISTANCE = math.sqrt(math.log(2e9) / (2 * COUNT))


def draw(op, inputs, **attributes):
    return engine.load(engine.node_model(op, inputs=inputs, opset=22, **attributes)).run(inputs)[0]


def assert_follows(samples, cdf, points):
    assert samples.size == COUNT
    for point in points:
        assert np.mean(samples <= point) == pytest.approx(cdf(point), abs=MAX_DISTANCE)
    neighbours = np.corrcoef(samples.flat[:-1], samples.flat[1:])[0, 1]
    assert abs(neighbours) < 7 / math.sqrt(COUNT)


def draw_shaped(op, like, **attributes):
    if like:
        return draw(op + "Like", {"x": np.zeros(COUNT, np.float32)}, **attributes)
    return draw(op, {}, shape=[COUNT], **attributes)


@pytest.mark.parametrize("like", [False, True])
def test_uniform(like):
    samples = draw_shaped("RandomUniform", like, low=-2.0, high=6.0)
    assert samples.min() >= -2 and samples.max() <= 6
    assert_follows(samples, lambda x: (x + 2) / 8, np.linspace(-2, 6, 33))


@pytest.mark.parametrize("like", [False, True])
def test_normal(like):
    samples = draw_shaped("RandomNormal", like, mean=1.0, scale=3.0)
    assert_follows(samples, lambda x: math.erfc((1 - x) / 3 / 2**0.5) / 2, np.linspace(-9, 11, 41))


@pytest.mark.parametrize("probability", [0.1, 0.75])
def test_bernoulli(probability):
    samples = draw("Bernoulli", {"p": np.full(COUNT, probability, np.float32)})
    assert set(samples) == {0, 1}
    assert_follows(samples, lambda _: 1 - probability, [0])


def test_multinomial():
    weights = np.array([[1, 2, 3, 4]], np.float32)
    samples = draw("Multinomial", {"logits": np.log(weights)}, sample_size=COUNT)
    assert_follows(samples, [0.1, 0.3, 0.6, 1].__getitem__, range(4))
