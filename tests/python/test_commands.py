"""onnxd.check, onnxd.serve and onnxd.upload."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxd
from tests.support import engine

NEG = engine.text_model("g (float[N] x) => (float[N] y) { y = Neg(x) }")
ABS = engine.text_model("g (float[N] x) => (float[N] y) { y = Abs(x) }")
BROKEN = engine.text_model("g (float x) => (float y, float z) { y = Nope(x)  z = Neg(absent) }")
BROKEN_PATHS = ["graph.node[0]", "graph.node[1]"]


def saved(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def fetch(url, body=None):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body) as reply:
        return reply.read().decode()


def infer(server, name):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [2]}]}
    reply = fetch(f"{server.url}/v2/models/{name}/infer", json.dumps(body).encode())
    return json.loads(reply)["outputs"][0]["data"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_check_takes_a_file_a_folder_a_repository_and_bytes(tmp_path):
    path = saved(BROKEN, tmp_path / "broken/1/model.onnx")
    for model in path, str(path.parent), tmp_path, path.read_bytes():
        report = onnxd.check(model)
        assert not report and report.verdict == "rejected"
        assert [finding.path for finding in report.findings] == BROKEN_PATHS
        assert "Nope" in str(report)
    report = onnxd.check(NEG.SerializeToString())
    assert report.ok and report.findings == [] and report.summary["operators"] == {"Neg": 1}


def test_check_and_a_session_find_the_same():
    with pytest.raises(onnxd.ModelError) as raised:
        onnxd.InferenceSession(BROKEN.SerializeToString())
    assert onnxd.check(BROKEN.SerializeToString()).findings == raised.value.findings


def test_wrong_calls_of_check(tmp_path):
    with pytest.raises(FileNotFoundError):
        onnxd.check(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="holds no model"):
        onnxd.check(tmp_path)
    with pytest.raises(ValueError, match="--nope"):
        onnxd.check(b"", nope=1)


def test_a_server_takes_uploads_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXD_INFERENCE_TOKEN", "meant-for-another-server")
    with onnxd.serve(threads=1) as server:
        first = server.upload(saved(NEG, tmp_path / "sign.onnx"))
        assert (first.name, first.version, infer(server, "sign")) == ("sign", 1, [-2])
        folder = saved(ABS, tmp_path / "folder/model.onnx").parent
        second = onnxd.upload(folder, "sign", server=server.grpc_address)
        assert (second.version, second.unchanged, infer(server, "sign")) == (2, False, [2])
        assert server.upload(ABS.SerializeToString(), "sign").unchanged
        assert server.upload(NEG.SerializeToString(), "sign", canary=10).version == 3
        server.upload(NEG.SerializeToString(), "set", settings={"precision": "bf16"})
        assert "bf16" in next(Path(server.repository, "set").rglob("onnxd.json")).read_text()
        server.upload(NEG.SerializeToString(), "np", settings={"max_tokens": np.int64(4)})
        stored = next(Path(server.repository, "np").rglob("onnxd.json")).read_text()
        assert json.loads(stored)["max_tokens"] == 4
        with pytest.raises(onnxd.ModelError) as raised:
            server.upload(BROKEN.SerializeToString(), "set")
        assert [finding.path for finding in raised.value.findings] == BROKEN_PATHS
        with pytest.raises(ValueError, match="needs a name"):
            server.upload(NEG.SerializeToString())
        assert 'model="sign"' in fetch(server.metrics_url)
    assert not is_running(server.pid) and not Path(server.repository).exists()
    assert "sign" in server.log
    with pytest.raises(onnxd.ServerError, match="stopped"):
        server.upload(NEG.SerializeToString(), "sign")


def test_a_server_outlives_the_last_reference_to_it():
    script = """
import gc, os, onnxd
pid = onnxd.serve().pid
gc.collect()
os.kill(pid, 0)
print(pid)
"""
    env = os.environ | {"PYTHONPATH": str(engine.BUILD / "python")}
    assert not is_running(int(subprocess.check_output([sys.executable, "-c", script], env=env)))


def test_bytes_are_not_taken_for_a_repository():
    with pytest.raises(TypeError, match="upload"):
        onnxd.serve(NEG.SerializeToString())


def test_a_given_file_is_served_at_once_and_kept(tmp_path):
    path = saved(NEG, tmp_path / "neg.onnx")
    with onnxd.serve(path) as server:
        assert infer(server, "neg") == [-2]
    assert path.exists()


def test_an_upload_shows_the_servers_token(tmp_path):
    token = tmp_path / "token"
    token.write_text("a-token-of-some-length")
    with onnxd.serve(admin_token_file=token) as server:
        assert server.upload(NEG.SerializeToString(), "neg").version == 1
        with pytest.raises(onnxd.ServerError, match="token"):
            onnxd.upload(NEG.SerializeToString(), "neg", server=server.grpc_address)


def test_a_failure_to_start_shows_the_log(tmp_path):
    with pytest.raises(onnxd.ServerError, match="Nope"):
        onnxd.serve(saved(BROKEN, tmp_path / "broken.onnx"))
    with pytest.raises(onnxd.ServerError, match="--no-such-flag"):
        onnxd.serve(no_such_flag=1)


def test_a_server_that_died_is_reported():
    with pytest.raises(onnxd.ServerError, match="ended with -9"), onnxd.serve() as server:
        os.kill(server.pid, signal.SIGKILL)
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)


@pytest.mark.parametrize("end", ["sys.exit()", "os.kill(os.getpid(), 9)"])
def test_a_server_lives_as_long_as_its_process(end):
    """Neither the thread that started it nor a forked child decides that."""
    script = f"""
import os, sys, onnxd
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool:
    server = pool.submit(onnxd.serve).result()
if os.fork() == 0:
    sys.exit()
os.wait()
server.upload({NEG.SerializeToString()!r}, "neg")
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(server.pid, server.repository, flush=True)
{end}
"""
    env = os.environ | {"PYTHONPATH": str(engine.BUILD / "python")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=env, **pipes) as process:
        pid, repository = process.stdout.readline().split()
        wait_until(lambda: not is_running(pid) and not Path(repository).exists())
