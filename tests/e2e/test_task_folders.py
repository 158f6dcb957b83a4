"""How a folder's files decide its task."""

import json
import struct

import numpy as np
import pytest

from tests.e2e import task_models as tiny
from tests.e2e.rest_client import call, onnxd, shell, write_files
from tests.support.server import wait_until

TEXT = "the cat sat on the mat"
VECTORS = tiny.token_vectors(TEXT)


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def check(folder, files):
    return json.loads(onnxd("check", write_files(folder, files), "--json", code=None).stdout)


def codes(report):
    return [(finding["severity"], finding["code"]) for finding in report["findings"]]


def embed(server, files, text=TEXT, options=None, **settings):
    tiny.add_folder(server, "embedder", files, **settings)
    body = {"input": text, **(options or {})}
    reply = call(server, "POST", "/models/embedder/v1/embeddings", body)
    assert reply.status == 200, reply.body
    return reply.json["data"][0]["embedding"]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("make", "task"),
    [
        (tiny.embedder, "embedding"),
        (tiny.reranker, "rerank"),
        (tiny.classifier, "text-classification"),
        (tiny.tagger, "token-classification"),
        (tiny.image_classifier, "image-classification"),
        (tiny.detector, "object-detection"),
    ],
)
def test_check_names_the_task_and_its_files_and_gives_a_call_that_works(
    server, tmp_path, make, task
):
    report = check(tmp_path, make())
    assert (report["verdict"], report["task"]["name"]) == ("runs", task)
    assert set(report["task"]["files"]) >= set(make()) - {"model.onnx", "tokenizer_config.json"}
    uploaded = json.loads(onnxd("upload", tmp_path, "--name", task, "--json", server=server).stdout)
    assert json.loads(shell(uploaded["snippets"]["task"] + " --fail --silent"))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (tiny.classifier, "tokenizer.json"),
        (tiny.classifier, "config.json"),
        (tiny.embedder, "1_Pooling/config.json"),
        (tiny.image_classifier, "preprocessor_config.json"),
    ],
)
def test_a_missing_file_is_named_and_is_no_fault(tmp_path, make, name):
    report = check(tmp_path, without(make(), name))
    assert (report["verdict"], report["task"]["name"]) == ("runs", "")
    assert name in report["task"]["missing"]
    assert name in onnxd("check", tmp_path).stdout


def test_each_unusable_file_is_a_warning_and_the_tensors_are_still_served(server, tmp_path):
    tokenizer = json.loads(tiny.TOKENIZER.to_str()) | {"normalizer": {"type": "Novel"}}
    files = tiny.embedder() | {
        "tokenizer.json": json.dumps(tokenizer),
        "1_Pooling/config.json": '{"pooling_mode": "median"}',
        "modules.json": tiny.modules_json("Pooling", "LSTM"),
    }
    report = check(tmp_path, files)
    assert codes(report) == [("warning", "task-file-unusable")] * 3
    for word in ("Novel", "median", "LSTM"):
        assert word in str(report["findings"])
    tiny.add_folder(server, "broken", files)
    ids = np.array([tiny.TOKENIZER.encode(TEXT).ids])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    close(server.infer("broken", inputs)["last_hidden_state"][0], VECTORS)
    call(server, "POST", "/models/broken/embed", {"inputs": "a"}).assert_error(400, "no task")


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"poolng": "cls"}, "poolng"),
        ({"max_tokens": 25}, "room for 24"),
        ({"task": "image-classification"}, "4 axes"),
        ({"prompt": "a " * 20}, "leaves none"),
    ],
)
def test_a_fault_in_the_settings_is_an_error(tmp_path, settings, word):
    report = check(tmp_path, tiny.embedder() | {"onnxd.json": json.dumps(settings)})
    assert report["verdict"] == "rejected"
    assert word in str(report["findings"])


def test_a_setting_that_the_task_does_not_use_is_a_warning(tmp_path):
    report = check(tmp_path, tiny.classifier() | {"onnxd.json": '{"pooling": "cls"}'})
    assert codes(report) == [("warning", "config-ignored")]


def test_labels_that_do_not_fit_the_graph_give_no_task(tmp_path):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {0: "a", 1: "b"}}
    report = check(tmp_path, tiny.classifier() | {"config.json": json.dumps(config)})
    assert "2 labels, but the graph has 3" in report["findings"][0]["message"]
    assert report["task"]["name"] == ""


def test_with_no_modules_the_mean_is_assumed_with_a_warning(server, tmp_path):
    files = without(tiny.embedder(), "modules.json", "1_Pooling/config.json")
    assert codes(check(tmp_path, files)) == [("warning", "task-assumed")]
    close(embed(server, files), tiny.unit(VECTORS.mean(0)))
    close(embed(server, files, pooling="cls", normalize=False), VECTORS[0])


def test_a_model_that_gives_no_vector_or_no_classes_has_no_task(tmp_path):
    colbert = tiny.embedder() | {"modules.json": tiny.modules_json("Dense")}
    assert "no Pooling module" in check(tmp_path / "text", colbert)["task"]["missing"]
    timm = {"input_size": [3, tiny.SIDE, tiny.SIDE], "mean": [0] * 3, "std": [1] * 3}
    for classes, task in [(0, ""), (len(tiny.COLOURS), "image-classification"), (1000, "")]:
        config = json.dumps({"num_classes": classes, "pretrained_cfg": timm})
        report = check(tmp_path / "image", tiny.image_classifier() | {"config.json": config})
        assert report["task"]["name"] == task


def test_a_saved_length_cuts_after_the_last_module(server):
    files = tiny.embedder() | {"config_sentence_transformers.json": '{"truncate_dim": 3}'}
    close(embed(server, files), tiny.embedding_of(TEXT)[:3])
    close(embed(server, files, options={"normalize": True}), tiny.unit(VECTORS.mean(0)[:3]))
    close(embed(server, files, options={"dimensions": 5}), tiny.unit(VECTORS.mean(0)[:5]))


def test_a_tokenizer_that_can_never_fit_the_budget_leaves_the_graph_served(start, tmp_path):
    padding = {"padding": [[]] * 1_000_000}
    tokenizer = json.dumps(json.loads(tiny.TOKENIZER.to_str()) | padding)
    write_files(tmp_path / "store" / "large", tiny.embedder() | {"tokenizer.json": tokenizer})
    server = start("--memory-budget=64MiB")
    assert call(server, "GET", "/v2/models/large/ready").status == 200
    assert "--memory-budget" in server.log


def test_with_no_task_an_upload_leaves_the_task_files_alone(server, tmp_path):
    folder = write_files(tmp_path / "linked", without(tiny.embedder(), "tokenizer.json"))
    write_files(tmp_path, {"shared.json": tiny.TOKENIZER.to_str()})
    (folder / "tokenizer.json").symlink_to("../shared.json")
    assert "--set task=none" in onnxd("upload", folder, server=server, code=2).stderr
    onnxd("upload", folder, "--set", "task=none", server=server)


def test_several_pooling_modes_are_joined(server):
    flags = ["cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    files = tiny.embedder() | {
        "modules.json": tiny.modules_json("Pooling"),
        "1_Pooling/config.json": json.dumps({f"pooling_mode_{flag}": True for flag in flags}),
    }
    count = len(VECTORS)
    weighted = np.average(VECTORS, 0, np.arange(1, count + 1))
    parts = [VECTORS[0], VECTORS.max(0), VECTORS.sum(0) / count**0.5, weighted, VECTORS[-1]]
    close(embed(server, files), np.concatenate(parts))


def test_a_dense_module_follows_the_pooling(server, tmp_path):
    weight = np.random.default_rng(0).normal(size=(3, tiny.SIZE)).astype(np.float16)
    bias = np.float32([0.5, -1, 0])
    header = json.dumps(
        {
            "linear.weight": {"dtype": "F16", "shape": [3, tiny.SIZE], "data_offsets": [0, 48]},
            "linear.bias": {"dtype": "F32", "shape": [3], "data_offsets": [48, 60]},
        }
    ).encode()
    weights = struct.pack("<Q", len(header)) + header + weight.tobytes() + bias.tobytes()
    files = tiny.embedder() | {
        "modules.json": tiny.modules_json("Pooling", "Dense", "Normalize"),
        "2_Dense/config.json": "{}",
        "2_Dense/model.safetensors": weights,
    }
    close(embed(server, files), tiny.unit(np.tanh(weight @ VECTORS.mean(0) + bias)))
    report = check(tmp_path, files | {"2_Dense/model.safetensors": weights[:-1]})
    assert "linear.bias" in report["findings"][0]["message"]


def test_a_sentence_embedding_output_is_served_as_it_comes(server):
    model = tiny.encoder(
        f"float[N,L,{tiny.SIZE}] last_hidden_state, float[N,{tiny.SIZE}] sentence_embedding",
        "sentence_embedding = ReduceMin<axes = [1], keepdims = 0>(last_hidden_state)",
    )
    files = tiny.embedder() | {"model.onnx": model}
    close(embed(server, files), VECTORS.min(0))
    close(embed(server, without(files, "modules.json")), VECTORS.min(0))


def test_a_prompt_is_a_prefix_that_is_never_cut(server):
    config = {"prompts": {"query": "query: ", "doc": "passage: "}, "default_prompt_name": "doc"}
    files = tiny.embedder() | {"config_sentence_transformers.json": json.dumps(config)}
    close(embed(server, files), tiny.embedding_of("passage: " + TEXT))
    options = {"prompt_name": "query", "truncate": True, "truncation_direction": "left"}
    close(embed(server, files, "dog " * 9 + TEXT * 2, options), _left_cut("dog " * 9 + TEXT * 2))
    close(embed(server, files, prompt="a "), tiny.embedding_of("a " + TEXT))
    reply = call(server, "POST", "/models/embedder/embed", {"inputs": "a", "prompt_name": "x"})
    reply.assert_error(400, '"doc", "query"')
    files["1_Pooling/config.json"] = '{"pooling_mode": "mean", "include_prompt": false}'
    close(embed(server, files), tiny.unit(tiny.token_vectors("passage: " + TEXT)[3:].mean(0)))


def _left_cut(text):
    ids = tiny.TOKENIZER.encode("query: " + text).ids
    return tiny.unit(tiny.token_vectors("", ids=ids[:3] + ids[-13:]).mean(0))


def test_a_graph_of_one_length_gets_masked_padding(server):
    close(embed(server, tiny.embedder(batch=1, length=12)), tiny.embedding_of(TEXT))
    assert call(server, "GET", "/models/embedder/info").json["max_input_length"] == 12


def test_files_as_windows_saves_them_give_the_same_answer(server):
    files = without(tiny.embedder(), "tokenizer.json") | {"vocab.txt": "\n".join(tiny.VOCABULARY)}
    for name in files.keys() - {"model.onnx"}:
        files[name] = "\ufeff" + files[name].replace("\n", "\r\n") + "\r\n"
    close(embed(server, files, TEXT.upper()), tiny.embedding_of(TEXT))


def test_token_ids_are_taken_when_the_settings_allow_them(server):
    ids = tiny.TOKENIZER.encode(TEXT).ids
    close(embed(server, tiny.embedder(), ids, token_ids=True), tiny.embedding_of(TEXT))
    reply = call(server, "POST", "/models/embedder/v1/embeddings", {"input": [[2, 9906]]})
    assert (reply.status, "9906" in reply.json["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("problem", "function"),
    [("multi_label_classification", lambda x: 1 / (1 + np.exp(-x))), ("regression", lambda x: x)],
)
def test_the_problem_type_chooses_the_scores(server, problem, function):
    files = tiny.classifier()
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"problem_type": problem})
    tiny.add_folder(server, "classifier", files)
    scores = server.infer("classifier", {"text": np.array([TEXT])})["scores"]
    close(scores[0], function(VECTORS[0] @ tiny.WEIGHTS["sentiments"]))


def test_a_config_that_reshapes_and_hides_tensors_leaves_the_task_alone(server):
    config = 'max_batch_size: 4 output { name: "hidden" data_type: TYPE_FP32 dims: [-1, 8] }'
    model = tiny.encoder(
        "float[N,L,8] hidden, float[N,L,8] last_hidden_state", "hidden = Neg(last_hidden_state)"
    )
    files = tiny.embedder() | {"model.onnx": model, "config.pbtxt": config}
    tiny.add_folder(server, "configured", files)
    embeddings = server.infer("configured", {"text": np.array([TEXT] * 9)})["embedding"]
    close(embeddings, [tiny.embedding_of(TEXT)] * 9)


def test_the_signature_can_show_the_task_even_if_the_graph_has_an_input_of_its_name(server):
    tiny.add_folder(server, "colours", tiny.image_classifier("image"), signature="task")
    metadata = call(server, "GET", "/v2/models/colours").json
    assert metadata["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
    scores = server.infer("colours", {"image": np.array([tiny.photo()], object)})["scores"]
    close(scores[0], tiny.colours_of(tiny.photo()))
    pixels = np.zeros((1, 3, tiny.SIDE, tiny.SIDE), np.float32)
    close(server.infer("colours", {"image": pixels})["logits"], 0)


def test_a_folder_in_the_store_is_reloaded_when_a_task_file_changes(start, tmp_path):
    folder = write_files(tmp_path / "store" / "copied", tiny.embedder())
    server = start("--repository-poll-secs=0.05")

    def gives(expected):
        return np.allclose(call(server, "POST", "/embed", {"inputs": TEXT}).json, expected, 0, 2e-5)

    assert gives(tiny.embedding_of(TEXT))
    (folder / "cls.json").write_text('{"pooling_mode": "cls"}')
    (folder / "cls.json").rename(folder / "1_Pooling" / "config.json")
    wait_until(lambda: gives(tiny.unit(VECTORS[0])))
