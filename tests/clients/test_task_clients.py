"""The stock clients of hosted APIs, unchanged, against tiny models on a server of our own.

It runs in the clients environment. The expected values are NumPy's.
"""

import asyncio
import base64
import json
import os

# The libraries read these when they are imported.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    no_proxy="127.0.0.1",
)

import cohere
import numpy as np
import openai
import pytest
import tiktoken
import tritonclient.grpc
import tritonclient.http
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from tritonclient.utils import InferenceServerException

from tests.e2e import task_models as models
from tests.support.server import Server, triton_inputs

pytestmark = pytest.mark.slow

KEY = "inference-token-for-tests"
TEXTS = ["the cat sat on the mat", "a dog", "Ada loves Rome, é 東京!", "a bird sings"]
EMBEDDINGS = np.array([models.embedding_of(text) for text in TEXTS])
QUERY = "the cat"
RELEVANCE = np.array([1 / (1 + np.exp(-models.relevance_logit(QUERY, text))) for text in TEXTS])
RANKING = np.argsort(-RELEVANCE).tolist()
LONG_TEXT = "cat " * 40
PHOTO = models.photo()
FOLDERS = {
    "embedder": models.embedder(),
    "reranker": models.reranker(),
    "classifier": models.classifier(),
    "tagger": models.tagger({"ada": "B-PER", "rome": "B-LOC"}),
    "colours": models.image_classifier(),
    "detector": models.detector(),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with Server(store, env={"ONNXD_INFERENCE_TOKEN": KEY}, token=KEY) as running:
        for name, files in FOLDERS.items():
            models.add_folder(running, name, files)
        yield running


@pytest.fixture
def url(server):
    return f"http://{server.http_address}"


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def assert_best_first(results, labels, scores, count):
    order = np.argsort(-scores)[:count]
    assert [result.label for result in results] == [labels[i] for i in order]
    assert_close([result.score for result in results], scores[order])


class TestOpenAi:
    @pytest.fixture
    def client(self, url):
        with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
            yield client

    @pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "u"}], ids=str)
    def test_embeddings(self, client, options):
        reply = client.embeddings.create(model="embedder", input=TEXTS, **options)
        assert [item.index for item in reply.data] == [0, 1, 2, 3]
        assert_close([item.embedding for item in reply.data], EMBEDDINGS)
        tokens = sum(len(models.TOKENIZER.encode(text)) for text in TEXTS)
        assert (reply.model, reply.usage.prompt_tokens) == ("embedder", tokens)

    def test_one_text_in_fewer_dimensions(self, client):
        (item,) = client.embeddings.create(model="org/embedder", input=TEXTS[0], dimensions=3).data
        assert_close(item.embedding, models.unit(EMBEDDINGS[0, :3]))

    def test_the_asynchronous_client(self, url):
        async def embed_each():
            async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
                calls = [client.embeddings.create(model="embedder", input=text) for text in TEXTS]
                return [reply.data[0].embedding for reply in await asyncio.gather(*calls)]

        assert_close(asyncio.run(embed_each()), EMBEDDINGS)

    def test_models(self, client):
        assert {model.id for model in client.models.list()} == FOLDERS.keys()
        assert client.models.retrieve("embedder").id == "embedder"
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("absent")

    @pytest.mark.parametrize(
        ("model", "text", "error", "cause"),
        [
            ("absent", "a cat", openai.NotFoundError, "absent"),
            ("reranker", "a cat", openai.BadRequestError, "rerank"),
            ("embedder", LONG_TEXT, openai.BadRequestError, "42 tokens"),
        ],
        ids=["unknown model", "wrong task", "long text"],
    )
    def test_an_error_names_its_cause(self, client, model, text, error, cause):
        with pytest.raises(error) as raised:
            client.embeddings.create(model=model, input=text)
        assert cause in raised.value.body["message"]

    def test_a_wrong_key(self, client):
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").embeddings.create(model="embedder", input="a")


class TestCohere:
    @pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2], ids=["v1", "v2"])
    @pytest.mark.parametrize("options", [{}, {"top_n": 2}], ids=str)
    def test_rerank(self, url, kind, options):
        client = kind(KEY, base_url=url)
        results = client.rerank(model="reranker", query=QUERY, documents=TEXTS, **options).results
        best = RANKING[: options.get("top_n")]
        assert [result.index for result in results] == best
        assert_close([result.relevance_score for result in results], RELEVANCE[best])

    def test_v1_takes_objects_and_returns_them_with_no_model_named(self, url):
        documents = [{"text": text} for text in TEXTS]
        client = cohere.Client(KEY, base_url=url)
        results = client.rerank(query=QUERY, documents=documents, return_documents=True).results
        assert [result.document.text for result in results] == [TEXTS[i] for i in RANKING]

    def test_v2_cuts_documents(self, url):
        reply = cohere.ClientV2(KEY, base_url=url).rerank(
            model="reranker", query=QUERY, documents=["a dog sat on the mat"], max_tokens_per_doc=2
        )
        assert_close(reply.results[0].relevance_score, RELEVANCE[TEXTS.index("a dog")])

    def test_an_error_names_its_cause(self, url):
        client = cohere.ClientV2(KEY, base_url=url)
        with pytest.raises(cohere.BadRequestError, match="embedding"):
            client.rerank(model="embedder", query=QUERY, documents=TEXTS)


class TestInferenceClient:
    @pytest.fixture
    def client(self, url):
        return lambda name: InferenceClient(f"{url}/models/{name}", token=KEY)

    def test_features(self, client):
        embedder = client("embedder")
        assert_close(embedder.feature_extraction(TEXTS), EMBEDDINGS)
        assert_close(embedder.feature_extraction(TEXTS[0]), EMBEDDINGS[:1])
        shorter = embedder.feature_extraction(TEXTS[0], dimensions=3, normalize=True)
        assert_close(shorter, [models.unit(EMBEDDINGS[0, :3])])

    def test_a_long_text_is_cut_at_either_end_or_refused(self, client):
        embedder, text = client("embedder"), LONG_TEXT + "dog"
        assert_close(embedder.feature_extraction(text), [models.embedding_of("cat " * 14)])
        kept_end = embedder.feature_extraction(text, truncation_direction="left")
        assert_close(kept_end, [models.embedding_of("cat " * 13 + "dog")])
        with pytest.raises(BadRequestError, match="43 tokens"):
            embedder.feature_extraction(text, truncate=False)

    @pytest.mark.parametrize("top_k", [None, 2])
    def test_text_classification(self, client, top_k):
        results = client("classifier").text_classification(TEXTS[0], top_k=top_k)
        assert_best_first(results, models.SENTIMENTS, models.sentiment_of(TEXTS[0]), top_k)

    def test_token_classification(self, client):
        text = "🎉 Ada loves Rome"
        groups = client("tagger").token_classification(text)
        found = [
            (group.entity_group, group.word, text[group.start : group.end]) for group in groups
        ]
        assert found == [("PER", "ada", "Ada"), ("LOC", "rome", "Rome")]
        assert_close([group.score for group in groups], [0.6, 0.6])
        tokens = client("tagger").token_classification(
            text, aggregation_strategy="none", ignore_labels=["B-LOC"]
        )
        assert [token.entity for token in tokens] == ["O", "B-PER", "O"]

    @pytest.mark.parametrize("top_k", [None, 2], ids=["bare file", "base64"])
    def test_image_classification(self, client, tmp_path, top_k):
        path = tmp_path / "photo.png"
        path.write_bytes(PHOTO)
        for image in (PHOTO, path):
            results = client("colours").image_classification(image, top_k=top_k)
            assert_best_first(results, models.COLOURS, models.colours_of(PHOTO), top_k or 5)

    def test_object_detection(self, client):
        def detect(**options):
            found = client("detector").object_detection(PHOTO, **options)
            return [(o.label, o.box.xmin, o.box.ymin, o.box.xmax, o.box.ymax) for o in found]

        assert detect() == [("cat", 10, 6, 30, 18)]
        assert detect(threshold=0.2) == [("cat", 10, 6, 30, 18), ("dog", 0, 0, 10, 6)]

    def test_a_broken_image_is_refused(self, client):
        with pytest.raises(BadRequestError, match="PNG"):
            client("colours").image_classification(PHOTO[:100])

    def test_endpoint_information_and_health(self, url):
        embedder = InferenceClient(f"{url}/models/embedder", provider="hf-inference", token=KEY)
        assert embedder.get_endpoint_info()["max_input_length"] == 16
        assert embedder.health_check()


class TestLangChain:
    def embeddings(self, url, **options):
        return OpenAIEmbeddings(model="embedder", base_url=f"{url}/v1", api_key=KEY, **options)

    def test_embeddings_with_the_one_option(self, url):
        embeddings = self.embeddings(url, check_embedding_ctx_length=False)
        # More than the 1,000 texts that it puts in one request.
        assert_close(embeddings.embed_documents(TEXTS * 300), np.tile(EMBEDDINGS, (300, 1)))
        store = InMemoryVectorStore.from_texts(TEXTS, embeddings)
        found = [document.page_content for document in store.similarity_search(QUERY)]
        assert found == [TEXTS[i] for i in np.argsort(-EMBEDDINGS @ models.embedding_of(QUERY))]

    def test_without_the_option_the_error_names_it(self, url, monkeypatch):
        # tiktoken would download cl100k. In this stand-in, the ids are valid for our model too.
        ranks = {bytes([byte]): (byte - ord("a")) % 256 for byte in range(256)}
        stand_in = tiktoken.Encoding(
            "letters", pat_str=".", mergeable_ranks=ranks, special_tokens={}
        )
        monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", stand_in)
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            self.embeddings(url).embed_documents(["cat", "dog"])

    def test_rerank(self, url):
        reranker = CohereRerank(model="reranker", base_url=url, cohere_api_key=KEY)
        kept = reranker.compress_documents([Document(text) for text in TEXTS], QUERY)
        assert [document.page_content for document in kept] == [TEXTS[i] for i in RANKING[:3]]
        scores = [document.metadata["relevance_score"] for document in kept]
        assert_close(scores, RELEVANCE[RANKING[:3]])


class TestTritonClient:
    @pytest.fixture(params=["grpc", "http", "http with JSON tensors"])
    def infer(self, request, server):
        over_grpc, in_json = request.param == "grpc", "JSON" in request.param
        module = tritonclient.grpc if over_grpc else tritonclient.http
        address = server.grpc_address if over_grpc else server.http_address

        def infer(model, parameters=None, **inputs):
            if in_json and "image" in inputs:
                inputs["image"] = [base64.b64encode(file) for file in inputs["image"]]
            arrays = {name: np.array(items, object) for name, items in inputs.items()}
            tensors = triton_inputs(arrays, module)
            for tensor in tensors if in_json else ():
                tensor.set_data_from_numpy(arrays[tensor.name()], binary_data=False)
            headers = dict(server.metadata)
            return client.infer(model, tensors, headers=headers, parameters=parameters).as_numpy

        with module.InferenceServerClient(address) as client:
            yield infer

    def test_embedding(self, infer):
        assert_close(infer("embedder", text=TEXTS)("embedding"), EMBEDDINGS)
        assert_close(infer("embedder", text=[[text] for text in TEXTS])("embedding"), EMBEDDINGS)

    def test_a_long_text_is_refused_unless_it_may_be_cut(self, infer):
        with pytest.raises(InferenceServerException, match="42 tokens"):
            infer("embedder", text=[LONG_TEXT])
        cut = infer("embedder", {"truncate": True}, text=[LONG_TEXT])("embedding")
        assert_close(cut, [models.embedding_of("cat " * 14)])

    def test_rerank(self, infer):
        assert_close(infer("reranker", query=[QUERY], text=TEXTS)("score"), RELEVANCE)

    def test_text_classification(self, infer):
        output = infer("classifier", text=TEXTS)
        scores = np.array([models.sentiment_of(text) for text in TEXTS])
        assert_close(output("scores"), scores)
        assert output("label").tolist() == [models.SENTIMENTS[i].encode() for i in scores.argmax(1)]

    def test_image_classification(self, infer):
        files = [PHOTO, models.photo(24, 56, seed=1, kind="JPEG")]
        output = infer("colours", image=files)
        scores = np.array([models.colours_of(file) for file in files])
        assert_close(output("scores"), scores)
        assert output("label").tolist() == [models.COLOURS[i].encode() for i in scores.argmax(1)]

    def test_object_detection(self, infer):
        (found,) = json.loads(infer("detector", image=[PHOTO])("objects")[0])
        box = {"xmin": 10, "ymin": 6, "xmax": 30, "ymax": 18}
        assert found == {"label": "cat", "score": pytest.approx(0.75), "box": box}
