"""The subcommands other than serve."""

import json
import os
import pty
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.e2e.rest_client import CLEAN_ENV, factor_of, onnxd, shell, snapshot, write_files
from tests.e2e.serving_models import scale
from tests.support.engine import text_model
from tests.support.server import ONNXD

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
PAIR = text_model(
    "g (float[N,2] a, int64[N,2] b) => (float[N,2] y, int64[N,2] z) { y = Neg(a) z = Neg(b) }"
)
COMMANDS = ["check", "upload", "infer", "run", "bench", "models", "rollback", "delete", "health"]
COMMANDS += ["pull"]


def saved(folder, model, name="model.onnx"):
    return write_files(folder, {name: model}) / name


@pytest.mark.parametrize("command", COMMANDS)
def test_help_gives_the_exit_codes_and_a_wrong_flag_gives_2(command):
    assert "Exit codes" in onnxd(command, "--help").stdout
    onnxd(command, "--no-such-flag", code=2)


@pytest.mark.parametrize(
    "case",
    [
        "core_string_constant_label_head",
        "core_unsqueeze_axes_single_int",
        "three_independent_faults",
        "external_data_offset_and_length",
        "external_data_file_missing",
        "file_is_empty",
    ],
)
def test_check_here_check_there_and_upload_agree(server, case):
    expected = json.loads((CASES / case / "case.json").read_text())
    model, code = CASES / case / "model.onnx", int(expected["verdict"] == "rejected")
    here = json.loads(onnxd("check", model, "--json", code=code).stdout)
    assert here["verdict"] == expected["verdict"]
    for arguments in (["check"], ["upload", "--name", case]):
        there = json.loads(onnxd(*arguments, model, "--json", server=server, code=code).stdout)
        assert (there["findings"], there["summary"]) == (here["findings"], here["summary"])
    text = onnxd("check", model, code=code).stdout
    assert ("is rejected" if code else "runs") in text.splitlines()[0]
    for word in expected.get("mentions", []):
        assert word.lower() in text.lower()


def test_three_hundred_findings_of_a_kind_read_as_one(tmp_path):
    model = scale()
    for i in range(300):
        broken = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[4], raw_data=b"abc")
        model.graph.node.append(helper.make_node("Neg", [broken.name], [f"v{i}"]))
        model.graph.output.append(helper.make_tensor_value_info(f"v{i}", 1, [4]))
    path = saved(tmp_path, model)
    text = onnxd("check", path, code=1).stdout
    assert "300 times" in text and "297 more" in text and text.count('"w') == 3
    assert onnxd("check", path, "--all", code=1).stdout.count('"w') == 300
    report = json.loads(onnxd("check", path, "--json", code=1).stdout)
    assert len(report["findings"]) == 300 and [group["count"] for group in report["groups"]] == [
        300
    ]


def test_the_snippets_work_as_pasted_whatever_the_names(server, tmp_path):
    model = text_model("""
        g (float[N,3,H,W] image, string[N] text, bool flag) => (float[N,3,1,1] y, string[N] same) {
          y = GlobalMaxPool(image)
          same = Identity(text)
        }""")
    model.graph.input[2].name = 'it\'s "$(odd)" \\ <b> \x1b[31m é'
    model.producer_name = "\x1b]0;title\x07"
    text = onnxd("upload", saved(tmp_path, model), "--name", "a b's ü?", server=server).stdout
    assert not re.search("[\x00-\x09\x0b-\x1f]", text)
    curl, python = text.split("Call it with curl:")[1].split("Or from Python:")
    assert '"data":[0.0,0.0,0.0]' in shell(curl)
    ran = subprocess.run(
        [sys.executable], input=python, text=True, capture_output=True, env=CLEAN_ENV
    )
    assert "'same': array([b'example']" in ran.stdout, ran.stderr


def test_failures_have_their_exit_codes(server, tmp_path):
    model = saved(tmp_path, scale())
    assert (
        "no file" in json.loads(onnxd("check", tmp_path / "no", "--json", code=2).stdout)["error"]
    )
    assert "slash" in onnxd("upload", model, "--name", "a/b", server=server, code=2).stderr
    assert "unknown model" in onnxd("infer", "absent", "[1]", server=server, code=1).stderr
    onnxd("delete", "absent", server=server, code=2)
    onnxd("delete", "absent", "--all", server=server, code=1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"--server=127.0.0.1:{deaf.getsockname()[1]}"
        assert "cannot reach" in onnxd("upload", model, address, code=3).stderr
        onnxd("health", address, code=3)


def test_upload_shows_progress_only_on_a_terminal(server, tmp_path):
    command = [
        ONNXD,
        "upload",
        saved(tmp_path, scale(), "shown.onnx"),
        "--server",
        server.grpc_address,
    ]
    assert onnxd(*command[1:]).stderr == ""
    ours, theirs = pty.openpty()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, env=CLEAN_ENV, check=True)
    assert b"%" in os.read(ours, 10_000)
    os.close(ours)
    os.close(theirs)


def test_upload_sends_no_file_that_a_link_leads_out_to(server, tmp_path):
    source = CASES / "external_data_offset_and_length"
    model = saved(tmp_path, (source / "model.onnx").read_bytes())
    (tmp_path / "weights.bin").symlink_to(source / "weights.bin")
    assert "weights.bin" in onnxd("upload", model, server=server, code=1).stdout


def test_a_folder_brings_its_config_labels_and_samples(server, tmp_path):
    x = np.array([[1, 3, 2]], np.float32)
    files = {
        "config.pbtxt": 'max_batch_size: 4 output { name: "y" label_filename: "names.txt" }',
        "names.txt": "ant\nbee\ncat\n",
        "notes.txt": "stays here",
        "4/net.onnx": scale(2),
        "4/test_data_set_0/input_0.pb": numpy_helper.from_array(x).SerializeToString(),
        "4/test_data_set_0/output_0.pb": numpy_helper.from_array(x * 2).SerializeToString(),
    }
    folder = write_files(tmp_path / "animals", files)
    onnxd("upload", folder, server=server)
    assert "notes.txt" not in snapshot(server.repository / "animals" / "1")
    top = onnxd("infer", "animals", "[1,3,2]", "--output=y", "--top=1", server=server).stdout
    assert '"6.000000:1:bee"' in top
    write_files(folder, {"4/net.onnx": scale(3)})
    assert (
        "expected 6 but the model gives 9" in onnxd("upload", folder, server=server, code=1).stdout
    )
    assert "sample-mismatch" in onnxd("check", folder / "4", code=1).stdout


def test_models_rollback_and_delete(server, tmp_path):
    for factor in (2, 3, 4):
        onnxd("upload", saved(tmp_path, scale(factor), "kept.onnx"), server=server)
    assert "Nothing changed" in onnxd("upload", tmp_path / "kept.onnx", server=server).stdout
    assert "serves version 2" in onnxd("rollback", "kept", server=server).stdout
    assert re.search(r"kept +2 +READY .* active, pinned", onnxd("models", server=server).stdout)
    onnxd("rollback", "kept", "--to=1", server=server)
    assert "no version before 1" in onnxd("rollback", "kept", server=server, code=1).stderr
    assert factor_of(server, "kept") == (1, 2)
    onnxd("rollback", "kept", "--unpin", server=server)
    onnxd("delete", "kept", "--version=3", server=server)
    listed = json.loads(onnxd("models", "kept", "--json", server=server).stdout)["models"]
    assert [(model["version"], model["active"]) for model in listed] == [(1, False), (2, True)]
    assert "versions 1, 2" in onnxd("delete", "kept", "--all", server=server).stdout


def test_infer_reads_the_demo_digit(start):
    assert (
        "seven"
        in onnxd("infer", "digits", ROOT / "config/demo/seven.npy", server=start("--demo")).stdout
    )


def test_infer_takes_files_and_typed_values_in_order_or_by_name(server, tmp_path):
    server.add("pair", PAIR)
    np.save(tmp_path / "a.npy", np.array([[1.5, -2]], np.float32))
    named = numpy_helper.from_array(np.array([[3, 4]]), "b").SerializeToString()
    write_files(tmp_path, {"b.pb": named, "b.json": "\ufeff[[3,\r\n4]]\r\n\r\n"})
    for inputs in (
        ["[[1.5, -2]]", "[[3,4]]"],
        ["b=[3, 4]", "a=[1.5,-2]"],
        [tmp_path / "a.npy", tmp_path / "b.pb"],
        [f"b={tmp_path / 'b.json'}", f"a={tmp_path / 'a.npy'}"],
    ):
        done = onnxd("infer", "pair", *inputs, "--json", "--output-dir", tmp_path, server=server)
        assert [out["data"] for out in json.loads(done.stdout)["outputs"]] == [[-1.5, 2], [-3, -4]]
    assert np.load(tmp_path / "output_1.npy").tolist() == [[-3, -4]]
    for inputs, code, words in [
        ([], 2, '"a" float32[?,2]'),
        (["c=[1]"], 2, 'no input "c"'),
        (["[1,2]", "[1.5,2]"], 2, "INT64 cannot hold"),
        (["[1,2,3]"], 2, "fill float32[?,2], but got 3"),
        (["[1,2]", "[3,4]", "5"], 2, "values of one as '[1, 2, ...]'"),
        (["missing.npy"], 2, "neither a file nor JSON"),
        (["[1,2]"], 1, '"b"'),
    ]:
        assert words in onnxd("infer", "pair", *inputs, server=server, code=code).stderr


def test_infer_names_the_classes_of_a_zipmap(server):
    graph = """g (float[N,2] x) => (seq(map(string, float)) odds) {
        odds = ai.onnx.ml.ZipMap <classlabels_strings = ["ash", "elm"]> (x)
    }"""
    server.add("trees", text_model(graph))
    assert '["ash","elm"]' in onnxd("infer", "trees", "[0.25, 0.75]", server=server).stdout


def test_run_turns_onnx_test_data_into_onnx_test_data(tmp_path):
    case = CASES / "core_string_constant_label_head"
    data = case / "test_data_set_0"
    onnxd("run", case / "model.onnx", "--input-dir", data, "--output-dir", tmp_path / "new" / "out")
    for name in ("output_0.pb", "output_1.pb"):
        got, expected = (onnx.load_tensor(f / name) for f in (tmp_path / "new" / "out", data))
        assert got.name == expected.name
        got, expected = numpy_helper.to_array(got), numpy_helper.to_array(expected)
        if got.dtype == object:
            assert got.tolist() == expected.tolist()
        else:
            np.testing.assert_allclose(got, expected, atol=1e-5)
    onnxd("run", case / "model.onnx", "--input-dir", tmp_path, "--output-dir", tmp_path, code=2)
    onnxd("run", CASES / "file_is_empty/model.onnx", "--output-dir", tmp_path, code=1)


BLOCK = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "array",
    [
        *(BLOCK.astype(dtype) for dtype in ("f2", "f4", ">f8", "i1", ">i2", "u8", "?")),
        np.asfortranarray(BLOCK),
        np.array(2.5, np.float32),
        np.zeros((0, 3), np.int32),
        np.array(["", "aé€😀"]),
        np.array([b"ab", b"c"]),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_run_reads_and_writes_npy(tmp_path, array):
    is_text = array.dtype.kind in "SU"
    kind = helper.np_dtype_to_tensor_dtype(
        np.dtype(object) if is_text else array.dtype.newbyteorder("=")
    )
    x, y = (helper.make_tensor_value_info(name, kind, array.shape) for name in "xy")
    model = helper.make_model(
        helper.make_graph([helper.make_node("Identity", "x", "y")], "g", [x], [y])
    )
    np.save(tmp_path / "input_0.npy", array)
    onnxd("run", saved(tmp_path, model), "--input-dir", tmp_path, "--output-dir", tmp_path)
    expected = np.char.encode(array) if array.dtype.kind == "U" else array
    got = np.load(tmp_path / "output_0.npy")
    assert got.shape == array.shape and got.tolist() == expected.tolist()


def test_a_broken_npy_is_explained(tmp_path):
    command = ["run", saved(tmp_path, scale()), "--input-dir", tmp_path, "--output-dir", tmp_path]
    file = tmp_path / "input_0.npy"
    np.save(file, np.ones((2, 3), np.float32))
    whole = file.read_bytes()
    for content, words in [
        (whole[:-1], "needs 24 bytes"),
        (whole[:40], "header"),
        (b"1,2", "not a .npy"),
    ]:
        file.write_bytes(content)
        assert words in onnxd(*command, code=2).stderr
    np.save(file, np.array(["a"], object))
    assert "pickled" in onnxd(*command, code=2).stderr
    np.save(file, np.ones((2, 3)))
    assert "float64" in onnxd(*command, code=1).stderr


def test_bench_gives_percentiles_and_a_profile(tmp_path):
    graph = "g (float[N,64] x) => (float[N,64] y) { p = MatMul(x, w) y = Softmax(p) }"
    model = saved(tmp_path, text_model(graph, initializers={"w": np.ones((64, 64), np.float32)}))
    flags = ["--runs=20", "--threads=1", "--profile"]
    result = json.loads(onnxd("bench", model, *flags, "--json").stdout)
    assert result["runs"] == 20 and 0 < result["latency_ms"]["p50"] <= result["latency_ms"]["p99"]
    assert sum(step["share"] for step in result["steps"]) == pytest.approx(1, abs=1e-3)
    assert any(step["gflops"] > 0 for step in result["steps"])
    text = onnxd("bench", model, *flags, "--shape", "x=8,64").stdout
    assert "float32[8,64]" in text and "GFLOP/S" in text and "Softmax" in text
    assert "--shape" in onnxd("bench", model, "--shape", "8,63", code=1).stderr


def test_bench_names_the_rewrites_of_each_step(tmp_path):
    graph = "g (float[N,8] x) => (float[N,8] y) { p = MatMul(x, w) y = Relu(p) }"
    model = saved(tmp_path, text_model(graph, initializers={"w": np.ones((8, 8), np.float32)}))
    command = ["bench", model, "--runs=2", "--profile"]
    (step,) = json.loads(onnxd(*command, "--json").stdout)["steps"]
    assert (step["operator"], step["rewrites"]) == ("MatMul", ["fuse-activation"])
    assert "fuse-activation" in onnxd(*command).stdout


def test_the_hint_after_a_rollback_works_as_typed(server):
    for factor in (2, 3):
        server.add("two words", scale(factor))
    hint = onnxd("rollback", "two words", server=server).stdout.split("`")[1]
    assert "serves version 2" in onnxd(*shlex.split(hint)[1:], server=server).stdout
