"""The binding must not add work to the calls that the benchmarks time."""

import pickle

import numpy as np

from tests.support import engine


def test_an_array_that_reached_a_worker_by_pickle_is_not_copied():
    engine._array_header.cache_clear()  # An equal type that was never pickled would answer for it.
    model = engine.load(engine.text_model("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    sent = pickle.loads(pickle.dumps(np.zeros(2, np.float32)))
    model.bind({"x": sent})
    sent[:] = [1, 2]
    model.execute()
    assert model.results()[0].tolist() == [-1, -2]
