"""How a folder becomes a generator: copied, uploaded, pulled and checked."""

import json
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from tritonclient.utils import InferenceServerException

from tests.e2e.generating import STORY, generate, place
from tests.e2e.mock_hub import Hub
from tests.e2e.rest_client import call, onnxd, shell, snapshot, write_files
from tests.e2e.test_folders import send_as_is, stored
from tests.e2e.test_pull import NETWORK_VARIABLES
from tests.e2e.test_rollouts import compare_one, trial_of
from tests.support import tiny_generators as tiny
from tests.support.server import request, wait_until
from tests.support.tiny_generators.builder import HEAD_SIZE
from tests.support.tiny_generators.decoders import KV_HEADS

MAKERS = {
    "llama": tiny.llama,
    "genai": tiny.llama_genai,
    "gpt2": tiny.gpt2,
    "t5": tiny.t5,
    "t5-pair": partial(tiny.t5, merged=False),
}
PAIR = ["decoder_model.onnx", "decoder_with_past_model.onnx"]


def story(folder):
    return tiny.Oracle(folder).complete(STORY, 24, ignore_eos=True).text


def check(folder):
    return json.loads(onnxd("check", folder, "--json", code=None).stdout)


def codes(report):
    return [(finding["severity"], finding["code"]) for finding in report["findings"]]


def input_names(server, model):
    return [value.name for value in server.client.get_model_metadata(model).inputs]


def graphs(files):
    return sorted(name for name in files if name.endswith(".onnx"))


def whole_export(folder):
    """As on the hub: the decoder three times, in onnx/. Returns the story that it tells."""
    wanted = story(tiny.t5(folder))
    pair = tiny.t5(folder.with_name("pair"), merged=False)
    write_files(folder, {name: (pair / name).read_bytes() for name in PAIR})
    (folder / "onnx").mkdir()
    for graph in list(folder.glob("*.onnx")):
        graph.rename(folder / "onnx" / graph.name)
    return wanted


def llama_tensors():
    past = np.zeros((1, KV_HEADS, 0, HEAD_SIZE), np.float32)
    tensors = {f"past_key_values.{i}.{kind}": past for i in (0, 1) for kind in ("key", "value")}
    ids = np.array([[5, 9, 7]])
    return tensors | {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(3)[None],
    }


def llama_logits(folder):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(["logits"], llama_tensors())[0]


def assert_takes_tensors(server, model, wanted):
    np.testing.assert_allclose(server.infer(model, llama_tensors())["logits"], wanted, atol=1e-4)
    assert set(input_names(server, model)) == set(llama_tensors())


@pytest.mark.parametrize("kind", MAKERS)
def test_a_folder_generates_however_it_arrives(server, tmp_path, kind):
    folder = MAKERS[kind](tmp_path / kind)
    report = check(folder)
    assert report["task"]["name"] == "generation" and codes(report) == []
    assert "tokenizer.json" in report["task"]["files"]
    onnxd("upload", folder, server=server)
    assert send_as_is(server, f"{kind}-as-is", folder)["version"] == 1
    place(server, f"{kind}-flat", MAKERS[kind])
    place(server, f"{kind}-numbered", lambda model: MAKERS[kind](model / "1"))
    wanted = story(folder)
    for name in (kind, f"{kind}-as-is", f"{kind}-flat", f"{kind}-numbered"):
        assert generate(server, name, STORY) == wanted
        assert ("text_input" in input_names(server, name)) == kind.startswith("t5")


def test_a_set_is_uploaded_with_one_decoder_and_survives_a_restart(start, tmp_path):
    wanted = whole_export(tmp_path / "t5")
    server = start()
    done = onnxd("upload", tmp_path / "t5", server=server)
    assert done.stderr == "" and "encoder_model.onnx" in done.stdout
    assert graphs(stored(server, "t5")) == ["encoder_model.onnx", "model.onnx"]
    snippet = done.stdout.partition("Call it with curl:")[2].strip()
    assert json.loads(shell(f"{snippet} -s --noproxy '*'"))["choices"][0]["text"]
    onnxd("upload", tmp_path / "t5", "--name=pair", f"--set=file={PAIR[0]}", server=server)
    assert graphs(stored(server, "pair")) == [PAIR[1], "encoder_model.onnx", "model.onnx"]
    server.stop()
    server = start()
    assert generate(server, "t5", STORY) == generate(server, "pair", STORY) == wanted


def test_a_set_is_pulled_with_one_decoder(start, tmp_path):
    wanted = whole_export(tmp_path / "t5")
    with Hub(None) as hub:
        hub.add("org/t5", {name: data for name, data in snapshot(tmp_path / "t5").items() if data})
        own = {"HF_ENDPOINT": hub.url, "XDG_CACHE_HOME": str(tmp_path / "cache")}
        environment = dict.fromkeys(NETWORK_VARIABLES, "") | own
        onnxd("pull", "org/t5", "--output-dir", tmp_path / "out", env=environment)
    pulled = graphs(snapshot(tmp_path / "out"))
    assert pulled == ["onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx"]
    assert generate(start(repository=tmp_path / "out"), "out", STORY) == wanted


def test_a_set_that_is_copied_file_by_file_ends_up_whole(start, tmp_path):
    folder = tiny.t5(tmp_path / "store" / "m" / "1")
    wanted = story(folder)
    decoder = (folder / "decoder_model_merged.onnx").rename(tmp_path / "decoder")
    server = start("--repository-poll-secs=0.05")
    decoder.rename(folder / "decoder_model_merged.onnx")
    wait_until(lambda: "text_input" in input_names(server, "m"))
    assert generate(server, "m", STORY) == wanted


def test_genai_config_names_the_graph(server, tmp_path):
    folder = tiny.llama_genai(tmp_path / "named")
    wanted = story(folder)
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["decoder"]["filename"] = "text.onnx"
    (folder / "model.onnx").rename(folder / "text.onnx")
    write_files(folder, {"genai_config.json": json.dumps(config), "another.onnx": "not a model"})
    assert check(folder)["task"]["name"] == "generation"
    onnxd("upload", folder, server=server)
    assert generate(server, "named", STORY) == wanted


def test_the_graph_takes_tensors_from_the_bytes_that_were_checked(start, tmp_path):
    folder = tiny.llama(tmp_path / "store" / "m" / "1")
    wanted = llama_logits(folder)
    server = start("--model-control-mode=explicit", "--load-model=m")
    (tiny.llama(tmp_path / "other", seed=1) / "model.onnx").replace(folder / "model.onnx")
    assert_takes_tensors(server, "m", wanted)
    assert (
        server.client.get_model_config("m").config.parameters["task"].string_value == "generation"
    )


def test_samples_run_on_the_graph(server, tmp_path):
    folder = tiny.llama(tmp_path / "sampled")
    samples = {
        f"test_data_set_0/input_{i}.pb": onnx.numpy_helper.from_array(value, name)
        for i, (name, value) in enumerate(llama_tensors().items())
    }
    for error, code in ((0, 0), (1, 1)):
        logits = onnx.numpy_helper.from_array(llama_logits(folder) + error, "logits")
        samples["test_data_set_0/output_0.pb"] = logits
        write_files(folder, {name: proto.SerializeToString() for name, proto in samples.items()})
        onnxd("upload", folder, server=server, code=code)
    assert generate(server, "sampled", STORY) == story(folder)


def add_unknown_input(folder):
    model = onnx.load(folder / "model.onnx")
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("mood", onnx.TensorProto.FLOAT, [1])
    )
    model.graph.node.append(onnx.helper.make_node("Neg", ["mood"], ["opposite"]))
    model.graph.output.append(
        onnx.helper.make_tensor_value_info("opposite", onnx.TensorProto.FLOAT, [1])
    )
    onnx.save(model, folder / "model.onnx")


@pytest.mark.parametrize(
    ("files", "warnings", "missing"),
    [
        ({"tokenizer.json": None}, 0, "tokenizer.json"),
        ({"tokenizer.json": "{"}, 1, "cannot be used"),
        ({"generation_config.json": '{"eos_token_id": "end"}'}, 1, "cannot be used"),
        ({"onnxd.json": '{"task": "none"}'}, 0, ""),
    ],
)
def test_without_its_task_a_decoder_takes_tensors(server, tmp_path, files, warnings, missing):
    folder = tiny.llama(tmp_path / "plain")
    for name, content in files.items():
        write_files(folder, {name: content}) if content else (folder / name).unlink()
    report = check(folder)
    assert codes(report) == [("warning", "task-file-unusable")] * warnings
    assert missing in (report.get("task") or {}).get("missing", "")
    onnxd("upload", folder, server=server)
    assert_takes_tensors(server, "plain", llama_logits(folder))
    with pytest.raises(InferenceServerException, match="text_input"):
        generate(server, "plain", STORY)


def test_a_decoder_that_cannot_be_driven_is_a_warning_unless_the_task_is_named(tmp_path):
    folder = tiny.llama(tmp_path / "m")
    add_unknown_input(folder)
    report = check(folder)
    assert codes(report) == [("warning", "task-file-unusable")]
    assert "mood" in report["findings"][0]["message"]
    write_files(folder, {"onnxd.json": '{"task": "generation"}'})
    assert codes(check(folder)) == [("error", "task-file-unusable")]


@pytest.mark.parametrize("lacking", ["tokenizer.json", "encoder_model.onnx"])
def test_a_set_that_cannot_generate_is_refused(tmp_path, lacking):
    folder = tiny.t5(tmp_path / "m", merged=False)
    (folder / lacking).unlink()
    assert lacking.partition("_")[0] in onnxd("check", folder, code=1).stdout


def test_a_config_that_names_one_graph_of_a_set_keeps_its_tensors(server):
    config = {"config.pbtxt": 'default_model_filename: "decoder_model_merged.onnx"'}
    place(server, "one-of-a-set", lambda model: tiny.t5(write_files(model, config) / "1"))
    assert generate(server, "one-of-a-set", STORY)
    assert "encoder_hidden_states" in input_names(server, "one-of-a-set")


def test_max_tokens_lowers_the_context(server, tmp_path):
    folder = tiny.llama(tmp_path / "short")
    oracle = tiny.Oracle(folder)
    context = len(oracle.tokenizer.encode(STORY).ids) + 5
    onnxd("upload", folder, f"--set=max_tokens={context}", server=server)
    assert generate(server, "short", STORY) == oracle.complete(STORY, 5, ignore_eos=True).text
    with pytest.raises(InferenceServerException, match=str(context)):
        generate(server, "short", STORY * 3)


def test_the_context_ends_where_rotary_scaling_would_change(server, tmp_path):
    folder = tiny.llama(tmp_path / "long-rope")
    oracle = tiny.Oracle(folder)
    length = len(oracle.tokenizer.encode(STORY).ids) + 5
    config = json.loads((folder / "config.json").read_text())
    config["original_max_position_embeddings"] = length
    # This kind is the same at every length.
    config["rope_scaling"] = {"rope_type": "llama3", "factor": 8}
    assert codes(check(write_files(folder, {"config.json": json.dumps(config)}))) == []
    config["rope_scaling"] = {"type": "longrope", "short_factor": [1], "long_factor": [4]}
    write_files(folder, {"config.json": json.dumps(config)})
    assert codes(check(folder)) == [("warning", "context-lowered")]
    onnxd("upload", folder, server=server)
    onnxd("upload", folder, "--name=longer-rope", "--set=max_tokens=200", server=server)
    assert generate(server, "long-rope", STORY) == oracle.complete(STORY, 5, ignore_eos=True).text
    assert generate(server, "longer-rope", STORY) == story(folder)


def test_only_a_model_that_generates_may_be_decoupled(server):
    config = {"config.pbtxt": "model_transaction_policy { decoupled: true }"}
    folder = place(server, "decoupled", lambda model: tiny.llama(write_files(model, config) / "1"))
    assert generate(server, "decoupled", STORY) == story(folder / "1")
    (folder / "1" / "tokenizer.json").write_text("{")
    assert ("error", "unsupported-config") in codes(check(folder))


def test_a_repository_that_is_a_set_is_one_model_only_if_it_is_named(start, tmp_path):
    folder = tiny.t5(tmp_path / "mounted")
    assert generate(start("--model-name=t5", repository=folder), "t5", STORY) == story(folder)
    assert "input_ids" in input_names(start(repository=folder), "encoder_model")


def test_a_request_with_tensors_ignores_the_options_of_generation(server):
    folder = place(server, "optionless", tiny.llama)
    outputs = server.infer("optionless", llama_tensors(), parameters={"max_tokens": 0})
    np.testing.assert_allclose(outputs["logits"], llama_logits(folder), atol=1e-4)
    with pytest.raises(InferenceServerException, match="max_tokens"):
        generate(server, "optionless", STORY, max_tokens=0)
    nested = {"text_input": STORY, "sampling_parameters": {"sampling_parameters": {}}}
    assert call(server, "POST", "/v2/models/optionless/generate", nested).status == 400


def test_the_input_stream_is_obeyed_when_models_load_on_demand(start, tmp_path):
    wanted = story(tiny.llama(tmp_path / "store" / "m" / "1"))
    server = start("--model-control-mode=on-demand")
    text = {"bytes_contents": [STORY.encode()]}
    flag = {"bool_contents": [True]}
    message = request(
        "ModelStreamInfer",
        model_name="m",
        inputs=[
            {"name": "text_input", "datatype": "BYTES", "shape": [1], "contents": text},
            {"name": "stream", "datatype": "BOOL", "shape": [1], "contents": flag},
        ],
        parameters={"ignore_eos": {"bool_param": True}, "max_tokens": {"int64_param": 24}},
    )
    replies = server.rpc("ModelStreamInfer")(iter([message]))
    pieces = [reply.infer_response.outputs[0].contents.bytes_contents[0] for reply in replies]
    assert b"".join(pieces).decode() == wanted
    assert len(pieces) > 1


def test_a_shadow_samples_with_the_seed_of_the_live_request(start, tmp_path):
    server = start()
    folder = tiny.llama(tmp_path / "m")
    onnxd("upload", folder, server=server)
    write_files(folder, {"onnxd.json": '{"max_tokens": 200}'})
    onnxd("upload", folder, "--shadow", server=server)
    body = {"text_input": STORY, "temperature": 50, "max_tokens": 8, "ignore_eos": True}
    compare_one(server, lambda: call(server, "POST", "/v2/models/m/generate", body))
    trial = trial_of(server)
    assert (trial.mismatches, trial.active.failures) == (0, 0)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/models/only-text/v1/embeddings", {"input": "a"}),
        ("/models/only-text/v1/rerank", {"query": "a", "documents": ["b"]}),
        ("/models/only-text/embed", {"inputs": "a"}),
        ("/models/only-text/predict", {"inputs": "a"}),
        ("/models/only-text/tokenize", {"inputs": "a"}),
        ("/v1/models/only-text:predict", {"instances": ["a"]}),
    ],
)
def test_the_routes_of_other_tasks_refuse_a_generator(server, path, body):
    if not (server.repository / "only-text").exists():
        place(server, "only-text", tiny.llama)
        assert generate(server, "only-text", STORY)
    reply = call(server, "POST", path, body)
    assert reply.status == 400 and b"generat" in reply.body, reply.body
