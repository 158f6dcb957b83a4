"""Random small graphs give what ONNX Runtime gives, with rewrites on and off.

DIFFERENTIAL_GRAPHS=20000 searches further than the default.
"""

import os

import numpy as np
import onnx
import pytest

from tests.differential.builder import run_unoptimized
from tests.differential.steps import image_graph, tensor_graph
from tests.support import engine


@pytest.mark.parametrize("seed", range(int(os.environ.get("DIFFERENTIAL_GRAPHS", "500"))))
@pytest.mark.parametrize("make", [image_graph, tensor_graph])
def test_random_graph(make, seed):
    model, inputs = make(seed)
    print(*map(onnx.helper.printable_node, model.graph.node), sep="\n")
    print({name: value.shape for name, value in inputs.items()})
    expected = run_unoptimized(model, inputs)
    for rewrites in (False, True):
        loaded = engine.load(model, rewrites=rewrites, threads=1 + seed % 2)
        # The second run reuses the plan, and finds its arena dirty.
        for outputs in (loaded.run(inputs), loaded.run(inputs)):
            for actual, wanted in zip(outputs, expected, strict=True):
                tolerance = 1e-4 * np.abs(wanted).max(initial=0.1)
                np.testing.assert_allclose(
                    actual, wanted, 0, tolerance, err_msg=f"{rewrites=}", strict=True
                )
