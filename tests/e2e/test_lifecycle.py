"""Starting, settings, keeping models, counting calls, and stopping."""

import json
import re
import shlex
import signal
import subprocess
import tomllib
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.serving_models import (
    count_request,
    counter,
    occupied,
    refused,
    scale,
    send,
    wait_for_queue,
)
from tests.support.server import ONNXD, request, wait_until

ROOT = Path(__file__).parents[2]
X = {"x": np.ones((1, 3), np.float32)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_upload_is_served_after_a_restart(start):
    first = start()
    first.add("m", scale(3))
    assert first.stop() == 0
    assert start().infer("m", X)["y"].tolist() == [[3, 3, 3]]


def test_refused_and_broken_uploads_and_checks_leave_the_store_as_it_was(start):
    server = start("--max-uploads=1")
    server.add("m", scale(3))
    before = contents(server.repository)
    assert server.upload("m", b"not a model").report.verdict == "rejected"
    assert server.upload("other", b"not a model").report.verdict == "rejected"
    assert server.check(scale(4)).verdict == "runs"

    whole = request("UploadModel", name="m", chunk={"data": scale(5).SerializeToString()})

    def never_ends():
        yield whole
        wait_until(lambda: contents(server.repository) != before)
        raise InterruptedError

    with pytest.raises(grpc.RpcError):
        server.rpc("UploadModel")(never_ends())
    wait_until(lambda: not any(server.repository.glob(".onnxd-staging-*")))
    assert contents(server.repository) == before
    assert server.infer("m", X)["y"].tolist() == [[3, 3, 3]]


def test_a_model_answers_after_its_file_is_overwritten(start):
    server = start()
    server.add("m", scale(3))
    stored = server.repository / "m" / "1" / "model.onnx"
    stored.chmod(0o644)
    stored.write_bytes(b"garbage")
    assert server.infer("m", {"x": np.ones((7, 3), np.float32)})["y"].sum() == 63


def test_versions_are_listed_rolled_back_and_deleted(start):
    server = start()
    assert [server.add("m", scale(factor)) for factor in (3, 4, 4)] == [1, 2, 2]
    assert server.call("RollbackModel", name="m").version == 1
    assert [(m.version, m.active, m.pinned) for m in server.models("m")] == [
        (1, True, True),
        (2, False, False),
    ]
    assert server.infer("m", X)["y"][0, 0] == 3
    assert server.call("RollbackModel", name="m", unpin=True).version == 2
    assert server.delete("m") == [1, 2]
    with refused("NOT_FOUND"):
        server.infer("m", X)


def test_the_repository_calls(start):
    server = start("--model-control-mode=explicit")
    client = server.client
    server.add("m", scale(3))
    client.unload_model("m")
    assert not client.is_model_ready("m")
    [entry] = client.get_model_repository_index().models
    assert (entry.name, entry.state, entry.reason) == ("m", "UNAVAILABLE", "unloaded")
    assert not server.call("RepositoryIndex", ready=True).models
    # KServe's clients put the name in the first field.
    assert server.call("RepositoryModelLoad", repository_name="m").is_loaded
    assert server.infer("m", X)["y"][0, 0] == 3
    files = {"file:1/model.onnx": scale(7).SerializeToString()}
    client.load_model("sent", config='{"backend": "onnxruntime"}', files=files)
    assert server.infer("sent", X)["y"][0, 0] == 7
    with refused("NOT_FOUND", "absent"):
        client.load_model("absent")


def test_a_replica_looks_at_once_for_a_model_that_it_lacks(start):
    one, other = start(), start("--repository-poll-secs=3600")
    one.add("m", scale(3))
    assert other.infer("m", X)["y"][0, 0] == 3


def test_metrics_and_statistics_count_the_calls_just_made(start):
    server = start()
    server.add("m", scale())
    server.upload("m", b"not a model")
    for _ in range(3):
        server.infer("m", {"x": np.ones((2, 3), np.float32)})
    with refused("INVALID_ARGUMENT"):
        server.infer("m", {"z": X["x"]})
    with refused("NOT_FOUND"):
        server.infer("invented", X)

    assert server.metric("onnxd_requests_total", model="m", version=1, outcome="ok") == 3
    assert server.metric("onnxd_requests_total", model="m", outcome="invalid") == 1
    assert server.metric("onnxd_requests_total", model="", outcome="not_found") == 1
    assert "invented" not in server.metrics_text()
    for histogram in ("queue", "compute", "request"):
        assert server.metric(f"onnxd_{histogram}_duration_seconds_count", model="m") == 3
    assert server.metric("onnxd_loaded_models") == 1
    assert [server.metric("onnxd_uploads_total", outcome=o) for o in ("stored", "rejected")] == [
        1,
        1,
    ]
    triton = ("request_success", "request_failure", "count", "exec_count")
    assert [server.metric(f"nv_inference_{name}", model="m") for name in triton] == [3, 1, 6, 3]

    [stats] = server.client.get_inference_statistics("m").model_stats
    times = stats.inference_stats
    assert (stats.version, stats.inference_count, stats.execution_count) == ("1", 6, 3)
    assert (times.success.count, times.queue.count, times.fail.count) == (3, 3, 1)
    assert 0 < times.compute_infer.ns < times.success.ns
    assert [(b.batch_size, b.compute_infer.count) for b in stats.batch_stats] == [(2, 3)]

    server.delete("m")
    assert 'model="m"' not in server.metrics_text()


def test_the_demo_prints_a_command_that_works(start):
    server = start("--demo")
    command = re.search(r"^curl .*'$", server.log, re.MULTILINE | re.DOTALL)[0]
    answer = json.loads(subprocess.check_output([*shlex.split(command), "-s", "--noproxy", "*"]))
    assert answer["outputs"][0]["data"] == ["seven"]


def test_json_logs_keep_users_text_as_text(start):
    server = start("--log-format=json")
    with refused("INVALID_ARGUMENT"):
        server.upload('a"\n{"level": "forged"}/\x1b[31m\\', scale())
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert {line["level"] for line in lines} == {"info"}
    assert "forged" in lines[-1]["message"] and "\x1b" not in lines[-1]["message"]


def test_a_flag_wins_over_a_variable_and_that_over_the_file(start, tmp_path):
    config = tmp_path / "onnxd.toml"
    config.write_bytes(b'\xef\xbb\xbfthreads = 3\r\nmemory-budget = "2GiB" # So.\r\n\r\n\r\n')
    variable = {"ONNXD_THREADS": "4", "ONNXD_METRICS_PORT": "tcp://service.invalid:80"}
    for flags, env, threads in [([], {}, 3), ([], variable, 4), (["--threads=5"], variable, 5)]:
        server = start("--config", config, *flags, env=env)
        assert server.metric("onnxd_threads") == threads
        assert server.metric("onnxd_memory_budget_bytes") == 2 << 30


def test_the_commented_config_has_every_setting_with_its_default(start):
    config = ROOT / "config" / "onnxd.toml"
    usage = subprocess.check_output([ONNXD, "serve", "--help"], text=True)
    defaults = dict(
        re.findall(r"^ {1,14}--([a-z-]+)[^\n\[]*?(?:\[(\S+)\]|  |$)", usage, re.MULTILINE)
    )
    described = re.findall(r"^(?:# )?([a-z-]+) = ", config.read_text(), re.MULTILINE)
    assert set(described) == set(defaults) - {"config", "log-verbose", "strict-model-config"}
    for key, value in tomllib.loads(config.read_text()).items():
        if not isinstance(value, bool):
            shift = {"MiB": 20, "GiB": 30}.get(str(value)[-3:])
            written = int(value[:-3]) << shift if shift else value
            assert str(written) == (defaults[key] or "0"), key
    assert start("--config", config).client.is_server_ready()


@pytest.mark.parametrize(
    ("flags", "env", "code", "words"),
    [
        (["--threads=-1"], {}, 2, "--threads"),
        ([], {"ONNXD_THREADS": "many"}, 2, "many"),
        (["--config=typo.toml"], {}, 2, "thraeds"),
        (["--tls-cert-file=typo.toml"], {}, 1, "--tls-key-file"),
        (["--admin-token-file=absent"], {}, 1, "absent"),
        ([], {"ONNXD_ADMIN_TOKEN": " "}, 1, "ONNXD_ADMIN_TOKEN"),
    ],
)
def test_wrong_settings_are_named(tmp_path, flags, env, code, words):
    (tmp_path / "typo.toml").write_text("thraeds = 2\n")
    ports = ["--grpc-port=0", "--http-port=0", "--metrics-port=0"]
    command = [ONNXD, "serve", *ports, *flags]
    result = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, words in result.stderr) == (code, True), result.stderr


def test_a_port_in_use_is_an_error(start):
    port = start().ports["grpc"]
    with pytest.raises(RuntimeError, match=f"cannot listen for gRPC on 127.0.0.1:{port}"):
        start(f"--grpc-port={port}")


def test_takes_the_command_lines_that_kserve_passes(start, tmp_path):
    (tmp_path / "mnt").mkdir()
    (tmp_path / "mnt" / "any.onnx").write_bytes(scale(3).SerializeToString())
    ovms = ["--model_name=m", f"--model_path={tmp_path}/mnt", "--port=0", "--rest_port=0"]
    assert start(*ovms, "--file_system_poll_wait_seconds=0").infer("m", X)["y"][0, 0] == 3

    link = tmp_path / "tritonserver"
    link.symlink_to(ONNXD)
    flags = [f"--model-store={tmp_path}/triton", "--allow-grpc=true", "--allow-http=true"]
    server = start(*flags, "--allow-metrics=false", binary=link)
    assert server.client.is_server_ready() and set(server.ports) == {"grpc", "http"}


def test_a_broken_model_matters_only_if_asked(start, tmp_path):
    (tmp_path / "store" / "bad" / "1").mkdir(parents=True)
    (tmp_path / "store" / "bad" / "1" / "model.onnx").write_text("garbage")
    assert start().client.is_server_ready()
    assert not start("--strict-readiness").client.is_server_ready()
    with pytest.raises(RuntimeError, match="bad"):
        start("--exit-on-error")


def test_sigterm_turns_unready_first_and_goes_on_serving(start):
    server = start("--drain-seconds=3600")
    server.add("m", scale(3))
    server.process.send_signal(signal.SIGTERM)
    health = health_pb2_grpc.HealthStub(server.channel)
    unwell = health_pb2.HealthCheckResponse.NOT_SERVING
    wait_until(lambda: health.Check(health_pb2.HealthCheckRequest()).status == unwell)
    assert server.client.is_server_live() and not server.client.is_server_ready()
    assert server.infer("m", X)["y"][0, 0] == 3
    assert server.stop(signal.SIGINT) == 0


def test_stopping_finishes_queued_work_and_ends_streams(start):
    server = start("--threads=1")
    server.add("counter", counter())

    def stays_open():
        yield count_request(1)
        server.process.wait()

    stream = server.rpc("ModelStreamInfer")(stays_open())
    next(stream)
    with occupied(server):
        waiting = send(server, count_request(5))
        wait_for_queue(server, 1)
        server.process.send_signal(signal.SIGTERM)
        with refused("UNAVAILABLE", "stopping"):
            next(stream)
    assert waiting.result().raw_output_contents == [np.int64(5).tobytes()]
    assert server.process.wait(60) == 0


def test_stopping_ends_an_idle_reflection_stream(start):
    server = start("--exit-timeout-secs=600")

    def stays_open():
        yield request("ServerReflectionInfo", list_services="")
        server.process.wait()

    stream = server.rpc("ServerReflectionInfo")(stays_open())
    next(stream)
    assert server.stop() == 0
    with refused("UNAVAILABLE", "stopping"):
        next(stream)


def test_an_endless_run_does_not_keep_the_server_from_stopping(start):
    server = start("--exit-timeout-secs=0.1")
    with occupied(server) as endless:
        assert server.stop() == 0
        assert endless.code() == grpc.StatusCode.UNAVAILABLE


def test_old_connections_are_asked_to_reconnect(start):
    server = start("--max-connection-age-seconds=0.2")
    server.add("m", scale())

    def peers():
        server.check(scale())
        return set(re.findall(r"peer=(\S+)", server.log))

    wait_until(lambda: len(peers()) > 1)
