"""A folder as the Hugging Face hub or an exporter writes it is one model, however it arrives."""

import hashlib
import json
import os

import numpy as np
import pytest

from tests.e2e.rest_client import call, factor_of, onnxd, shell, snapshot, write_files
from tests.e2e.serving_models import scale
from tests.e2e.test_store import with_external_factor
from tests.support.server import wait_until

MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
    {"path": "../outside", "type": "sentence_transformers.models.Dense"},
]
TASK_FILES = {
    "config.json": '{"model_type": "bert"}',
    "tokenizer.json": "{}",
    "tokenizer_config.json": "{}",
    "modules.json": json.dumps(MODULES),
    "sentence_bert_config.json": "{}",
    "1_Pooling/config.json": '{"pooling_mode": "mean"}',
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "dense weights",
}
UNUSED = {
    "README.md": "words",
    "vocab.txt": "[UNK]",
    "model.safetensors": "the network's weights",
    "2_Dense/pytorch_model.bin": "a pickle",
    "500/trainer_state.json": "{}",
}
GRAPHS = {
    "onnx/model.onnx": with_external_factor("model.onnx_data"),
    "onnx/model.onnx_data": np.float32(2).tobytes(),
    "onnx/model_quantized.onnx": scale(3),
}
EXPORT = TASK_FILES | UNUSED | GRAPHS
STORED = {"model.onnx", "model.onnx_data", *TASK_FILES}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 9\n"


def stored(server, name, version=1):
    files = snapshot(server.repository / name / str(version))
    return {path: data for path, data in files.items() if data and path != ".onnxd-sha256"}


def send_as_is(server, name, folder):
    """Every file under its own path, as a client that knows nothing of the layout sends them."""
    parts = [f"-F 'f=@{path};filename={path}'" for path, data in snapshot(folder).items() if data]
    url = f"http://{server.http_address}/onnxd/v1/models/{name}"
    return json.loads(shell(f"curl -s --noproxy '*' -X PUT {' '.join(parts)} {url}", folder))


def test_upload_moves_only_the_files_that_are_used(server, tmp_path):
    write_files(tmp_path, {"outside/config.json": "private"})
    folder = write_files(tmp_path / "mini", EXPORT | {"onnx/tokenizer_config.json": '{"a": 1}'})
    done = onnxd("upload", folder, server=server)
    assert "onnx/model_quantized.onnx" in done.stderr and "onnxd.json" in done.stderr
    assert set(stored(server, "mini")) == STORED
    assert stored(server, "mini")["tokenizer_config.json"] == b'{"a": 1}'
    assert factor_of(server, "mini") == (1, 2)
    (folder / "tokenizer.json").unlink()
    onnxd("upload", folder, server=server)
    assert "vocab.txt" in stored(server, "mini", 2)


@pytest.mark.parametrize(("file", "factor"), [(None, 2), ("onnx/model_quantized.onnx", 3)])
def test_every_way_in_takes_the_same_graph(start, tmp_path, file, factor):
    files = EXPORT | ({"onnxd.json": json.dumps({"file": file})} if file else {})
    folder = write_files(tmp_path / "export", files)
    write_files(tmp_path / "store" / "copied", files)
    write_files(tmp_path / "store" / "versioned" / "1", files)
    server = start()
    onnxd("upload", folder, "--name=cli", server=server)
    assert send_as_is(server, "rest", folder)["version"] == 1
    assert shell("sha256sum -c .onnxd-sha256", server.repository / "rest/1")
    names = ["cli", "copied", "rest", "versioned"]
    for running in (server, start()):
        assert [(m.name, m.state) for m in running.models()] == [(n, "READY") for n in names]
        assert {factor_of(running, name) for name in names} == {(1, factor)}

    alone = start(repository=folder)
    assert [m.name for m in alone.models()] == ["export"]
    assert factor_of(alone, "export") == (1, factor)
    assert "models" not in json.loads(onnxd("check", folder, "--json").stdout)
    onnxd("bench", folder, "--runs=1")
    np.save(tmp_path / "input_0.npy", np.ones((1, 3), np.float32))
    onnxd("run", folder, "--input-dir", tmp_path, "--output-dir", tmp_path / "out")
    assert np.load(tmp_path / "out/output_0.npy").tolist() == [[factor] * 3]


@pytest.mark.parametrize(
    ("graphs", "words"),
    [
        (["onnx/model_fp16.onnx", "onnx/model_q4.onnx"], "does not guess"),
        (["onnx/model_quantized.onnx"], "does not guess"),
        (["encoder_model.onnx", "decoder_model.onnx"], "-with-past"),
    ],
)
def test_no_graph_is_guessed(start, tmp_path, graphs, words):
    folder = write_files(tmp_path / "store" / "m", TASK_FILES | dict.fromkeys(graphs, scale(5)))
    server = start("--repository-poll-secs=0.05")
    for message in (
        onnxd("check", folder, code=1).stdout,
        onnxd("upload", folder, server=server, code=2).stderr,
        onnxd("bench", folder, code=2).stderr,
        send_as_is(server, "other", folder)["error"],
        server.models("m")[0].findings[0].message,
    ):
        assert all(word in message for word in [words, "--set file=", *graphs]), message
    onnxd("upload", folder, "--name=chosen", f"--set=file={graphs[0]}", server=server)
    assert factor_of(server, "chosen") == (1, 5)
    write_files(folder, {"onnxd.json": json.dumps({"file": graphs[0]})})
    wait_until(lambda: server.models("m")[0].state == "READY")
    write_files(folder, {"onnxd.json": '{"file": "typo.onnx"}'})
    wait_until(lambda: "typo.onnx" in server.log)
    assert factor_of(server, "m") == (1, 5)


def test_set_merges_into_the_upload_and_leaves_the_folder_alone(server, tmp_path):
    settings = '\ufeff{"max_tokens": 9, "truncate": true, "token_ids": true, "task": "none"}\r\n'
    folder = write_files(tmp_path / "set", {"net.onnx": scale(), "onnxd.json": settings})
    before = snapshot(folder)
    typed = ["normalize=False", "columns=a, b c,é", "prompt=query: ", "max_tokens=12"]
    typed += ["pooling=cls", "token_ids=null"]
    onnxd("upload", folder, *(word for each in typed for word in ("--set", each)), server=server)
    assert json.loads(stored(server, "set")["onnxd.json"]) == {
        "columns": ["a", "b c", "é"],
        "max_tokens": 12,
        "normalize": False,
        "pooling": ["cls"],
        "prompt": "query: ",
        "task": "none",
        "truncate": True,
    }
    assert snapshot(folder) == before
    typed = ['--set=columns=["a,b", "1", "c"]', '--set=prompt="7"', "--set=task=none"]
    onnxd("upload", folder / "net.onnx", *typed, server=server)
    wanted = {"columns": ["a,b", "1", "c"], "prompt": "7", "task": "none"}
    assert json.loads(stored(server, "net")["onnxd.json"]) == wanted


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("normalise=false", "no such setting"),
        ("normalize=maybe", "true or false"),
        ("normalize", "KEY=VALUE"),
        ("max_tokens=0", "1 or more"),
        ("pooling=average", "mean"),
        ("columns=a,,b", "empty name"),
        ("prompt=\udcff", "UTF-8"),
        ("file=../model.onnx", '".."'),
        ("file=model_fp16.onnx", "onnx/model_quantized.onnx"),
    ],
)
def test_a_wrong_setting_moves_nothing(server, tmp_path, typed, words):
    folder = write_files(tmp_path / "wrong", EXPORT)
    assert words in onnxd("upload", folder, "--set", typed, server=server, code=2).stderr
    assert not (server.repository / "wrong").exists()


def test_a_cache_snapshot_works_but_no_other_link_leaves_the_folder(server, tmp_path):
    cache = tmp_path / "models--org--cached"
    folder = cache / "snapshots" / ("a" * 40)
    for path, data in snapshot(write_files(tmp_path / "plain", EXPORT)).items():
        if data:
            blob = f"blobs/{hashlib.sha256(data).hexdigest()}"
            write_files(cache, {blob: data})
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).symlink_to(os.path.relpath(cache / blob, (folder / path).parent))
    onnxd("check", folder)
    # Newer caches move large files on to a store that their repositories share.
    write_files(tmp_path, {"blobs/.huggingface-shared-blobs": "1"})
    for prefix, path in (("ab", "onnx/model.onnx"), ("cd", "onnx/model.onnx_data")):
        own = (folder / path).resolve()
        write_files(tmp_path, {f"blobs/{prefix}/{own.name}": own.read_bytes()})
        own.unlink()
        own.symlink_to(f"../../blobs/{prefix}/{own.name}")
    onnxd("check", folder)
    onnxd("upload", folder, server=server)
    assert set(stored(server, "cached")) == STORED and factor_of(server, "cached") == (1, 2)

    write_files(tmp_path, {"private": "{}"})
    (folder / "special_tokens_map.json").symlink_to(tmp_path / "private")
    assert "leaves the model's folder" in onnxd("upload", folder, server=server, code=2).stderr
    shell(f"cp -r {folder} {tmp_path}/moved")
    assert "cp -rL" in onnxd("check", tmp_path / "moved", code=1).stdout


@pytest.mark.parametrize("file", ["onnx/model.onnx", "onnx/model.onnx_data", "onnxd.json"])
def test_a_git_lfs_pointer_is_named(server, tmp_path, file):
    folder = write_files(tmp_path / "clone", EXPORT | {file: LFS_POINTER})
    assert "git lfs pull" in onnxd("check", folder, code=1).stdout
    assert "git lfs pull" in onnxd("check", folder, server=server, code=1).stdout


def test_a_graph_named_by_path_brings_task_files_only_from_its_own_export(server, tmp_path):
    folder = write_files(tmp_path / "repo", EXPORT | {"resnet.onnx": scale(7)})
    onnxd("upload", folder / "onnx/model_quantized.onnx", "--name=variant", server=server)
    assert set(stored(server, "variant")) == {"model.onnx", *TASK_FILES}
    assert factor_of(server, "variant") == (1, 3)
    onnxd("upload", folder / "resnet.onnx", server=server)
    assert set(stored(server, "resnet")) == {"model.onnx"}

    write_files(folder, {"onnxd.json": '{"task": "guess"}'})
    assert "guess" in onnxd("check", folder / "onnx/model_quantized.onnx", code=1).stdout
    onnxd("check", folder / "resnet.onnx")
    app = write_files(tmp_path / "app", {"model.onnx": scale(), "config.json": '{"key": "secret"}'})
    onnxd("upload", app / "model.onnx", server=server)
    assert set(stored(server, "app")) == {"model.onnx"}


def test_an_upload_does_not_inherit_from_an_export_that_was_copied_in(start, tmp_path):
    write_files(tmp_path / "store" / "m", EXPORT | {"onnxd.json": '{"task": "guess"}'})
    server = start()
    version = server.add("m", scale(9))
    assert factor_of(server, "m") == (version, 9) == (2, 9)


def test_a_repository_stays_one_beside_stray_task_files(start, tmp_path):
    files = {"a.onnx": scale(1), "b.onnx": scale(2), "onnx/model.onnx": scale(3)}
    root = write_files(
        tmp_path / "store", files | {"c/1/model.onnx": scale(4), "tokenizer.json": ""}
    )
    server = start()
    assert [factor_of(server, name)[1] for name in ("a", "b", "onnx", "c")] == [1, 2, 3, 4]
    assert len(json.loads(onnxd("check", root, "--json").stdout)["models"]) == 4
    assert call(server, "GET", "/v2/health/ready").status == 200
