"""Configs and folders that mean something particular to Triton."""

import numpy as np
import tritonclient.grpc as triton

from tests.e2e.rest_client import call, factor_of, write_files
from tests.e2e.serving_models import refused, scale
from tests.support.engine import text_model
from tests.support.server import triton_inputs, wait_until


def config_of(server, name):
    return call(server, "GET", f"/v2/models/{name}/config").json


def test_folders_that_are_not_versions_are_named(start, tmp_path):
    files = ["zero/0/model.onnx", "padded/1/model.onnx", "padded/02/model.onnx"]
    write_files(tmp_path / "store", dict.fromkeys(files, scale(2)))
    server = start()
    assert '"0"' in server.models("zero")[0].reason and '"zero"' in server.log
    (finding,) = server.models("padded")[0].findings
    assert (finding.severity, finding.place) == ("warning", 'file "02"')
    assert factor_of(server, "padded") == (1, 2)


def test_an_empty_version_policy_serves_every_version(start, tmp_path):
    files = {f"m/{version}/model.onnx": scale(version) for version in (1, 2)}
    write_files(tmp_path / "store", {**files, "m/config.pbtxt": "version_policy {}"})
    server = start()
    assert [factor_of(server, "m", version) for version in (1, 2)] == [(1, 1), (2, 2)]


def test_parameters_come_back(server):
    config = 'parameters { key: "cut" value { string_value: "0.7" } }'
    server.add("noted", scale(), {"config.pbtxt": config})
    assert config_of(server, "noted")["parameters"] == {"cut": {"string_value": "0.7"}}


def test_a_config_that_triton_would_batch_gets_a_warning(server):
    report = server.upload("w", scale(), {"config.pbtxt": "dynamic_batching {}"}).report
    (finding,) = report.findings
    assert "max_batch_size" in finding.message and "--triton-defaults" in finding.advice
    assert config_of(server, "w")["max_batch_size"] == 0
    server.add("bare", scale(), {"config.pbtxt": 'backend: "onnxruntime"'})
    assert 'model "bare": max_batch_size' in server.log


def test_triton_defaults_give_a_batch_axis(start):
    server = start("--triton-defaults")
    whole = 'input { name: "x" dims: [ -1, 3 ] } output { name: "y" dims: [ -1, 3 ] }'
    fixed = text_model("g (float[2,3] x) => (float[2,3] y) { y = Neg(x) }")
    for name, model, files, size in [
        ("bare", scale(), {}, 4),
        ("partial", scale(), {"config.pbtxt": 'input { name: "x" dims: [ 3 ] }'}, 4),
        ("stated", scale(), {"config.pbtxt": "max_batch_size: 9"}, 9),
        ("whole", scale(), {"config.pbtxt": whole}, 0),
        ("fixed", fixed, {}, 0),
    ]:
        assert not server.upload(name, model, files).report.findings
        assert config_of(server, name)["max_batch_size"] == size, name

    inputs = triton_inputs({"x": np.eye(2, 3, dtype=np.float32)})
    result = server.client.infer("bare", inputs, outputs=[triton.InferRequestedOutput("y", 1)])
    assert result.as_numpy("y").tolist() == [[b"2.000000:0"], [b"2.000000:1"]]
    with refused("INVALID_ARGUMENT", "max_batch_size"):
        server.infer("bare", {"x": np.ones((5, 3), np.float32)})
    server.add("vector", text_model("g (float[N] x) => (float[N] y) { y = Neg(x) }"))
    assert server.infer("vector", {"x": np.ones((2, 1), np.float32)})["y"].tolist() == [[-1], [-1]]


def test_a_named_config_is_preferred(start, tmp_path):
    files = {f"{name}/config.pbtxt": "max_batch_size: 2" for name in "ab"}
    files |= {f"{name}/1/model.onnx": scale() for name in "ab"}
    write_files(tmp_path / "store", {**files, "a/configs/cpu.pbtxt": "max_batch_size: 3"})
    server = start("--model-config-name=cpu")
    assert [config_of(server, name)["max_batch_size"] for name in "ab"] == [3, 2]


def test_several_repositories_are_served_and_each_keeps_its_models(start, tmp_path):
    first = write_files(tmp_path / "store", {"a/1/model.onnx": scale(1), "twice.onnx": scale()})
    more = write_files(tmp_path / "more", {"b/1/model.onnx": scale(2), "twice.onnx": scale()})
    flags = [f"--model-repository={more}", f"--model-repository={first}/."]
    server = start(*flags, "--repository-poll-secs=0.02")
    assert [factor_of(server, name) for name in "ab"] == [(1, 1), (1, 2)]
    call(server, "GET", "/v2/models/twice").assert_error(404, "two repositories")
    (finding,) = server.models("twice")[0].findings
    assert finding.code == "store-duplicate-model" and "more" in finding.message

    assert [server.add(name, scale(5)) for name in "bc"] == [2, 1]
    assert (more / "b/2/model.onnx").exists() and (first / "c/1/model.onnx").exists()
    assert server.call("RollbackModel", name="b").version == 1 and server.delete("b", 2) == [2]

    write_files(more, {"a/7/model.onnx": scale(7)})
    wait_until(lambda: "two repositories" in server.models("a")[0].reason)
    assert factor_of(server, "a") == (1, 1)
    with refused("ALREADY_EXISTS", "two repositories"):
        server.upload("a", scale(8))


def test_a_repository_flag_takes_the_place_of_the_variable(start, tmp_path):
    write_files(tmp_path / "store", {"flag/1/model.onnx": scale()})
    unused = write_files(tmp_path / "unused", {"variable/1/model.onnx": scale()})
    server = start(env={"ONNXD_MODEL_REPOSITORY": str(unused)})
    assert [model.name for model in server.models()] == ["flag"]
