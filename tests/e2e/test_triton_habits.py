"""Configs and folders that mean something particular to Triton."""

from tests.e2e.rest_client import call, factor_of, write_files
from tests.e2e.serving_models import scale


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
    (finding,) = server.upload(
        "w", scale(), {"config.pbtxt": "dynamic_batching {}"}
    ).report.findings
    assert "max_batch_size" in finding.message and "--triton-defaults" in finding.advice
    assert config_of(server, "w")["max_batch_size"] == 0
    server.add("bare", scale(), {"config.pbtxt": 'backend: "onnxruntime"'})
    assert 'model "bare": max_batch_size' in server.log
