"""What the store promises: its format, version numbers, samples, retention, limits and paths."""

import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.e2e.rest_client import call, connect, factor_of, onnxd, shell, snapshot, write_files
from tests.e2e.serving_models import refused, scale
from tests.support.engine import text_model
from tests.support.server import wait_until

# One store for each format, as the release that brought it wrote it. They are never changed.
FIXTURES = Path(__file__).parent / "stores"
X = np.array([[1, 2, 3]], np.float32)


def versions(server, name):
    return [model.version for model in server.models(name)]


def sample(x, y, number=0):
    files = {"input_0.pb": x, "output_0.pb": y}
    return {
        f"test_data_set_{number}/{name}": numpy_helper.from_array(array).SerializeToString()
        for name, array in files.items()
    }


def with_external_factor(location):
    model = scale(6)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model


def test_opens_a_store_of_format_1(start, tmp_path):
    shutil.copytree(FIXTURES / "format_1", tmp_path / "store")
    server = start()
    assert snapshot(server.repository) == snapshot(FIXTURES / "format_1")
    assert factor_of(server, "pinned") == (2, 3) and versions(server, "pinned") == [1, 2, 3]
    assert factor_of(server, "Full-Set") == (1, 6)
    assert (
        "6.000000:0:ant"
        in onnxd("infer", "Full-Set", "[1,0,0]", "--output=y", "--top=1", server=server).stdout
    )
    assert server.add("pinned", scale(9)) == 5 and server.add("deleted", scale(9)) == 3


def test_holds_the_uploaded_bytes_in_tritons_layout(start):
    server = start()
    model, weights = with_external_factor("data/w.bin").SerializeToString(), np.float32(6).tobytes()
    assert (
        server.upload("m", model, {"./data//w.bin": weights}).sha256
        == hashlib.sha256(model).hexdigest()
    )
    files = {path: content for path, content in snapshot(server.repository).items() if content}
    assert files.pop("m/1/.onnxd-sha256")
    assert files == {
        ".onnxd/format": b"1\n",
        ".onnxd/models/m": b"highest 1\npin 0\n",
        "m/1/model.onnx": model,
        "m/1/data/w.bin": weights,
    }
    assert shell("sha256sum -c .onnxd-sha256", server.repository / "m/1").count("OK") == 2


def test_a_store_from_a_newer_release_is_refused_untouched(start, tmp_path):
    files = {".onnxd/format": "2\n", ".onnxd-trash-1/x": "", "m/1/model.onnx": scale()}
    before = snapshot(write_files(tmp_path / "store", files))
    with pytest.raises(RuntimeError, match="format 2, from a newer release"):
        start()
    assert snapshot(tmp_path / "store") == before


def test_numbers_are_never_reused_and_only_the_active_content_is_unchanged(start):
    server = start()
    assert [server.add("m", scale(factor)) for factor in (1, 2, 2, 1)] == [1, 2, 2, 3]
    assert server.add("m", scale(1), {"config.pbtxt": "max_batch_size: 2"}) == 4
    server.delete("m", 4)
    assert server.add("m", scale(5)) == 5
    write_files(server.repository, {"m/20/model.onnx": scale(20)})
    assert server.delete("m") == [1, 2, 3, 5, 20]
    server.stop()
    assert start().add("m", scale(1)) == 21


def test_a_pin_lasts_until_a_new_version_and_takes_its_config_along(start):
    first = start()
    for size in (1, 2):
        first.add("m", scale(size), {"config.pbtxt": f"max_batch_size: {size}"})
    first.call("RollbackModel", name="m")
    first.kill()
    server = start()
    assert server.client.get_model_config("m").config.max_batch_size == 1
    assert server.upload("m", scale(1), {"config.pbtxt": "max_batch_size: 1"}).unchanged
    assert server.upload("m", b"junk").version == 0 and factor_of(server, "m") == (1, 1)
    assert server.add("m", scale(2)) == 3 and factor_of(server, "m") == (3, 2)
    server.call("RollbackModel", name="m", version=2)
    server.delete("m", 2)
    assert factor_of(server, "m") == (3, 2)


def test_concurrent_uploads_to_replicas_all_get_distinct_versions(start):
    replicas = [start("--repository-poll-secs=0.05") for _ in range(2)]
    with ThreadPoolExecutor(8) as pool:
        given = list(pool.map(lambda i: replicas[i % 2].add("m", scale(i)), range(24)))
    assert sorted(given) == list(range(1, 25))
    for factor, version in enumerate(given):
        stored = replicas[0].repository / "m" / str(version) / "model.onnx"
        assert stored.read_bytes() == scale(factor).SerializeToString()
    wait_until(lambda: all(factor_of(each, "m") == (24, given.index(24)) for each in replicas))
    replicas[0].call("RollbackModel", name="m")
    wait_until(lambda: factor_of(replicas[1], "m")[0] == 23)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("w.bin", np.float32(7).tobytes()),
        ("w.bin", None),
        ("model.onnx", scale(7)),
        (".onnxd-sha256", b""),
    ],
    ids=["changed", "missing", "replaced", "record"],
)
def test_a_damaged_file_is_named_and_never_served_or_deleted(start, file, damage):
    model, weights = with_external_factor("w.bin"), {"w.bin": np.float32(6).tobytes()}
    first = start()
    first.add("m", model, weights)
    first.kill()
    folder = first.repository / "m" / "1"
    (folder / file).unlink()
    write_files(folder, {} if damage is None else {file: damage})
    before = snapshot(folder)
    server = start("--keep-versions=1")
    (finding,) = server.models("m")[0].findings
    assert (finding.code, finding.place) == ("store-file-damaged", f'file "{file}"')
    call(server, "GET", "/v2/models/m").assert_error(404, file)
    assert server.add("m", model, weights) == 2
    with refused("FAILED_PRECONDITION", file):
        server.call("RollbackModel", name="m")
    assert factor_of(server, "m") == (2, 6) and snapshot(folder) == before


@pytest.mark.parametrize("damaged", ["file", "manifest", "attribute"])
def test_the_quick_checksum_hides_no_damage_and_invents_none(start, damaged):
    first = start()
    first.add("m", with_external_factor("w.bin"), {"w.bin": np.float32(6).tobytes()})
    first.kill()
    file, manifest = (first.repository / "m/1" / name for name in ("w.bin", ".onnxd-sha256"))
    try:
        os.setxattr(manifest, "user.probe", b"")
    except OSError:
        pytest.skip("the file system has no extended attributes")
    sha256, checksum = os.getxattr(file, "user.onnxd.gmac").decode().split()
    if damaged == "file":
        file.write_bytes(np.float32(7).tobytes())
    elif damaged == "manifest":
        manifest.write_text(manifest.read_text().replace(sha256, "0" * 64))
    else:
        os.setxattr(file, "user.onnxd.gmac", f"{sha256} {checksum[::-1]}".encode())
    codes = [finding.code for finding in start().models("m")[0].findings]
    assert codes == ([] if damaged == "attribute" else ["store-file-damaged"])


def test_a_damaged_newest_version_leaves_the_one_before_serving(start):
    first = start()
    for factor in (1, 2):
        first.add("m", scale(factor))
    write_files(first.repository, {"m/2/model.onnx": "garbage"})
    assert factor_of(start(), "m") == (1, 1)


def test_leftovers_are_cleaned_but_not_another_replicas_upload(start, tmp_path):
    body = scale(4).SerializeToString()
    head = (
        b"PUT /onnxd/v1/models/m HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        % len(body)
    )
    living, dying = start(), start()
    with connect(living) as finished, connect(dying) as cut:
        for connection in (finished, cut):
            connection.sendall(head + body[:9])
        wait_until(
            lambda: len(list(living.repository.glob(".onnxd-staging-*/files/model.onnx"))) == 2
        )
        dying.kill()
        start()
        assert len(os.listdir(living.repository)) == 1
        finished.sendall(body[9:])
        assert finished.recv(12) == b"HTTP/1.1 200"
    assert sorted(os.listdir(living.repository)) == [".onnxd", "m"]


def test_samples_gate_an_upload(server):
    assert server.add("gated", scale(2), sample(X, X * 2.0001)) == 1
    for files, code, words in [
        (
            {**sample(X, X * 3), **sample(X, X * 2, 1)},
            "sample-mismatch",
            "expected 6 but the model gives 9",
        ),
        (sample(X, X[0] * 3), "sample-mismatch", "expected float32[3]"),
        (sample(X, X * np.nan), "sample-mismatch", "nan"),
        (sample(X.astype(np.int64), X), "sample-failed", "int64"),
        ({"test_data_set_0/input_0.pb": b"\xff"}, "sample-failed", "input_0.pb"),
    ]:
        for report in (
            server.upload("gated", scale(3), files).report,
            server.check(scale(3), files),
        ):
            (finding,) = report.findings
            assert finding.code == code and words in finding.message
    assert factor_of(server, "gated") == (1, 2) and versions(server, "gated") == [1]


def test_failing_on_made_up_inputs_does_not_refuse_a_model(server):
    server.add(
        "picky", text_model("g (float[N] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }")
    )
    assert server.infer("picky", {"x": X[0], "s": np.array([3, 1])})["y"].shape == (3, 1)


def test_an_uploaded_model_finds_its_file_to_override_an_initializer(server):
    graph = "g (float[N,3] x, float[1] k) => (float[N,3] y) { y = Mul(x, k) }"
    server.add("default", text_model(graph, initializers={"k": np.float32([2])}))
    assert server.infer("default", {"x": X, "k": np.float32([5])})["y"].tolist() == [[5, 10, 15]]


def test_retention_removes_only_old_uploads(start, tmp_path):
    write_files(tmp_path / "store", {"m/1/model.onnx": scale(0)})
    server = start("--keep-versions=2")
    for factor in range(1, 5):
        server.add("m", scale(factor))
    assert versions(server, "m") == [1, 4, 5]


def test_upload_limits_name_their_setting(start):
    size = scale().ByteSize()
    server = start(f"--max-upload-bytes={size + 1}", "--max-upload-files=2", "--max-uploads=1")
    server.add("m", scale(), {"a": b"1"})
    for files, flag in [
        ({"a": b"12"}, "--max-upload-bytes"),
        ({"a": b"", "b": b""}, "--max-upload-files"),
    ]:
        wait_until(lambda: not list(server.repository.glob(".onnxd-*")))
        with refused("RESOURCE_EXHAUSTED", flag):
            server.upload("m", scale(), files)
    wait_until(lambda: not list(server.repository.glob(".onnxd-*")))
    with connect(server) as held:
        held.sendall(
            b"PUT /onnxd/v1/check HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
        )
        wait_until(lambda: list(server.repository.glob(".onnxd-*")))
        with refused("RESOURCE_EXHAUSTED", "--max-uploads"):
            server.upload("m", scale())


@pytest.mark.parametrize(
    "name",
    ["Mixed Case", "mixed case", "名前-é", "x" * 255, "1", "a..b", "100%"],
    ids=lambda n: n[:9],
)
def test_names_are_kept_as_they_are(server, name):
    assert server.add(name, scale(len(name))) == 1
    assert factor_of(server, quote(name)) == (1, len(name))
    assert (server.repository / name / "1").is_dir()


def test_no_name_or_path_leaves_the_store(start, tmp_path):
    outside = write_files(tmp_path / "outside", {"1/model.onnx": scale(), "w.bin": bytes(4)})
    server = start()
    server.add("m", scale())
    (server.repository / "link").symlink_to(outside)
    before = snapshot(tmp_path)
    for name in [
        "..",
        ".",
        "../outside",
        str(outside),
        "m/1",
        "..\\outside",
        ".onnxd",
        "a\0b",
        "a\nb",
        "x" * 256,
    ]:
        for change in ("DeleteModel", "RollbackModel"):
            with refused("INVALID_ARGUMENT", "model name"):
                server.call(change, name=name)
        with refused("INVALID_ARGUMENT", "model name"):
            server.upload(name, scale())
        encoded = quote(name, safe="").replace(".", "%2e")
        for method in ("PUT", "DELETE"):
            call(server, method, f"/onnxd/v1/models/{encoded}", scale()).assert_error(
                400, "model name"
            )
        call(server, "POST", f"/v2/repository/models/{encoded}/load").assert_error(
            400, "model name"
        )
        assert call(server, "GET", f"/v2/models/{encoded}").status == 404
    for path in [
        "../x",
        "a/../../x",
        str(outside / "x"),
        "a\\..\\x",
        ".onnxd-sha256",
        "a\nb",
        "model.onnx/x",
        "./model.onnx",
    ]:
        with refused("INVALID_ARGUMENT", "file"):
            server.upload("m", scale(3), {path: b"x"})
    for location in (str(outside / "w.bin"), "../../../outside/w.bin", "../../link/w.bin"):
        assert server.upload("m", with_external_factor(location)).report.verdict == "rejected"
    for change in (lambda: server.upload("link", scale(3)), lambda: server.delete("link", 1)):
        with refused("FAILED_PRECONDITION", "link"):
            change()
    wait_until(lambda: snapshot(tmp_path) == before)
    server.delete("link")
    assert (outside / "1" / "model.onnx").exists()


def test_a_read_only_store_serves_and_says_why_it_takes_no_upload(start, tmp_path):
    root = write_files(tmp_path / "store", {"m/1/model.onnx": scale(2)})
    root.chmod(0o555)
    # Root ignores permissions unless it gives up that right.
    launcher = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    if launcher and subprocess.run([*launcher, "test", "!", "-w", root]).returncode != 0:
        pytest.skip("root cannot give up its right to write here")
    server = start(launcher=launcher)
    assert factor_of(server, "m") == (1, 2) and server.check(scale()).verdict == "runs"
    with refused("FAILED_PRECONDITION", "read-only"):
        server.upload("m", scale(3))


def test_paths_may_be_relative(start, tmp_path):
    server = start(repository=Path("new/store"), launcher=["env", "-C", str(tmp_path)])
    assert server.add("m", scale()) == 1 and (tmp_path / "new/store/m/1/model.onnx").exists()
