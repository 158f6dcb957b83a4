"""Published models' own folders, against sentence-transformers, transformers and timm."""

import base64
import contextlib
import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.models import task_samples as samples
from tests.models import task_zoo
from tests.models.uploading import uploaded
from tests.support.server import NO_PROXY

pytestmark = pytest.mark.slow

# For each element of an embedding, and for each probability.
TOLERANCE = 1e-4


class Model:
    def __init__(self, server, name):
        self.server, self.name, self.expected = server, name, task_zoo.answers(name)

    def post(self, route, body):
        """Gives the reply, and how many inputs it says were cut."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        url = f"http://{self.server.http_address}/models/{self.name}{route}"
        with urllib.request.build_opener(NO_PROXY).open(url, data) as reply:
            return json.load(reply), int(reply.headers.get("Onnxd-Truncated", 0))

    def infer(self, parameters=None, **inputs):
        arrays = {name: np.array(items, object) for name, items in inputs.items()}
        return self.server.infer(self.name, arrays, parameters=parameters)


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    name = request.param
    with uploaded(task_zoo.folder(name), tmp_path_factory.mktemp(name)) as server:
        yield Model(server, name)


def using(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


def assert_close(actual, expected):
    print(f"largest error: {np.abs(np.subtract(actual, expected)).max():.1e}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


def assert_same_records(actual, expected):
    """Lists of objects that are equal but for rounding in their scores."""

    def without_scores(records):
        return [{**record, "score": None} for record in records]

    assert without_scores(actual) == without_scores(expected)
    errors = [abs(a["score"] - e["score"]) for a, e in zip(actual, expected, strict=True)]
    print(f"largest error: {max(errors, default=0):.1e}")
    assert all(error <= TOLERANCE for error in errors)


@using(*task_zoo.EMBEDDERS)
class TestEmbedding:
    def test_a_batch_of_mixed_lengths(self, model):
        outputs = model.infer({"truncate": True}, text=samples.TEXTS)
        assert_close(outputs["embedding"], model.expected["embeddings"])

    def test_teis_route_normalizes_and_counts_the_texts_that_it_cuts(self, model):
        embeddings, cut = model.post("/embed", {"inputs": samples.TEXTS})
        expected = np.array(model.expected["embeddings"])
        assert_close(embeddings, expected / np.linalg.norm(expected, axis=1, keepdims=True))
        limit = model.expected["max_tokens"]
        assert cut == sum(count > limit for count in model.expected["tokens"]) > 0

    def test_single_texts_of_many_clients_over_grpc(self, model):
        def embed(text):
            return model.infer(text=[text])["embedding"][0]

        with ThreadPoolExecutor(16) as clients:
            embeddings = list(clients.map(embed, samples.SENTENCES))
        assert_close(embeddings, model.expected["embeddings"][: len(embeddings)])

    def test_openais_route_counts_the_same_tokens(self, model):
        count = len(samples.SENTENCES)
        reply, _ = model.post("/v1/embeddings", {"input": samples.SENTENCES})
        embeddings = [item["embedding"] for item in reply["data"]]
        assert_close(embeddings, model.expected["embeddings"][:count])
        assert reply["usage"]["prompt_tokens"] == sum(model.expected["tokens"][:count])

    def test_openais_route_refuses_a_long_text_with_both_counts(self, model):
        text = samples.TOO_LONG[0]
        with pytest.raises(urllib.error.HTTPError) as refusal:
            model.post("/v1/embeddings", {"input": text})
        with contextlib.closing(refusal.value) as reply:
            message = json.load(reply)["error"]["message"]
        assert f"{model.expected['tokens'][samples.TEXTS.index(text)]} tokens" in message
        assert f"takes {model.expected['max_tokens']}" in message


@using("ms-marco")
@pytest.mark.parametrize("index", range(len(samples.QUERIES)))
def test_reranking(model, index):
    query, documents = list(samples.QUERIES.items())[index]
    logits = np.array(model.expected[index])
    reply, _ = model.post("/v2/rerank", {"query": query, "documents": documents})
    order = [result["index"] for result in reply["results"]]
    assert order == np.argsort(-logits).tolist()
    scores = [result["relevance_score"] for result in reply["results"]]
    assert_close(scores, 1 / (1 + np.exp(-logits[order])))
    # Most probabilities are too near 0 to show an error, so the logits are compared too.
    raw, _ = model.post("/rerank", {"query": query, "texts": documents, "raw_scores": True})
    assert_close([result["score"] for result in raw], logits[order])


@using("sst2")
class TestTextClassification:
    def test_texts(self, model):
        results, cut = model.post("", {"inputs": samples.TEXTS})
        assert cut == len(samples.TOO_LONG)
        for actual, expected in zip(results, model.expected["texts"], strict=True):
            assert_same_records(actual, expected)

    def test_pairs(self, model):
        results, _ = model.post("/predict", {"inputs": samples.TEXT_PAIRS})
        for actual, expected in zip(results, model.expected["pairs"], strict=True):
            assert_same_records(actual, expected)


@using("ner")
class TestTokenClassification:
    @pytest.mark.parametrize("strategy", samples.AGGREGATION_STRATEGIES)
    def test_every_token_or_group(self, model, strategy):
        parameters = {"aggregation_strategy": strategy, "ignore_labels": []}
        results, _ = model.post("", {"inputs": samples.ENTITY_TEXTS, "parameters": parameters})
        for actual, expected in zip(results, model.expected[strategy], strict=True):
            assert_same_records(actual, expected)

    def test_the_default_is_simple_groups_without_the_unnamed(self, model):
        entities = json.loads(model.infer(text=samples.ENTITY_TEXTS[:1])["entities"][0])
        expected = [group for group in model.expected["simple"][0] if group["entity_group"] != "O"]
        assert {group["entity_group"] for group in expected} == {"PER", "LOC", "ORG"}
        assert_same_records(entities, expected)


@using("resnet50", "vit")
@pytest.mark.parametrize("photo", samples.PHOTOS)
def test_image_classification(model, photo):
    labels, _ = model.post("", task_zoo.photo(photo))
    assert_same_records(labels, model.expected[photo])


@using("timm-resnet18")
def test_timms_classifier_with_all_photos_in_one_request(model):
    outputs = model.infer(image=[task_zoo.photo(name) for name in samples.PHOTOS])
    expected = np.array([model.expected[name] for name in samples.PHOTOS])
    assert_close(outputs["scores"], expected)
    assert [int(label) for label in outputs["label"]] == expected.argmax(1).tolist()


@using("detr")
@pytest.mark.parametrize("photo", samples.DETECTION_PHOTOS)
@pytest.mark.parametrize("threshold", samples.THRESHOLDS)
def test_object_detection(model, photo, threshold):
    body = task_zoo.photo(photo)
    if threshold != samples.THRESHOLDS[0]:
        body = {"inputs": base64.b64encode(body).decode(), "parameters": {"threshold": threshold}}
    objects, _ = model.post("", body)
    expected = [dict(found) for found in model.expected[photo] if found["score"] > threshold]
    assert len(objects) == len(expected) > 0
    for actual, wanted in zip(objects, expected, strict=True):
        # An edge that is nearly a whole number may be rounded down to either pixel.
        assert actual.pop("box") == pytest.approx(wanted.pop("box"), abs=1)
    assert_same_records(objects, expected)
