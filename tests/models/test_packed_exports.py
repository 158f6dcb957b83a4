"""The encoders that exporters really write share every matmul in a packed run."""

import subprocess

import numpy as np
import pytest

from tests.models import zoo
from tests.support import engine

pytestmark = pytest.mark.slow

FAMILIES = ["bert", "mpnet", "roberta", "xlm-roberta", "distilbert"]


def request(names, words, *lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(lengths).integers(3, words, mask.shape)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    return {name: inputs[name] for name in names}


def run_packed(path, words, tolerance=1e-4):
    """Compares a packed run with ONNX Runtime, and gives the steps that multiply."""
    loaded, session = engine.load(path, threads=2), zoo.reference_session(path)
    assert loaded.report.packs_tokens
    names = [value.name for value in session.get_inputs()]
    requests = [request(names, words, *lengths) for lengths in [(5,), (40,), (1,), (11, 6), (17,)]]
    for inputs, outputs in zip(requests, loaded.run_together(requests), strict=True):
        for actual, expected in zip(outputs, session.run(None, inputs), strict=True):
            assert zoo.relative_error(actual, expected) <= tolerance
    return [step for step in loaded.profile(requests) if step.op_type in ("MatMul", "Gemm")]


def assert_all_shared(steps):
    tokens = 5 + 40 + 1 + 2 * 11 + 17
    assert steps and all(f"{tokens}," in step.output for step in steps), steps


@pytest.fixture(scope="module")
def exports():
    folder = zoo.CACHE / "encoders"
    folder.mkdir(parents=True, exist_ok=True)
    missing = [f for f in FAMILIES if not (folder / f"{f}-dynamo-optimized.onnx").exists()]
    if missing:
        command = [zoo.MODELS_PYTHON, "-m", "tests.models.builders.encoders", folder, *missing]
        subprocess.run(command, check=True)
    return folder


@pytest.mark.timeout(900)
@pytest.mark.parametrize("form", ["script", "dynamo", "script-optimized", "dynamo-optimized"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_packed(exports, family, form):
    assert_all_shared(run_packed(exports / f"{family}-{form}.onnx", 100))


@pytest.mark.parametrize(
    ("name", "tolerance"), [("minilm", 1e-4), ("minilm-optimized", 1e-4), ("minilm-fp16", 1e-2)]
)
def test_minilm_is_packed(name, tolerance):
    assert_all_shared(run_packed(zoo.model_path(name), 30000, tolerance))
