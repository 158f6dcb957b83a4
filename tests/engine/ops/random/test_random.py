"""The distributions are tested with the conformance cases."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support import engine
from tests.support.nodes import fails

X = {"x": np.full((4, 50), 0.5, np.float32)}
NODES = [
    ("RandomUniform", {}, {"shape": [200]}),
    ("RandomNormal", {}, {"shape": [200]}),
    ("RandomUniformLike", X, {}),
    ("RandomNormalLike", X, {}),
    ("Bernoulli", X, {}),
    ("Multinomial", X, {"sample_size": 50}),
]


@pytest.mark.parametrize(("name", "inputs", "attributes"), NODES)
def test_only_a_seed_repeats_a_result(name, inputs, attributes):
    def two_runs(**seed):
        model = engine.load(engine.node_model(name, inputs, **attributes, **seed))
        return [model.run(inputs)[0].tolist() for _ in range(2)]

    first, second = two_runs()
    assert first != second
    assert two_runs(seed=1.0) == [two_runs(seed=1.0)[0]] * 2
    assert two_runs(seed=1.0) != two_runs(seed=2.0)


def test_rounding_never_reaches_the_upper_bound():
    model = engine.node_model("RandomUniform", {}, shape=[50000], dtype=TensorProto.FLOAT16)
    assert 0.99 < engine.load(model).run({})[0].max() < 1


def test_multinomial_follows_its_log_probabilities():
    x = {"x": np.float32([[-np.inf, 1000, 1000 + np.log(3), -np.inf]])}
    model = engine.load(engine.node_model("Multinomial", x, sample_size=10000, seed=1.0))
    counts = np.bincount(model.run(x)[0][0], minlength=4)
    assert counts[0] == counts[3] == 0
    assert counts[2] == pytest.approx(7500, abs=250)
    fails("log-probabilities", "Multinomial", [[np.nan, 0.0]])
