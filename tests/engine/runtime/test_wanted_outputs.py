"""A request for some outputs computes only what those need."""

import numpy as np
import pytest

from tests.support import engine

X = np.arange(12, dtype=np.float32).reshape(3, 4)
BRANCHES = """g (float[N,4] x, int64[2] shape) => (float[N,4] a, float[N,4] b, float[P,Q] c) {
    a = Neg (x)
    b = Sin (a)
    c = Reshape (x, shape)
}"""


def test_only_the_nodes_behind_the_wanted_outputs_run():
    loaded = engine.load(engine.text_model(BRANCHES))
    inputs = {"x": X, "shape": np.array([2, 6])}
    for outputs, nodes in [
        (["a"], ["Neg"]),
        (["b"], ["Neg", "Sin"]),
        ([], ["Neg", "Reshape", "Sin"]),
        (["c", "a"], ["Neg", "Reshape"]),
    ]:
        assert sorted(step.op_type for step in loaded.profile(inputs, outputs)) == nodes
    c, a = loaded.results()
    np.testing.assert_array_equal(c, X.reshape(2, 6))
    np.testing.assert_array_equal(a, -X)


def test_a_node_that_only_other_outputs_need_cannot_fail_the_run():
    loaded = engine.load(engine.text_model(BRANCHES))
    inputs = {"x": X, "shape": np.array([5, 5])}
    np.testing.assert_allclose(loaded.run(inputs, outputs=["b"])[0], np.sin(-X), atol=1e-6)
    with pytest.raises(engine.RunError, match="Reshape"):
        loaded.run(inputs)


def test_a_batch_that_runs_in_chunks_returns_the_wanted_output():
    graph = """g (float[N,1024,1] a, float[N,1,1024] b) => (float[] other, float[] y) {
        other = Neg (a)
        s = Add (a, b)
        y = ReduceMax <axes = [2]> (s)
    }"""
    a = np.random.default_rng(0).normal(size=(20, 1024, 1)).astype(np.float32)
    loaded = engine.load(engine.text_model(graph))
    (y,) = loaded.run({"a": a, "b": a.reshape(20, 1, 1024)}, outputs=["y"])
    np.testing.assert_array_equal(y, a + a.max(axis=1, keepdims=True))
