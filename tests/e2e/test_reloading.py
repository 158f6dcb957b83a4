"""What is served follows the files that it uses, and outlasts a repository that is out of reach."""

import os
import shutil

import numpy as np
import onnx
import pytest

from tests.e2e.rest_client import call, factor_of, write_files
from tests.e2e.serving_models import scale
from tests.support.server import wait_until

FAST_POLL = "--repository-poll-secs=0.02"


def with_external_factor(location):
    model = scale(0)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model


def weights(factor):
    return np.float32(factor).tobytes()


def loads(server, name):
    return server.log.count(f'model "{name}" version 1 is ready')


def wait_for_a_poll(server):
    """Polls go by name, so once "~N" is served, a whole one has seen the other models."""
    name = f"~{len(list(server.repository.glob('~*')))}"
    write_files(server.repository, {f"{name}/1/model.onnx": scale()})
    wait_until(lambda: loads(server, name) > 0)


def expect_trouble(server, words):
    wait_until(lambda: words in server.log)
    assert factor_of(server, "m") == (1, 2) and server.client.is_server_ready()


def test_a_repository_that_is_out_of_reach_unloads_nothing(start, tmp_path):
    root = write_files(tmp_path / "store", {"m/1/model.onnx": scale(2)})
    server = start(FAST_POLL, "--strict-readiness")
    root.rename(tmp_path / "away")
    expect_trouble(server, "out of reach")
    call(server, "GET", "/v2/models/m/versions/2").assert_error(503, "out of reach")

    # A volume that is unmounted leaves its empty mount point, which must take no upload.
    root.mkdir()
    wait_until(lambda: "mounted" in server.models("m")[0].reason)
    call(server, "PUT", "/onnxd/v1/models/m", scale(3)).assert_error(503, "mounted")
    assert factor_of(server, "m") == (1, 2) and not os.listdir(root)

    (tmp_path / "away").rename(root)
    wait_until(lambda: not server.models("m")[0].reason)
    shutil.rmtree(root / "m")
    wait_until(lambda: server.models() == [])


@pytest.mark.parametrize("loop", [False, True], ids=["dangling", "loop"])
@pytest.mark.parametrize(("link", "file"), [("m/1", "model.onnx"), ("m", "1/model.onnx")])
def test_a_link_whose_target_is_away_is_no_deletion(start, tmp_path, link, file, loop):
    volume = write_files(tmp_path / "volume", {file: scale(2)})
    (tmp_path / "store" / link).parent.mkdir(parents=True)
    (tmp_path / "store" / link).symlink_to(volume)
    server = start(FAST_POLL)
    volume.rename(tmp_path / "away")
    if loop:
        volume.symlink_to(volume)
    wait_for_a_poll(server)
    assert factor_of(server, "m") == (1, 2)
    (tmp_path / "store" / link).unlink()
    wait_until(lambda: not any(model.name == "m" for model in server.models()))


def test_a_version_is_reloaded_when_a_file_that_it_uses_changes_and_only_then(start, tmp_path):
    files = {"1/model.onnx": with_external_factor("a/b/c/d/.w"), "1/a/b/c/d/.w": weights(2)}
    files |= {"config.pbtxt": 'output { name: "y" label_filename: "l/en" }', "l/en": "ant"}
    folder = write_files(tmp_path / "store/m", files)
    server = start(FAST_POLL)
    factor_of(server, "m")
    write_files(folder, {"sync.log": "x", "1/README.md": "x", "1/a/notes": "x", "l/de": "x"})
    (folder / "1/model.onnx").chmod(0o444)
    os.link(folder / "config.pbtxt", tmp_path / "backup")
    wait_for_a_poll(server)
    assert loads(server, "m") == 1

    # The same size and the same time, as `cp -p` can leave them.
    data = folder / "1/a/b/c/d/.w"
    before = data.stat()
    with data.open("r+b") as file:
        file.write(weights(3))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    wait_until(lambda: factor_of(server, "m") == (1, 3))
    for name, content in [("l/en", "bee"), ("1/config.pbtxt", "max_batch_size: 7")]:
        wait_for_a_poll(server)
        count = loads(server, "m")
        write_files(folder, {name: content})
        wait_until(lambda count=count: loads(server, "m") > count)

    # The statistics are the version's, and not those of its latest load.
    answered = server.metric("nv_inference_request_success", model="m")
    server.client.unload_model("m")
    server.client.load_model("m")
    assert server.metric("nv_inference_request_success", model="m") == answered >= 2


def test_an_upload_is_loaded_once(start):
    server = start(FAST_POLL)
    server.add("m", with_external_factor("w.bin"), {"w.bin": weights(2), "config.pbtxt": ""})
    wait_for_a_poll(server)
    assert loads(server, "m") == 1


@pytest.mark.parametrize(
    ("first", "late"),
    [
        ({"m.onnx": with_external_factor("w.bin")}, {"w.bin": weights(2)}),
        ({"m/1/notes.txt": ""}, {"m/1/any-name.onnx": scale(2)}),
    ],
    ids=["data", "model"],
)
def test_a_file_that_arrives_late_is_found(start, tmp_path, first, late):
    write_files(tmp_path / "store", first)
    server = start(FAST_POLL)
    assert not server.client.is_model_ready("m")
    write_files(server.repository, late)
    wait_until(lambda: server.client.is_model_ready("m"))
    assert factor_of(server, "m") == (1, 2)


def test_the_highest_version_that_loads_serves_however_many_above_it_fail(start, tmp_path):
    broken = {f"m/{version}/model.onnx": "garbage" for version in range(2, 9)}
    write_files(tmp_path / "store", {"m/1/model.onnx": scale(2), **broken})
    assert factor_of(start(), "m") == (1, 2)


def test_loose_files_are_found_whatever_their_neighbours_are_called(start, tmp_path):
    factors = {"a.onnx": 1, "a.P.onnx": 2, "a.onnx.onnx": 3, "b.ONNX": 4, "b.Q.Onnx": 5}
    write_files(tmp_path / "store", {name: scale(factor) for name, factor in factors.items()})
    server = start()
    assert {name: factor_of(server, name[:-5])[1] for name in factors} == factors
