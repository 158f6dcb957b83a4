"""A quick run of the differential tester, and tests of the tester itself.

`make fuzz` and `python -m tests.differential` search further.
"""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.differential import compare
from tests.differential.case import Case
from tests.differential.generator import RECIPES, generate
from tests.differential.search import save_shrunk, search
from tests.differential.tolerance import Tolerance
from tests.support import engine

ROOT = Path(__file__).parents[2]
GRAPHS = 100 * len(RECIPES)


@pytest.fixture(scope="module")
def quick_run():
    coverage = compare.Coverage()
    return next(search(range(GRAPHS), coverage), None), coverage


def test_random_graphs_give_the_same_results_every_way(quick_run):
    report, coverage = quick_run
    assert report is None, report
    runs = coverage.counts["runs"]
    assert coverage.counts[compare.REWRITES] > 0.95 * runs
    assert coverage.counts[compare.ONNX_RUNTIME] > 0.8 * runs
    assert coverage.counts[compare.BATCHING] > 0.03 * runs
    assert coverage.counts[compare.PACKING] > 0.02 * GRAPHS


def test_every_rewrite_rule_is_exercised(quick_run):
    """A new rule needs a pattern in generator.RECIPES."""
    sources = "".join(path.read_text() for path in (ROOT / "engine/rewrite").rglob("*.cc"))
    names = {*re.findall(r'"([a-z0-9]+(?:-[a-z0-9]+)+)"', sources)}
    names |= {*re.findall(r'\.name = "([^"]+)"', sources)}
    assert set(quick_run[1].rules) == names


def test_a_seed_always_gives_the_same_case():
    for seed in range(len(RECIPES)):
        first, second = generate(seed), generate(seed)
        assert first.model == second.model
        np.testing.assert_equal(first.runs, second.runs)


def case_of(body, x, **weights):
    graph = f"g (float[?] x) => (float[] y) {{ {body} }}"
    return Case(engine.text_model(graph, 19, weights), [{"x": np.float32(x)}])


@pytest.mark.parametrize(
    ("actual", "same"),
    [
        ([1.0001, 10, np.inf, np.nan], True),
        ([1.002, 10, np.inf, np.nan], False),
        ([np.nan, 10, np.inf, np.nan], False),
        ([1, 10, -np.inf, np.nan], False),
        ([1, 10, np.nan, np.nan], False),
        ([1, 10, np.inf, 0], False),
        ([1, 10, np.inf], False),
    ],
)
def test_only_rounding_is_tolerated(actual, same):
    case = case_of("y = Identity(x)", [1, 10, np.inf, np.nan])
    feed = case.runs[0]
    assert (Tolerance(case).difference([np.float32(actual)], [feed["x"]], feed) is None) == same


def test_a_quantizer_may_round_either_way_only_on_a_tie():
    body = "q = QuantizeLinear(x, w) y = DequantizeLinear(q, w)"
    case = case_of(body, [2.5, 2.4], w=np.float32(1))
    tolerance, wanted = Tolerance(case), [np.float32([2, 2])]
    assert tolerance.difference([np.float32([3, 2])], wanted, case.runs[0]) is None
    assert "y[1]" in tolerance.difference([np.float32([2, 3])], wanted, case.runs[0])


class WrongTanh(engine.Model):
    """An engine whose rewrites turn Tanh into Sigmoid."""

    def __init__(self, source, threads, rewrites, limits, **options):
        if rewrites:
            model = onnx.ModelProto.FromString(source)
            for node in model.graph.node:
                node.op_type = node.op_type.replace("Tanh", "Sigmoid")
            source = model
        super().__init__(source, threads, rewrites, limits, **options)


def test_a_failure_is_shrunk_and_saved_with_a_command(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "Model", WrongTanh)
    case = case_of("a = Neg(x) b = Abs(a) c = Tanh(b) d = Add(c, x) y = Neg(d)", np.arange(16))
    report = save_shrunk(case, compare.compare(case), tmp_path)
    assert report.startswith(compare.REWRITES)
    small = Case.load(tmp_path)
    assert [node.op_type for node in small.model.graph.node] == ["Tanh"]
    assert [data.size for feed in small.runs for data in feed.values()] == [1]
    assert compare.compare(small) is not None

    # Another process has the true engine.
    command = shlex.split(report.partition("To reproduce:")[2])
    replay = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "agree" in replay.stdout
