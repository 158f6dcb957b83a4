"""Real models, uploaded to a running server and called with the stock tritonclient."""

import subprocess

import numpy as np
import onnx
import pytest

from tests.models import zoo
from tests.models.catalog import CATALOG, FLOAT_TOLERANCE
from tests.support import engine
from tests.support.server import ONNXD, Server

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as running:
        yield running
        for name in {version.name for version in running.models()}:
            running.delete(name)


@pytest.mark.parametrize("name", CATALOG)
def test_gives_the_expected_outputs(server, name):
    server.add(name, zoo.model_path(name))
    data_sets = zoo.data_sets(name)
    assert data_sets
    for inputs, expected in data_sets:
        actual = server.infer(name, inputs)
        assert actual.keys() == expected.keys()
        errors = {key: zoo.relative_error(actual[key], expected[key]) for key in expected}
        print(f"{name}: {max(errors.values()):.1e}")
        assert max(errors.values()) <= CATALOG[name].tolerance, errors


def test_four_bit_weights_give_float32_results_at_accuracy_level_1():
    model = onnx.load(zoo.model_path("smollm2-int4"))
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    loaded = engine.load(model)
    for inputs, expected in zoo.data_sets("smollm2-int4"):
        (logits,) = loaded.run(inputs, outputs=["logits"])
        assert zoo.relative_error(logits, expected["logits"]) <= FLOAT_TOLERANCE


def generate(run, inputs, count):
    """Greedy decoding, which feeds each step's cache to the next. Gives each step's logits."""
    steps = []
    for _ in range(count):
        outputs = dict(run(inputs))
        steps.append(outputs.pop("logits")[0, -1])
        length = inputs["attention_mask"].shape[1]
        inputs = {
            "input_ids": np.array([[steps[-1].argmax()]]),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.array([[length]]),
        } | {key.replace("present", "past_key_values"): value for key, value in outputs.items()}
    return np.array(steps)


def test_distilgpt2_generates_the_same_20_tokens(server):
    path = zoo.model_path("distilgpt2")
    server.add("gpt", path)
    prompt, _ = zoo.data_sets("distilgpt2")[1]
    session = zoo.reference_session(path)
    expected = generate(lambda inputs: zoo.run_reference(session, inputs), prompt, 20)
    actual = generate(lambda inputs: server.infer("gpt", inputs), prompt, 20)
    assert len(set(expected.argmax(1))) > 5
    assert actual.argmax(1).tolist() == expected.argmax(1).tolist()
    assert zoo.relative_error(actual, expected) <= CATALOG["distilgpt2"].tolerance


def test_the_tensors_of_vgg16_are_exported_with_onnxs_own_values(tmp_path):
    path, archive = zoo.model_path("vgg16"), tmp_path / "weights.npz"
    subprocess.run([ONNXD, "tensors", path, "--output", archive], check=True, capture_output=True)
    exported = np.load(archive)
    archive.unlink()
    initializers = onnx.load(path).graph.initializer
    assert initializers
    for tensor in initializers:
        assert np.array_equal(exported[tensor.name], onnx.numpy_helper.to_array(tensor))
