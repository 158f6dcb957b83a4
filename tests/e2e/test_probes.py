"""Probes are answered, and SIGTERM is heeded, whatever else goes on."""

import contextlib
import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.hostile_clients import open_socket, own_stub, post
from tests.e2e.rest_client import call, write_files
from tests.e2e.serving_models import make_identity, refused, scale
from tests.e2e.test_access import connects, trusting
from tests.support.engine import text_model
from tests.support.server import request, wait_until

pytestmark = pytest.mark.timeout(120)

WARMS_UP_FOR_EVER = """g (float[1] x) => (float[1] y) <int64 turns = {1000000000000}> {
    y = Loop(turns, "", x) <body = turn (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
        on = Identity(go)
        b = Cos(a)
    }>
}"""
Status = health_pb2.HealthCheckResponse


def assert_probes_answer(server):
    for port in ("http", "metrics"):
        assert call(server, "GET", "/v2/health/live", port=port).status == 200
    with own_stub(server) as stub:
        assert stub.ServerLive(request("ServerLive"), timeout=60).live


def test_a_probe_overtakes_large_json_bodies(start):
    server = start("--threads=2")
    server.add("sum", text_model("g (float[N] x) => (float y) { y = ReduceSum<keepdims=0>(x) }"))
    count = 6_000_000
    tensor = {"name": "x", "datatype": "FP32", "shape": [count], "data": "DATA"}
    body = json.dumps({"inputs": [tensor]}).replace('"DATA"', "[" + "1," * (count - 1) + "1]")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        connections = [stack.enter_context(open_socket(server, "http")) for _ in range(4)]
        list(pool.map(lambda each: post(each, "sum", body.encode()), connections))
        # Four bodies are now being parsed, or wait for that, which is twice the network's threads.
        metrics = call(server, "GET", "/metrics").body
        assert b'nv_inference_request_success{model="sum",version="1"} 4' not in metrics
        for connection in connections:
            assert b"200 OK" in connection.recv(1000)


def test_calls_that_wait_for_a_loading_model_hold_no_thread(start):
    server = start("--threads=2", "--repository-poll-secs=0")
    write_files(server.repository, {"slow/1/model.onnx": text_model(WARMS_UP_FOR_EVER)})
    # If each held one of two threads for its 250 ms, the last would be answered after 37 s.
    with contextlib.ExitStack() as stack:
        waiting = [stack.enter_context(open_socket(server, "http")) for _ in range(300)]
        for connection in waiting:
            connection.sendall(b"GET /v2/models/slow/ready HTTP/1.1\r\n\r\n")
        ready = server.rpc("ModelReady").future(request("ModelReady", name="slow"))
        with ThreadPoolExecutor(1) as pool:
            answers = pool.submit(lambda: {each.recv(12) for each in waiting})
            assert_probes_answer(server)
            assert answers.result(timeout=15) == {b"HTTP/1.1 503"}
        assert not ready.result().ready
    assert server.stop() == 0


@pytest.mark.parametrize("port", ["grpc", "http", "metrics"])
def test_idle_connections_make_way_when_descriptors_run_out(start, port):
    server = start("--threads=2")
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    with contextlib.ExitStack() as stack:
        for _ in range(160):
            stack.enter_context(open_socket(server, port))
        assert_probes_answer(server)
        assert call(server, "PUT", "/onnxd/v1/models/m", scale()).status == 200


def test_a_log_pipe_that_is_not_read_stops_nothing(start, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    server = start(launcher=["sh", "-c", f'exec "$@" 2>{pipe}', "sh"])
    # Each refusal is a line of the audit log, with both ends of the name, in \\xNN escapes.
    for _ in range(600):
        assert call(server, "DELETE", "/onnxd/v1/models/" + "%01" * 300).status == 400
    assert_probes_answer(server)
    os.set_blocking(reader, True)
    with os.fdopen(reader, "rb") as log:
        assert any(b"log lines, since nothing was reading" in line for line in log)
        for _ in range(100):
            call(server, "DELETE", "/onnxd/v1/models/" + "%01" * 300)
        assert server.stop() == 0


def test_grpc_keeps_its_certificate_until_the_new_one_has_its_key(start, tmp_path):
    old, new = make_identity(tmp_path, "old"), make_identity(tmp_path, "new")
    trusts_old, trusts_new = trusting(old), trusting(new)
    server = start("--tls-cert-file", old[0], "--tls-key-file", old[1], credentials=trusts_old)
    new[0].replace(old[0])

    def has_noticed():
        assert connects(server, trusts_old)
        return "gRPC keeps its previous TLS files" in server.log

    wait_until(has_noticed)
    new[1].replace(old[1])
    wait_until(lambda: connects(server, trusts_new))


def test_a_health_watch_follows_readiness_and_does_not_delay_the_exit(start):
    server = start("--exit-timeout-secs=600")
    health = health_pb2_grpc.HealthStub(server.channel)
    with refused("NOT_FOUND"):
        health.Check(health_pb2.HealthCheckRequest(service="other"))
    unknown = health.Watch(health_pb2.HealthCheckRequest(service="other"))
    assert next(unknown).status == Status.SERVICE_UNKNOWN
    watch = health.Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == Status.SERVING
    assert server.stop() == 0
    assert next(watch).status == Status.NOT_SERVING
    assert watch.code() == grpc.StatusCode.UNAVAILABLE


def test_silent_connections_do_not_delay_the_exit(start):
    server = start("--exit-timeout-secs=600")
    with contextlib.ExitStack() as stack:
        for port in ("http", "metrics", "grpc"):
            stack.enter_context(open_socket(server, port))
        deaf = stack.enter_context(open_socket(server, "grpc"))
        deaf.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
        assert deaf.recv(1)
        assert server.stop() == 0
