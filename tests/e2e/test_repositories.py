"""Repositories that were made for Triton, OpenVINO Model Server or KServe."""

import json
import re
import shutil

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.e2e.rest_client import call, factor_of, onnxd, snapshot, write_files
from tests.e2e.serving_models import refused, scale
from tests.support.engine import text_model
from tests.support.server import triton_inputs, wait_until

CONFIG = """# Written for Triton.
name: "m"
platform: "onnxruntime_onnx"
max_batch_size: 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 3 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" } ]
instance_group [ { count: 2 kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
"""
LABELS = "ant\nbumble bee\ncafé\n"
FAST_POLL = "--repository-poll-secs=0.05"


def ready(server):
    return [(m.name, m.version) for m in server.models() if m.state == "READY"]


def findings_of(tmp_path, config, model=None, **more):
    files = {"m/config.pbtxt": config, "m/labels.txt": LABELS, "m/1/model.onnx": model or scale()}
    root = write_files(tmp_path, {**files, **more})
    done = onnxd("check", root, "--json", code=None)
    report = json.loads(done.stdout)
    assert done.returncode == (report["verdict"] == "rejected")
    return report["findings"]


def test_config_and_labels_give_the_same_however_they_are_saved(start, tmp_path):
    forms = {
        "clean": lambda text: text,
        "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
        "unended": str.rstrip,
        "spaced": lambda text: text.replace("\n", " \t\n"),
    }
    for name, form in forms.items():
        config = CONFIG.replace('"m"', f'"{name}"')
        files = {"config.pbtxt": form(config), "labels.txt": form(LABELS), "1/model.onnx": scale(1)}
        write_files(tmp_path / "store" / name, files)
    before = snapshot(tmp_path / "store")
    server = start()
    for name in forms:
        inputs = triton_inputs({"x": np.array([[3, 2, 1]], np.float32)})
        result = server.client.infer(name, inputs, outputs=[triton.InferRequestedOutput("y", 3)])
        top = [b"3.000000:0:ant", b"2.000000:1:bumble bee", "1.000000:2:café".encode()]
        assert result.as_numpy("y").tolist() == [top]
        assert call(server, "GET", f"/v2/models/{name}/config").json["max_batch_size"] == 8
    assert snapshot(tmp_path / "store") == before


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('"x" data_type: TYPE_FP32', '"x" data_type: TYPE_INT64'),
        ("dims: [ 3 ] }", "dims: [ 4 ] }"),
        ("dims: [ 3 ] }", "dims: [ -1, 3 ] }"),
        ("dims: [ 3 ] }", "dims: [ 2, 2 ] reshape { shape: [ 3 ] } }"),
        ("dims: [ 3 ] }", "dims: [ 3 ] optional: true }"),
        ('name: "x"', 'name: "input"'),
        ('name: "y"', 'name: "output"'),
        ('name: "m"', 'name: "other"'),
    ],
)
def test_a_contradiction_shows_the_line_that_mends_it(tmp_path, right, wrong):
    config = CONFIG.replace(right, wrong)
    (finding,) = findings_of(tmp_path, config)
    assert finding["code"] == "config-mismatch"
    line = re.split("[Ww]rite: ", finding["advice"])[1]
    mended = re.sub(f"(?m)^{line.split()[0]} .*$", line, config)
    assert findings_of(tmp_path, mended) == []


def test_a_batch_size_needs_a_free_first_axis(tmp_path):
    fixed = text_model("g (float[1,3] x) => (float[1,3] y) { y = Neg(x) }")
    (finding,) = findings_of(tmp_path, "max_batch_size: 8", fixed)
    assert "float32[1,3]" in finding["message"] and "max_batch_size: 0" in finding["advice"]


@pytest.mark.parametrize(
    ("config", "code", "words"),
    [
        ('backend: "python"', "unsupported-config", '"python"'),
        ("model_transaction_policy { decoupled: true }", "unsupported-config", "decoupled"),
        (
            'input { name: "x" allow_ragged_batch: true }',
            "unsupported-config",
            "allow_ragged_batch",
        ),
        ("instance_group { kind: KIND_GPU }", "config-ignored", "KIND_GPU"),
        (
            "optimization { graph { level: -1 } a { b [ { name: 'c [' } ] } }",
            "config-ignored",
            "optimization",
        ),
        (
            'parameters { key: "intra_op_thread_count" value { string_value: "4" } }',
            "config-ignored",
            "intra_op",
        ),
        ("\n\nmax_batchsize: 8", "config-malformed", "line 3"),
        ("input [ {", "config-malformed", "line 1"),
        ("max_batch_size: 8".encode("utf-16"), "config-malformed", "UTF-16"),
        ("optimization {" + "a {" * 9999, "config-malformed", "deep"),
        ('output { name: "y" label_filename: "../../secret" }', "config-malformed", ".."),
        ('output { name: "y" label_filename: "absent.txt" }', "labels-unreadable", "absent.txt"),
        ('default_model_filename: "net.onnx"', "model-file-missing", "net.onnx"),
        ("version_policy { specific { versions: 5 } }", "model-file-missing", "policy"),
    ],
    ids=range(14),
)
def test_what_cannot_be_honoured_is_named(tmp_path, config, code, words):
    (finding,) = findings_of(tmp_path, config)
    assert finding["code"] == code and words in finding["message"]
    assert finding["severity"] == ("warning" if code == "config-ignored" else "error")


def test_labels_that_are_empty_or_in_another_encoding_are_named(tmp_path):
    (finding,) = findings_of(tmp_path, CONFIG, **{"m/labels.txt": "\r\n"})
    assert finding["severity"] == "warning" and "empty" in finding["message"]
    (finding,) = findings_of(tmp_path, CONFIG, **{"m/labels.txt": LABELS.encode("cp1252")})
    assert "line 3" in finding["message"] and "UTF-8" in finding["advice"]


def test_a_mixed_repository_serves_what_check_says_can_move(start, tmp_path):
    files = {
        "config.json": '{"model_config_list": []}',
        "latest/1/model.onnx": scale(1),
        "latest/10/model.onnx": scale(10),
        "latest/9/model.onnx": scale(9),
        "latest/011/model.onnx": scale(11),
        "latest/warmup/data": "",
        "folder/1/model.onnx/model.onnx": scale(2),
        "ovms/3/any-name.onnx": scale(3),
        "ovms/3/mapping_config.json": "{}",
        "bare/model.onnx": scale(4),
        "loose.onnx": scale(5),
        "ir/1/model.xml": "<net/>",
        "torch/config.pbtxt": 'backend: "pytorch"',
        "torch/1/model.pt": "PK",
        "docs/README.md": "not a model",
    }
    for name, policy in [
        ("all", "all {}"),
        ("two", "latest { num_versions: 2 }"),
        ("some", "specific { versions: [1, 2] }"),
    ]:
        files |= {f"{name}/{version}/model.onnx": scale(version) for version in (1, 2, 3)}
        files[f"{name}/config.pbtxt"] = f"version_policy: {{ {policy} }}"
    root = write_files(tmp_path / "store", files)
    served = [("all", 1), ("all", 2), ("all", 3), ("bare", 1), ("folder", 1), ("latest", 10)]
    served += [("loose", 1), ("ovms", 3), ("some", 1), ("some", 2), ("two", 2), ("two", 3)]
    checked = json.loads(onnxd("check", root, "--json", code=1).stdout)["models"]
    assert (
        sorted((m["name"], m["version"]) for m in checked if m["verdict"] != "rejected") == served
    )
    text = onnxd("check", root, code=1).stdout
    for words in ("12 of 14", "model.xml", '"pytorch"', '"config.json"', '"mapping_config.json"'):
        assert words in text
    server = start()
    assert ready(server) == served and server.client.is_server_ready()
    assert [factor_of(server, name) for name in ("latest", "some", "loose")] == [
        (10, 10),
        (2, 2),
        (1, 5),
    ]
    assert "pytorch" in server.models("torch")[0].reason
    call(server, "GET", "/v2/models/two/versions/1").assert_error(503, "not ready")


@pytest.mark.parametrize(("file", "root"), [("n.onnx", "n.onnx"), ("n.onnx", ""), ("1/n.onnx", "")])
def test_one_model_takes_the_name_that_it_is_given(start, tmp_path, file, root):
    write_files(tmp_path / "mnt", {file: scale(7)})
    (tmp_path / "link").symlink_to(tmp_path / "mnt")
    server = start("--model_name=given", repository=tmp_path / "link" / root)
    assert ready(server) == [("given", 1)] and factor_of(server, "given") == (1, 7)


def test_polling_follows_the_folder_and_a_broken_version_changes_nothing(start, tmp_path):
    server = start(FAST_POLL)
    folder = write_files(server.repository / "m", {"1/model.onnx": scale(1)})
    wait_until(lambda: ready(server) == [("m", 1)])
    write_files(folder, {"2/model.onnx": scale(2).SerializeToString()[:-9]})
    wait_until(lambda: server.models("m")[1].findings)
    assert factor_of(server, "m") == (1, 1)
    write_files(folder, {"2/model.onnx": scale(2)})
    wait_until(lambda: factor_of(server, "m") == (2, 2))
    write_files(folder, {"config.pbtxt": "version_policy { all {} }"})
    wait_until(lambda: ready(server) == [("m", 1), ("m", 2)])
    write_files(folder, {"config.pbtxt": "version_policy { al"})
    wait_until(lambda: "config.pbtxt" in server.models("m")[1].reason)
    assert ready(server) == [("m", 1), ("m", 2)]
    shutil.rmtree(folder)
    wait_until(lambda: server.models() == [])


def test_an_unloaded_model_stays_so_until_it_is_uploaded(start):
    server = start(FAST_POLL)
    server.add("m", scale(1))
    server.client.unload_model("m")
    write_files(server.repository, {"m/2/model.onnx": scale(2), "witness/1/model.onnx": scale()})
    wait_until(lambda: ready(server) == [("witness", 1)])
    assert server.add("m", scale(3)) == 3 and factor_of(server, "m") == (3, 3)


def test_control_modes(start, tmp_path):
    write_files(tmp_path / "store", {"a/1/model.onnx": scale(), "b/1/model.onnx": scale()})
    frozen = start("--model-control-mode=none")
    for change in (
        lambda: frozen.add("c", scale()),
        lambda: frozen.delete("a"),
        lambda: frozen.client.unload_model("a"),
    ):
        with refused("FAILED_PRECONDITION", "--model-control-mode=none"):
            change()
    assert frozen.check(scale()).verdict == "runs"
    explicit = start("--model-control-mode=explicit", "--load-model=a")
    assert ready(explicit) == [("a", 1)] and explicit.models("b")[0].reason == "unloaded"
    explicit.client.load_model("b")
    explicit.add("c", scale())
    assert ready(explicit) == [("a", 1), ("b", 1), ("c", 1)]
    assert ready(frozen) == [("a", 1), ("b", 1)]
    with refused("NOT_FOUND", '"d"'):
        explicit.client.load_model("d")
