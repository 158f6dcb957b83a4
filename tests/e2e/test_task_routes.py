"""Texts and images through each route that clients speak."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.e2e import task_models as tiny
from tests.e2e.rest_client import call, onnxd
from tests.support.server import triton_inputs, wait_until

TEXTS = ["the cat sat on the mat.", "a dog", "", "Ada loves Rome, the bird sings!"]
LONG = "the cat " + "dog " * 30 + "on mat"
ENTITY_TAGS = {"ada": "B-PER", "rome": "B-LOC", "b": "B-PER", "##o": "I-PER", "##b": "I-LOC"}


@pytest.fixture(scope="module")
def tasks(server):
    for name, files in {
        "embedder": tiny.embedder(),
        "classifier": tiny.classifier(),
        "reranker": tiny.reranker(),
        "tagger": tiny.tagger(ENTITY_TAGS),
        "colours": tiny.image_classifier(),
        "detector": tiny.detector(),
    }.items():
        tiny.add_folder(server, name, files)
    return server


def post(server, path, body, **headers):
    reply = call(server, "POST", path, body, headers)
    assert reply.status == 200, reply.body
    return reply.json


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def assert_ranked(ranked, labels, scores, count=None):
    order = np.argsort(-scores)[:count]
    assert [each["label"] for each in ranked] == [labels[i] for i in order]
    close([each["score"] for each in ranked], scores[order])


def strings(*texts):
    return np.array([text.encode() if isinstance(text, str) else text for text in texts], object)


def test_openai_embeddings_come_in_order_with_their_token_count(tasks):
    reply = post(tasks, "/v1/embeddings", {"input": TEXTS, "model": "some-org/embedder"})
    assert [each["index"] for each in reply["data"]] == [0, 1, 2, 3]
    close([each["embedding"] for each in reply["data"]], [tiny.embedding_of(t) for t in TEXTS])
    tokens = sum(len(tiny.TOKENIZER.encode(text).ids) for text in TEXTS)
    assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    assert (reply["object"], reply["model"]) == ("list", "embedder")


def test_embeddings_in_base64_are_cut_and_then_normalized(tasks):
    body = {"input": "a dog", "encoding_format": "base64", "dimensions": 3}
    [item] = post(tasks, "/v1/embeddings", body)["data"]
    expected = tiny.unit(tiny.embedding_of("a dog")[:3])
    close(np.frombuffer(base64.b64decode(item["embedding"]), "<f4"), expected)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"input": LONG}, 400, ["text 0", "36 tokens", "takes 16", "truncate"]),
        ({"input": [[9906, 1917]]}, 400, ["check_embedding_ctx_length=False"]),
        ({"input": [5, 6]}, 400, ["token_ids"]),
        ({"input": []}, 400, ["no text"]),
        ({"input": ["a", None]}, 400, ["null"]),
        ({"input": ["a"] * 2049}, 400, ["2049 texts", "--max-inputs"]),
        ({"input": ["a", "a" * (2**20 + 1)]}, 400, ["text 1", "--max-text-bytes"]),
        ({"input": "a", "dimensions": 9}, 400, ["dimensions", "have 8"]),
        ({"input": "a", "dimensions": "2"}, 400, ["dimensions", "integer"]),
        ({"input": "a", "encoding_format": "int8"}, 400, ["encoding_format"]),
        ({"input": "a", "model": "reranker"}, 400, ["task rerank", '"embedder"']),
        ({"input": "a", "model": "text-embedding-3-small"}, 404, ["unknown model", '"embedder"']),
        ({}, 400, ['"input" is missing']),
        ("{", 400, ["JSON"]),
    ],
)
def test_openai_errors_have_its_form_and_name_the_cause(tasks, body, status, words):
    reply = call(tasks, "POST", "/v1/embeddings", body)
    assert reply.status == status
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    for word in words:
        assert word in reply.json["error"]["message"]


def test_the_model_list_suits_openai_and_kserve(tasks):
    listed = call(tasks, "GET", "/v1/models").json
    assert [each["id"] for each in listed["data"]] == listed["models"]
    assert "embedder" in listed["models"]
    one = call(tasks, "GET", "/v1/models/embedder").json
    assert one["id"] == one["name"] == "embedder"
    assert (one["ready"], one["object"]) == (True, "model")
    assert call(tasks, "GET", "/v1/models/other").status == 404


@pytest.mark.parametrize(
    ("direction", "kept"),
    [("right", "the cat" + " dog" * 12), ("Left", "dog " * 12 + "on mat")],
)
def test_tei_cuts_a_long_text_and_says_so(tasks, direction, kept):
    before = tasks.metric("onnxd_truncated_inputs_total", model="embedder")
    body = {"inputs": [LONG, "a dog"], "truncation_direction": direction}
    reply = call(tasks, "POST", "/embed", body)
    close(reply.json, [tiny.embedding_of(kept), tiny.embedding_of("a dog")])
    assert reply.headers["Onnxd-Truncated"] == "1"
    assert tasks.metric("onnxd_truncated_inputs_total", model="embedder") == before + 1


def test_truncate_overrides_either_default(tasks):
    refused = call(tasks, "POST", "/embed", {"inputs": LONG, "truncate": False})
    refused.assert_error(400, "36 tokens")
    assert refused.json["error_type"] == "Validation"
    reply = call(tasks, "POST", "/v1/embeddings", {"input": LONG, "truncate": True})
    assert (reply.headers["Onnxd-Truncated"], reply.json["usage"]["total_tokens"]) == ("1", 16)


def test_tei_embeds_one_string_as_a_list_and_can_leave_it_unnormalized(tasks):
    reply = post(tasks, "/models/embedder/embed", {"inputs": "a dog", "normalize": False})
    close(reply, [tiny.token_vectors("a dog").mean(0)])


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/models/reranker/v2/rerank"])
def test_rerank_gives_the_best_first(tasks, path):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[3]]
    texts = [TEXTS[0], TEXTS[1], TEXTS[3]]
    body = {"query": "a cat", "documents": documents, "top_n": 2, "return_documents": True}
    results = post(tasks, path, body)["results"]
    scores = 1 / (1 + np.exp([-tiny.relevance_logit("a cat", text) for text in texts]))
    best = np.argsort(-scores)[:2]
    assert [(r["index"], r["document"]["text"]) for r in results] == [(i, texts[i]) for i in best]
    close([each["relevance_score"] for each in results], scores[best])


def test_rerank_cuts_documents_on_request_and_gives_raw_scores(tasks):
    body = {"query": "a cat", "texts": [TEXTS[0]], "raw_scores": True, "max_tokens_per_doc": 3}
    [result] = post(tasks, "/rerank", body | {"return_text": True})
    close(result["score"], tiny.relevance_logit("a cat", "the cat sat"))
    assert result["text"] == TEXTS[0]


def test_predict_tells_one_pair_from_a_batch(tasks):
    path = "/models/classifier/predict"
    pair = post(tasks, path, {"inputs": ["a cat", "a dog"]})
    assert_ranked(pair, tiny.SENTIMENTS, tiny.sentiment_of("a cat", "a dog"))
    batch = post(tasks, path, {"inputs": [["a cat"], ["a cat", "a dog"]]})
    assert_ranked(batch[0], tiny.SENTIMENTS, tiny.sentiment_of("a cat"))
    assert_ranked(batch[1], tiny.SENTIMENTS, tiny.sentiment_of("a cat", "a dog"))
    call(tasks, "POST", path, {"inputs": ["a", "b", "c"]}).assert_error(400, "one pair")


def test_a_route_that_several_models_fit_needs_a_name_or_a_default(tasks, start):
    call(tasks, "POST", "/predict", {"inputs": "a"}).assert_error(400, '"classifier", "reranker"')
    other = start("--default-model=classifier", repository=tasks.repository)
    assert_ranked(post(other, "/predict", {"inputs": "a"}), tiny.SENTIMENTS, tiny.sentiment_of("a"))
    close(post(other, "/embed", {"inputs": "a"}), [tiny.embedding_of("a")])


def test_tokenize_gives_byte_offsets(tasks):
    [tokens] = post(tasks, "/models/embedder/tokenize", {"inputs": "Thé bob"})
    assert [each["id"] for each in tokens] == tiny.TOKENIZER.encode("Thé bob").ids
    assert [(t["text"], t["special"], t["start"], t["stop"]) for t in tokens[:3]] == [
        ("[CLS]", True, None, None),
        ("Thé", False, 0, 4),
        ("b", False, 5, 6),
    ]


def test_info_describes_the_model(tasks):
    info = call(tasks, "GET", "/models/embedder/info").json
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    assert (info["max_input_length"], info["max_client_batch_size"]) == (16, 2048)
    info = call(tasks, "GET", "/models/classifier/info").json
    assert list(info["model_type"]["classifier"]["id2label"].values()) == tiny.SENTIMENTS
    assert info["max_input_length"] == tiny.POSITIONS


def test_the_hub_route_nests_text_classes_and_refuses_another_tasks_parameters(tasks):
    [ranked] = post(tasks, "/models/classifier", {"inputs": "a cat", "parameters": {"top_k": 2}})
    assert_ranked(ranked, tiny.SENTIMENTS, tiny.sentiment_of("a cat"), 2)
    body = {"inputs": "a cat", "parameters": {"candidate_labels": ["x"]}}
    call(tasks, "POST", "/models/classifier", body).assert_error(400, "candidate_labels")


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, [("PER", "ada", 2, 5), ("PER", "bo", 6, 8), ("LOC", "##b", 8, 9)]),
        ({"aggregation_strategy": "first"}, [("PER", "ada", 2, 5), ("PER", "bob", 6, 9)]),
        ({"ignore_labels": ["PER", "LOC"]}, [("O", "😀", 0, 1), ("O", "loves.", 10, 16)]),
    ],
)
def test_entities_are_grouped_with_code_point_offsets(tasks, parameters, expected):
    found = post(tasks, "/models/tagger", {"inputs": "😀 Ada bob loves.", "parameters": parameters})
    assert [(e["entity_group"], e["word"], e["start"], e["end"]) for e in found] == expected
    close([each["score"] for each in found], 0.6)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_an_image_comes_bare_or_in_base64(tasks, kind):
    file = tiny.photo(kind=kind)
    assert_ranked(post(tasks, "/models/colours", file), tiny.COLOURS, tiny.colours_of(file), 5)
    body = {"inputs": base64.b64encode(file).decode(), "parameters": {"top_k": 1}}
    assert_ranked(post(tasks, "/models/colours", body), tiny.COLOURS, tiny.colours_of(file), 1)


def test_boxes_are_in_the_pixels_of_the_original_image(tasks):
    file = tiny.photo(41, 24)
    cat = {"label": "cat", "box": {"xmin": 10, "ymin": 6, "xmax": 30, "ymax": 18}}
    dog = {"label": "dog", "box": {"xmin": 0, "ymin": 0, "xmax": 10, "ymax": 6}}
    assert post(tasks, "/models/detector", file) == [cat | {"score": pytest.approx(0.75)}]
    body = {"inputs": base64.b64encode(file).decode(), "parameters": {"threshold": 0.2}}
    assert post(tasks, "/models/detector", body)[1] == dog | {"score": pytest.approx(0.25)}


def test_a_bad_image_is_refused_with_its_cause(tasks, start):
    path = "/models/colours"
    call(tasks, "POST", path, tiny.photo()[:-200]).assert_error(400, "image 0", "PNG")
    call(tasks, "POST", path, tiny.photo(kind="GIF")).assert_error(400, "GIF")
    call(tasks, "POST", path, {"inputs": "http://127.0.0.1/a.png"}).assert_error(400, "URL")
    call(tasks, "POST", path, {"inputs": "a cat!"}).assert_error(400, "base64")
    call(tasks, "POST", "/models/embedder", tiny.photo()).assert_error(400, "takes JSON")
    strict = start("--max-image-pixels=900", repository=tasks.repository)
    call(strict, "POST", path, tiny.photo()).assert_error(400, "--max-image-pixels")


def test_kserve_predict_takes_strings_and_base64(tasks):
    instances = ["a dog", {"b64": base64.b64encode(b"a cat").decode()}]
    reply = post(tasks, "/v1/models/embedder:predict", {"instances": instances})
    close(reply["predictions"], [tiny.embedding_of("a dog"), tiny.embedding_of("a cat")])
    file = tiny.photo()
    instances = [{"b64": base64.b64encode(file).decode()}]
    reply = post(tasks, "/v1/models/colours:predict", {"instances": instances})
    assert reply["predictions"] == [tiny.COLOURS[tiny.colours_of(file).argmax()]]
    assert reply["classes"] == tiny.COLOURS
    close(reply["probabilities"], [tiny.colours_of(file)])


def test_kserve_predict_still_gives_the_graph_its_tensors(tasks):
    pixels = np.full((3, tiny.SIDE, tiny.SIDE), 0.5)
    for instance in (pixels.tolist(), {"pixel_values": pixels.tolist()}):
        reply = post(tasks, "/v1/models/colours:predict", {"instances": [instance]})
        close(reply["predictions"], [pixels.ravel() @ tiny.WEIGHTS["colours"]])


def test_a_small_request_does_not_wait_for_a_large_one_of_slow_images(tasks, start):
    server = start("--threads=1", repository=tasks.repository)
    file = io.BytesIO()
    Image.new("L", (3000, 3000)).save(file, "PNG")
    inputs = triton_inputs({"image": strings(*[file.getvalue()] * 1000)})
    ended = []
    large = server.client.async_infer("colours", inputs, lambda result, error: ended.append(error))
    wait_until(lambda: server.metric("onnxd_runs_total", model="colours") > 0)
    post(server, "/models/colours", tiny.photo())
    assert not ended
    large.cancel()


def test_grpc_takes_texts_and_images_as_bytes(tasks):
    embeddings = tasks.infer("embedder", {"text": strings(*TEXTS).reshape(-1, 1)})["embedding"]
    close(embeddings, [tiny.embedding_of(text) for text in TEXTS])
    inputs = {"query": strings("a cat"), "text": strings(*TEXTS[:2])}
    scores = tasks.infer("reranker", inputs, parameters={"raw_scores": True})["score"]
    close(scores, [tiny.relevance_logit("a cat", text) for text in TEXTS[:2]])
    files = [tiny.photo(seed=seed) for seed in range(12)]
    outputs = tasks.infer("colours", {"image": strings(*files)})
    expected = np.array([tiny.colours_of(file) for file in files])
    close(outputs["scores"], expected)
    close(outputs["score"], expected.max(1))
    assert [label.decode() for label in outputs["label"]] == [
        tiny.COLOURS[i] for i in expected.argmax(1)
    ]
    parameters = {"ignore_labels": '["O", "PER"]'}
    [entities] = tasks.infer("tagger", {"text": strings("ada rome")}, parameters=parameters)[
        "entities"
    ]
    assert [each["word"] for each in json.loads(entities)] == ["rome"]


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        ("embedder", {"text": strings("a", LONG)}, "text 1: it has 36 tokens"),
        ("embedder", {"text": strings(b"caf\xe9")}, "UTF-8"),
        ("embedder", {"text": np.zeros(2, np.float32)}, "expected BYTES"),
        ("embedder", {"text": strings("a"), "input_ids": np.zeros((1, 1), int)}, "no input"),
        ("reranker", {"text": strings("a")}, '"query" is missing'),
        ("reranker", {"query": strings("a", "b"), "text": strings(*"abc")}, "1 or 3 strings"),
    ],
)
def test_grpc_refuses_what_the_task_cannot_take(tasks, model, inputs, words):
    with pytest.raises(InferenceServerException, match=words) as refusal:
        tasks.infer(model, inputs)
    assert "INVALID_ARGUMENT" in refusal.value.status()


def test_v2_json_holds_an_image_in_base64(tasks):
    file = tiny.photo()
    image = {"name": "image", "datatype": "BYTES", "shape": [1]}
    body = {
        "inputs": [image | {"data": [base64.b64encode(file).decode()]}],
        "outputs": [{"name": "scores"}],
    }
    [scores] = post(tasks, "/v2/models/colours/infer", body)["outputs"]
    close(scores["data"], tiny.colours_of(file))


def test_the_graph_keeps_its_tensors_and_ignores_the_tasks_options(tasks):
    ids = np.array([tiny.TOKENIZER.encode("a dog").ids])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    outputs = tasks.infer("embedder", inputs, parameters={"dimensions": "any"})
    close(outputs["last_hidden_state"][0], tiny.token_vectors("a dog"))
    config = call(tasks, "GET", "/v2/models/embedder/config").json
    assert [each["name"] for each in config["input"]] == list(inputs)
    assert config["parameters"]["task"]["string_value"] == "embedding"
    assert json.loads(config["parameters"]["task_outputs"]["string_value"]) == [
        {"name": "embedding", "datatype": "FP32", "shape": [-1, tiny.SIZE]}
    ]


def test_clients_at_once_each_get_their_own_answers_and_a_fault_fails_no_other(tasks):
    def ask(client):
        random = np.random.default_rng(client)
        count = 1000 if client % 8 == 0 else 3
        texts = [" ".join(random.choice(tiny.WORDS, random.integers(14))) for _ in range(count)]
        if client % 3 == 1:
            assert call(tasks, "POST", "/v1/embeddings", {"input": [*texts, LONG]}).status == 400
        else:
            close(post(tasks, "/embed", {"inputs": texts}), [tiny.embedding_of(t) for t in texts])

    with ThreadPoolExecutor(16) as clients:
        list(clients.map(ask, range(48)))


def test_a_bulk_request_passes_through_a_queue_of_one(tasks, start):
    narrow = start("--max-queue-size=1", "--threads=1", repository=tasks.repository)
    close(post(narrow, "/embed", {"inputs": TEXTS * 50}), [*map(tiny.embedding_of, TEXTS)] * 50)
    tokens = 50 * sum(len(tiny.TOKENIZER.encode(text).ids) for text in TEXTS)
    assert narrow.metric("onnxd_tokens_total", model="embedder") == tokens
    assert narrow.metric("onnxd_requests_total", model="embedder", outcome="ok") == 1
    assert narrow.metric("onnxd_rows_total", model="embedder") == 200


def test_a_deadline_ends_a_request_that_is_still_being_tokenized(tasks):
    inputs = {"query": strings("b " * 500_000), "text": strings(*["a"] * 2000)}
    with pytest.raises(InferenceServerException, match="32 times --max-text-bytes"):
        tasks.infer("reranker", inputs, parameters={"truncate": True})
    inputs["text"] = inputs["text"][:32]
    with pytest.raises(InferenceServerException, match="(?i)deadline"):
        tasks.infer("reranker", inputs, parameters={"truncate": True}, client_timeout=0.2)
    wait_until(
        lambda: sum(
            tasks.metric("onnxd_requests_total", model="reranker", outcome=outcome)
            for outcome in ("timeout", "cancelled")
        ),
        seconds=10,
    )


def test_all_task_routes_but_health_need_the_inference_token(tasks, start):
    guarded = start(repository=tasks.repository, env={"ONNXD_INFERENCE_TOKEN": "secret-token"})
    assert call(guarded, "GET", "/health").status == 200
    for path in ["/", "/embed", "/tokenize", "/v2/rerank", "/models/embedder", "/models/x/predict"]:
        call(guarded, "POST", path, {"inputs": "a"}).assert_error(401)
    assert call(guarded, "GET", "/v1/models").json["error"]["code"] == "invalid_api_key"
    post(guarded, "/v1/embeddings", {"input": "a"}, Authorization="Bearer secret-token")


def test_the_command_line_prints_a_classifiers_best_labels(tasks, tmp_path):
    (photo := tmp_path / "photo.jpg").write_bytes(file := tiny.photo(kind="JPEG"))
    logits = np.ravel(tiny.colours_of(file))
    best = [tiny.COLOURS[index] for index in np.argsort(-logits)]
    for flags, count in [([], 5), (["--top=2"], 2), (["--top=99"], len(best))]:
        lines = onnxd("infer", "colours", photo, *flags, server=tasks).stdout.splitlines()
        scores, labels = zip(*map(str.split, lines), strict=True)
        assert list(labels) == best[:count]
    assert sum(map(float, scores)) == pytest.approx(1, abs=0.004)
    both = onnxd("infer", "colours", photo, photo, "--top=1", server=tasks).stdout
    assert both == "\n".join([f"{photo}:\n{lines[0]}\n"] * 2)


def test_the_command_line_sends_texts_and_files(tasks, tmp_path):
    def first_output(*arguments):
        return json.loads(onnxd("infer", *arguments, "--json", server=tasks).stdout)["outputs"][0]

    (tmp_path / "a.txt").write_text("a dog\r\n", encoding="utf-8-sig")
    close(
        first_output("embedder", "[CLS] x=1", tmp_path / "a.txt")["data"],
        np.ravel([tiny.embedding_of("[CLS] x=1"), tiny.embedding_of("a dog")]),
    )
    score = 1 / (1 + np.exp(-tiny.relevance_logit("a cat", "a dog")))
    close(first_output("reranker", "a cat", "a dog")["data"], [score])
    (tmp_path / "photo.jpg").write_bytes(file := tiny.photo(kind="JPEG"))
    best = tiny.COLOURS[tiny.colours_of(file).argmax()]
    assert first_output("colours", tmp_path / "photo.jpg")["data"] == [best]
    assert first_output("colours", tmp_path / "photo.jpg", "--top=2")["data"][0].endswith(best)
    for model, name in [("colours", "no.jpg"), ("embedder", "no.txt"), ("embedder", "no.npy")]:
        assert name in onnxd("infer", model, name, server=tasks, code=2).stderr
    assert "no input" in onnxd("infer", "embedder", "ids=[[2, 3]]", server=tasks, code=2).stderr
    close(first_output("embedder", "text=no.txt")["data"], tiny.embedding_of("no.txt"))
