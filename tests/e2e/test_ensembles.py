"""Ensembles: their answers, their findings, and how they follow their members."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.e2e import task_models as tiny
from tests.e2e.pipeline_models import (
    DIAMOND,
    adder,
    chain,
    diamond_repository,
    ensemble,
    nested,
    tensor,
)
from tests.e2e.rest_client import call, onnxd, write_files
from tests.e2e.serving_models import (
    FOREVER,
    counter,
    occupied,
    raw_request,
    refused,
    scale,
    send,
    wait_for_queue,
)
from tests.support.engine import text_model
from tests.support.server import Server, request, wait_until

X = np.array([[1, 2, 3], [6, 5, 4]], np.float32)
COUNT = {"inputs": [tensor("IN", [1], "INT64")], "outputs": [tensor("OUT", [1], "INT64")]}


def add_ensemble(server, name, config):
    message = request(
        "UploadModel", name=name, chunk={"path": "config.pbtxt", "data": config.encode()}
    )
    response = server.rpc("UploadModel")(iter([message]))
    assert response.report.verdict == "runs", response.report.findings
    return response.version


def stats_of(server, name):
    return server.client.get_inference_statistics(name).model_stats[0]


def ready_models(server):
    index = server.client.get_model_repository_index().models
    return {model.name for model in index if model.state == "READY"}


def endless(model):
    return raw_request(model, "IN", np.array([FOREVER], np.int64), "INT64")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = write_files(tmp_path_factory.mktemp("store"), diamond_repository())
    with Server(store, "--threads=2", "--exit-on-error=true") as running:
        running.add("counter", counter())
        yield running


@pytest.fixture
def repository(tmp_path):
    return write_files(tmp_path / "store", diamond_repository())


def test_steps_run_when_their_inputs_exist(server):
    outputs = server.infer("a-diamond", {"IN": X})
    assert {name: value.tolist() for name, value in outputs.items()} == {
        "OUT": (5 * X).tolist(),
        "twice": (2 * X).tolist(),
    }
    body = {"inputs": [{"name": "IN", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}]}
    reply = call(server, "POST", "/v2/models/a-diamond/infer", {**body, "id": "mine"}).json
    assert (reply["id"], reply["model_version"]) == ("mine", "1")
    assert reply["outputs"][0]["data"] == [5, 10, 15]
    assert "did not load" not in server.log


def test_only_the_steps_that_feed_a_requested_output_run_and_are_counted(server):
    names = ["a-diamond", "double", "triple", "add"]
    before = [stats_of(server, name) for name in names]
    outputs = server.infer("a-diamond", {"IN": X}, outputs=[triton.InferRequestedOutput("twice")])
    assert list(outputs) == ["twice"]
    pairs = [(old, stats_of(server, old.name)) for old in before]
    assert [new.inference_count - old.inference_count for old, new in pairs] == [2, 2, 0, 0]
    whole, step = (
        new.inference_stats.compute_infer.ns - old.inference_stats.compute_infer.ns
        for old, new in pairs[:2]
    )
    assert whole == step > 0


def test_classification_uses_the_ensembles_labels(server):
    top = [triton.InferRequestedOutput("OUT", class_count=1)]
    classes = server.infer("a-diamond", {"IN": X}, outputs=top)["OUT"]
    assert [row[0].split(b":")[1:] for row in classes] == [[b"2", b"blue"], [b"0", b"red"]]


def test_the_config_shows_the_steps_and_a_typed_request_gets_a_raw_reply(server):
    config = call(server, "GET", "/v2/models/a-diamond/config").json
    assert (config["platform"], config["backend"]) == ("ensemble", "")
    first = config["ensemble_scheduling"]["step"][0]
    assert (first["model_name"], first["model_version"]) == ("add", -1)
    assert first["input_map"] == {"a": "twice", "b": "thrice"}
    assert server.client.get_model_metadata("a-diamond").platform == "ensemble"
    x = {"name": "IN", "datatype": "FP32", "shape": [1, 3], "contents": {"fp32_contents": X[0]}}
    reply = send(server, service_pb2.ModelInferRequest(model_name="a-diamond", inputs=[x])).result()
    assert reply.raw_output_contents[0] == (5 * X[0]).tobytes()


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"IN": X.astype(np.int32)}, "expected float32"),
        ({"IN": X[:, :2]}, "expected the shape"),
        ({"IN": np.ones((9, 3), np.float32)}, "max_batch_size"),
        ({"IN": X, "other": X}, 'no input "other"'),
        ({}, '"IN" is missing'),
    ],
)
def test_a_wrong_request_is_refused(server, inputs, words):
    with refused("INVALID_ARGUMENT", words):
        server.infer("a-diamond", inputs)


def test_a_steps_error_keeps_its_code_and_names_each_ensemble(server):
    pick = "g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"
    server.add("pick", text_model(pick))
    shapes = {
        "inputs": [tensor("x", [3]), tensor("i", [1], "INT64")],
        "outputs": [tensor("y", [1])],
    }
    maps = ({"x": "x", "i": "i"}, {"y": "y"})
    add_ensemble(server, "inner", ensemble(("pick", *maps), **shapes))
    add_ensemble(server, "outer", ensemble(("inner", *maps), **shapes))
    assert server.infer("outer", {"x": X[0], "i": np.array([2])})["y"].tolist() == [3]
    with refused("INVALID_ARGUMENT", "in ensemble 'outer', in ensemble 'inner', "):
        server.infer("outer", {"x": X[0], "i": np.array([7])})
    assert stats_of(server, "pick").inference_stats.fail.count == 1


def test_a_batch_axis_is_added_and_dropped_between_steps(server):
    server.add("row", text_model("g (float[3] x) => (float[3] y) { y = Neg(x) }"))
    bare = {"inputs": [tensor("IN", [3])], "outputs": [tensor("OUT", [3])]}
    add_ensemble(server, "mixed", chain("double", "row", "double", **bare))
    assert server.infer("mixed", {"IN": X[0]})["OUT"].tolist() == [-4, -8, -12]


def test_a_member_without_a_config_fits_tritons_shape_for_a_batch_of_scalars(server):
    server.add("flat", text_model("g (float[N] x) => (float[N] y) { y = Neg(x) }"))
    column = {"inputs": [tensor("IN", [1])], "outputs": [tensor("OUT", [1])]}
    add_ensemble(
        server, "column", chain("flat", "flat", "flat", more="max_batch_size: 4", **column)
    )
    assert server.infer("column", {"IN": X[:, :1]})["OUT"].tolist() == [[-1], [-6]]


def test_steps_may_be_tasks(server):
    tiny.add_folder(server, "embedder", tiny.embedder())
    tiny.add_folder(server, "colours", tiny.image_classifier())
    negate = f"g (float[N,{tiny.SIZE}] x) => (float[N,{tiny.SIZE}] y) {{ y = Neg(x) }}"
    server.add("negate", text_model(negate))
    config = ensemble(
        ("embedder", {"text": "TEXT"}, {"embedding": "vector"}),
        ("negate", {"x": "vector"}, {"y": "OUT"}),
        ("colours", {"image": "IMAGE"}, {"scores": "SCORES"}),
        inputs=[tensor("TEXT", [1], "STRING"), tensor("IMAGE", [1], "STRING")],
        outputs=[tensor("OUT", [tiny.SIZE]), tensor("SCORES", [-1])],
        more="max_batch_size: 4",
    )
    add_ensemble(server, "tasks", config)
    texts, photo = ["the cat sat", "a bird sings"], tiny.photo()
    inputs = {"TEXT": np.array(texts)[:, None], "IMAGE": np.array([[photo]] * 2, object)}
    outputs = server.infer("tasks", inputs)
    np.testing.assert_allclose(outputs["OUT"], [-tiny.embedding_of(t) for t in texts], atol=2e-5)
    np.testing.assert_allclose(outputs["SCORES"][0], tiny.colours_of(photo), atol=1e-3)


def test_independent_steps_run_side_by_side_and_stop_when_the_client_leaves(server):
    config = ensemble(
        ("counter", {"n": "IN"}, {"total": "OUT"}),
        ("counter", {"n": "IN"}, {"total": "AGAIN"}),
        inputs=COUNT["inputs"],
        outputs=[*COUNT["outputs"], tensor("AGAIN", [1], "INT64")],
    )
    add_ensemble(server, "both", config)
    running = send(server, endless("both"))
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 2)
    running.cancel()
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 0)
    with refused("DEADLINE_EXCEEDED"):
        send(server, endless("both"), timeout=0.1).result()
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 0)
    assert server.infer("both", {"IN": np.array([5])})["AGAIN"].tolist() == [5]


def test_max_inflight_requests_makes_the_others_wait(server):
    step = ("counter", {"n": "IN"}, {"total": "OUT"})
    add_ensemble(server, "narrow", ensemble(step, scheduling="max_inflight_requests: 1", **COUNT))
    first = send(server, endless("narrow"))
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 1)
    short = raw_request("narrow", "IN", np.array([1], np.int64), "INT64")
    with refused("DEADLINE_EXCEEDED"):
        send(server, short, timeout=0.2).result()
    second = send(server, short)
    first.cancel()
    assert second.result(60).raw_output_contents[0] == np.int64(1).tobytes()


def test_a_step_batches_with_its_models_other_requests(start):
    server = start("--threads=1")
    server.add(
        "m", scale(2), {"config.pbtxt": "dynamic_batching { max_queue_delay_microseconds: 9 }"}
    )
    add_ensemble(server, "e", chain("m"))
    with occupied(server):
        calls = [send(server, raw_request(m, x, X, "FP32")) for m, x in [("e", "IN"), ("m", "x")]]
        wait_for_queue(server, 2)
    assert [each.result().raw_output_contents[0] for each in calls] == [(2 * X).tobytes()] * 2
    assert stats_of(server, "m").execution_count == 1


def test_a_request_sees_one_version_of_each_member_even_in_nested_ensembles(start):
    server = start()
    server.add("m", scale(2))
    add_ensemble(server, "inner", nested("m"))
    add_ensemble(server, "outer", chain("m", "inner", "m"))
    message = {"path": "model.onnx", "data": scale(3).SerializeToString()}
    server.rpc("UploadModel")(
        iter([request("UploadModel", name="m", chunk=message, canary_percent=50)])
    )
    factors = [server.infer("outer", {"IN": X})["OUT"][0, 0] for _ in range(100)]
    assert (factors.count(8), factors.count(27)) == (50, 50)


def test_a_swap_fails_no_request_and_a_named_version_stays(start):
    server = start()
    every = {"config.pbtxt": "version_policy { all {} }"}
    server.add("m", scale(2), every)
    add_ensemble(server, "latest", chain("m", "m"))
    add_ensemble(server, "first", ensemble(("m", {"x": "IN"}, {"y": "OUT"}, 1)))
    with ThreadPoolExecutor(1) as pool:
        swaps = pool.submit(lambda: [server.add("m", scale(k), every) for k in (3, 5, 7)])
        while not swaps.done():
            assert server.infer("latest", {"IN": X})["OUT"][0, 0] in (4, 9, 25, 49)
    assert swaps.result() == [2, 3, 4]
    assert server.infer("latest", {"IN": X})["OUT"][0, 0] == 49
    assert server.infer("first", {"IN": X})["OUT"][0, 0] == 2


def test_check_reports_every_cause_at_once(tmp_path):
    whole = "g (int32[N,3] x) => (int32[N,3] y) { y = Neg(x) }"
    config = ensemble(
        ("absent", {"x": "IN"}, {"y": "a"}),
        ("double", {"x": "a"}, {"y": "b"}, 9),
        ("whole", {"x": "IN"}, {"y": "unused"}),
        ("add", {"a": "b"}, {"total": "c"}),
        ("triple", {"x": "loop2"}, {"y": "loop1"}),
        ("triple", {"x": "loop1"}, {"y": "loop2"}),
        ("double", {"x": "nowhere"}, {"y": "c"}),
        ("triple", {"x": "c"}, {"y": "OUT"}),
        inputs=[tensor("IN", [3])],
        outputs=[tensor("OUT", [4])],
        more="max_batch_size: 9",
    )
    files = {"bad/config.pbtxt": config, "whole/1/model.onnx": text_model(whole)}
    files |= {"ping/config.pbtxt": chain("pong"), "pong/config.pbtxt": chain("ping")}
    write_files(tmp_path, diamond_repository() | files)
    models = json.loads(onnxd("check", tmp_path, "--json", code=1).stdout)["models"]
    found = {m["name"]: [(f["code"], f["message"]) for f in m["findings"]] for m in models}
    expected = [
        ("ensemble-member-missing", 'no model "absent"'),
        ("ensemble-member-missing", "no version 9"),
        ("ensemble-cycle", "step 5"),
        ("ensemble-mismatch", "is int32[?,3]"),
        ("ensemble-mismatch", '"unused"'),
        ("ensemble-mismatch", 'needs the input "b"'),
        ("ensemble-mismatch", 'no output "total"'),
        ("ensemble-mismatch", '"nowhere"'),
        ("ensemble-mismatch", '"c" comes from both'),
        ("ensemble-mismatch", "max_batch_size 8"),
        ("ensemble-mismatch", "float32[?,4]"),
    ]
    for code, words in expected:
        assert any(code == got and words in message for got, message in found["bad"]), words
    assert len(found["bad"]) == len(expected), found["bad"]
    assert [code for code, _ in found["ping"] + found["pong"]] == ["ensemble-cycle"] * 2
    assert found["a-diamond"] == []
    onnxd("check", tmp_path / "a-diamond")


def test_nesting_is_bounded_and_a_cycle_holds_up_nothing(start, tmp_path):
    files = {f"e{i}/config.pbtxt": nested(f"e{i - 1}") for i in range(1, 18)}
    files |= {"ping/config.pbtxt": chain("pong"), "pong/config.pbtxt": chain("ping")}
    write_files(tmp_path / "store", files | {"e0/1/model.onnx": scale(2)})
    server = start()
    assert server.infer("e16", {"x": X})["y"].tolist() == (2 * X).tolist()
    for name, words in [("e17", "more than 16 deep"), ("ping", "cycle")]:
        with refused("NOT_FOUND", words):
            server.infer(name, {"IN": X})


def test_a_failing_ensemble_is_tried_once_however_many_paths_lead_to_it(start, tmp_path):
    files = {f"{name}0/config.pbtxt": nested("missing") for name in "ab"}
    for i in range(1, 9):
        files |= {f"{name}{i}/config.pbtxt": nested(f"a{i - 1}", f"b{i - 1}") for name in "ab"}
    write_files(tmp_path / "store", files)
    server = start("--model-control-mode=explicit")
    with pytest.raises(InferenceServerException, match="a7"):
        server.client.load_model("a8")
    assert server.log.count('model "a0" version 1 did not load') == 1


def test_an_ensemble_is_ready_only_while_its_members_are(start, tmp_path):
    files = diamond_repository()
    del files["add/1/model.onnx"]
    store = write_files(tmp_path / "store", files)
    (store / "a-diamond/3").mkdir()
    server = start()
    with refused("NOT_FOUND", '"add"'):
        server.infer("a-diamond", {"IN": X})
    server.add("add", adder())
    assert server.client.is_model_ready("a-diamond", "3")
    server.client.unload_model("add")
    assert ready_models(server) == {"double", "triple"}
    server.client.load_model("add")
    assert server.infer("a-diamond", {"IN": X})["OUT"].tolist() == (5 * X).tolist()
    server.add("add", scale(2))
    wait_until(lambda: "a-diamond" not in ready_models(server))
    write_files(tmp_path, {"copied/model.onnx": adder()})
    (tmp_path / "copied").rename(store / "add/9")
    wait_until(lambda: "a-diamond" in ready_models(server))


def test_an_explicit_load_brings_the_members_and_unload_dependents_takes_them(start, repository):
    write_files(repository, {"other/config.pbtxt": chain("triple")})
    server = start("--model-control-mode=explicit", "--load-model=other", "--load-model=add")
    assert ready_models(server) == {"other", "triple", "add"}
    server.client.load_model("a-diamond")
    assert server.infer("a-diamond", {"IN": X})["OUT"].tolist() == (5 * X).tolist()
    server.client.unload_model("a-diamond")
    assert ready_models(server) == {"other", "triple", "add", "double"}
    server.client.load_model("a-diamond")
    server.client.unload_model("a-diamond", unload_dependents=True)
    assert ready_models(server) == {"other", "triple", "add"}
    body = {"parameters": {"unload_dependents": True}}
    assert call(server, "POST", "/v2/repository/models/other/unload", body).status == 200
    assert ready_models(server) == {"add"}


def test_members_load_on_demand(start, repository):
    batched = {"inputs": [tensor("IN", [3])], "outputs": [tensor("OUT", [3])]}
    steps = [("a-diamond", {"IN": "IN"}, {"OUT": "t"}), ("triple", {"x": "t"}, {"y": "OUT"})]
    config = ensemble(*steps, more="max_batch_size: 8", **batched)
    write_files(repository, {"outer/config.pbtxt": config})
    server = start("--model-control-mode=on-demand")
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: server.infer("outer", {"IN": X})["OUT"].tolist(), range(40))
    assert list(answers) == [(15 * X).tolist()] * 40


def test_an_uploaded_config_is_checked_and_survives_a_restart(start, repository, tmp_path):
    server = start()
    folder = write_files(tmp_path / "up", {"config.pbtxt": DIAMOND, "labels.txt": "a\nb\nc"})
    onnxd("upload", folder, "--name=uploaded", server=server)
    write_files(folder, {"config.pbtxt": chain("absent")})
    assert "absent" in onnxd("upload", folder, "--name=uploaded", server=server, code=1).stdout
    server.stop()
    assert start().infer("uploaded", {"IN": X})["OUT"].tolist() == (5 * X).tolist()
