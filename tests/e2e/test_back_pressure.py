"""Large, stalled and unread transfers stay within the memory budget, and fail nobody else."""

import contextlib
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.e2e.hostile_clients import (
    MIB,
    open_socket,
    own_stub,
    post,
    spread,
    spread_body,
    spread_request,
)
from tests.e2e.rest_client import call, factor_of, read_to_end
from tests.e2e.serving_models import raw_request, refused, scale, send
from tests.e2e.stalled_grpc import send_all_but_the_end, send_and_never_read
from tests.support.server import wait_until

pytestmark = pytest.mark.timeout(180)

BUDGET = 64 * MIB
# Just under the default --max-request-bytes, which is an eighth of the budget.
LARGE = np.arange(7 * MIB // 12 * 3, dtype=np.float32).reshape(-1, 3)


@pytest.fixture
def server(start):
    """Has the models `m`, which doubles, and `spread`. It must never outgrow its budget."""
    running = start("--threads=2", f"--memory-budget={BUDGET}")
    running.add("m", scale(2))
    running.add("spread", spread())
    before = running.memory()
    yield running
    assert factor_of(running, "m") == (1, 2)
    assert running.memory("VmHWM") - before <= 1.25 * BUDGET or running.is_sanitized


def in_use(server):
    return server.metric("onnxd_memory_used_bytes")


def assert_doubled(reply):
    assert reply.raw_output_contents[0] == (2 * LARGE).tobytes()


def post_large(server, compress=False):
    tensor = {"name": "x", "datatype": "FP32", "shape": LARGE.shape}
    tensor["parameters"] = {"binary_data_size": LARGE.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    body, headers = head + LARGE.tobytes(), {"Inference-Header-Content-Length": len(head)}
    if compress:
        body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
    reply = call(server, "POST", "/v2/models/m/infer", body, headers)
    assert reply.status == 200, reply.body
    assert reply.body.endswith((2 * LARGE).tobytes())


def test_large_requests_on_many_connections_take_turns(server):
    def over_grpc():
        with own_stub(server) as stub:
            assert_doubled(stub.ModelInfer(raw_request("m", "x", LARGE, "FP32")))

    with ThreadPoolExecutor(18) as pool:
        clients = [over_grpc] * 10 + [lambda: post_large(server)] * 6
        calls = [pool.submit(client) for client in clients]
        calls += [pool.submit(post_large, server, compress=True) for _ in range(2)]
        while not all(each.done() for each in calls):
            assert factor_of(server, "m") == (1, 2)
    for each in calls:
        each.result()


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_large_requests_on_one_connection_take_turns_and_let_small_ones_pass(server, compression):
    message = raw_request("m", "x", LARGE, "FP32")
    calls = [
        send(server, message, compression=compression) for _ in range(4 if compression else 16)
    ]
    assert server.infer("m", {"x": LARGE[:1]})["y"].tolist() == [[0, 2, 4]]
    for each in calls:
        assert_doubled(each.result())


def test_a_message_far_over_the_limit_is_refused_by_name_and_its_connection_lives(server):
    with refused("RESOURCE_EXHAUSTED", "--max-request-bytes"):
        send(server, raw_request("m", "x", np.tile(LARGE, (3, 1)), "FP32")).result()
    assert_doubled(send(server, raw_request("m", "x", LARGE, "FP32")).result())


@pytest.mark.parametrize("typed", [False, True])
def test_a_stream_that_is_not_read_stops_and_later_gets_every_reply(server, typed):
    count, requests = MIB // 2, 48
    with own_stub(server, read_ahead=False) as stub:
        replies = stub.ModelStreamInfer(spread_request(count, typed, i) for i in range(requests))
        wait_until(lambda: server.metric("nv_inference_request_success", model="spread") >= 2)
        assert_doubled(send(server, raw_request("m", "x", LARGE, "FP32")).result())
        assert server.metric("nv_inference_request_success", model="spread") < requests / 2
        for i, reply in zip(range(requests), replies, strict=True):
            assert not reply.error_message
            response = reply.infer_response
            if typed:
                values = response.outputs[0].contents.fp32_contents
            else:
                values = np.frombuffer(response.raw_output_contents[0], np.float32)
            assert (len(values), values[0], values[-1]) == (count, i, i)


def test_clients_that_never_read_lose_their_replies_once_memory_is_short(server):
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            connection = stack.enter_context(open_socket(server, "http"))
            post(connection, "spread", spread_body(3 * MIB, binary=True))
            wait_until(lambda connection=connection: connection.recv(1))
        connection = stack.enter_context(open_socket(server, "grpc"))
        send_and_never_read(connection, spread_request(MIB // 2).SerializeToString(), calls=40)
        wait_until(lambda: server.metric("nv_inference_request_success", model="spread") == 42)
        assert in_use(server) < 0.75 * BUDGET
        assert factor_of(server, "m") == (1, 2)
        wait_until(lambda: "has stalled" in server.log)
        post_large(server)


def test_senders_that_stall_are_refused_by_name_once_others_wait(server):
    with contextlib.ExitStack() as stack:
        over_rest = [stack.enter_context(open_socket(server, "http")) for _ in range(2)]
        for connection in over_rest:
            post(connection, "m", bytes(7 * MIB), announced=7 * MIB + 1)
        for _ in range(2):
            connection = stack.enter_context(open_socket(server, "grpc"))
            assert send_all_but_the_end(connection, 7 * MIB) == 7 * MIB - 1
        assert factor_of(server, "m") == (1, 2)
        assert_doubled(send(server, raw_request("m", "x", LARGE, "FP32")).result())
        # A sender that resumes after the refusal must not be reset before it has read it.
        over_rest[0].recv(1, socket.MSG_PEEK)
        over_rest[0].sendall(bytes(7 * MIB))
        answer = read_to_end(over_rest[0])
    assert answer.startswith(b"HTTP/1.1 408") and b"--memory-budget" in answer


def test_a_json_reply_counts_with_its_escapes(server):
    server.add("text", spread("string"))

    def repeat(count):
        body = spread_body(count, "\x01" * 1000, "BYTES")
        return call(server, "POST", "/v2/models/text/infer", body)

    assert repeat(1000).json["outputs"][0]["data"] == ["\x01" * 1000] * 1000
    repeat(15_000).assert_error(503, "--memory-budget")


def test_a_typed_reply_counts_at_its_encoded_size(server):
    assert send(server, spread_request(10 * MIB)).code() == grpc.StatusCode.OK
    with refused("RESOURCE_EXHAUSTED", "--memory-budget"):
        send(server, spread_request(10 * MIB, typed=True)).result()


def test_freed_memory_goes_back_to_the_system(server):
    before = server.memory()
    for _ in range(3):
        assert_doubled(send(server, raw_request("m", "x", LARGE, "FP32")).result())
        post_large(server)
    wait_until(lambda: server.memory() < before + in_use(server) + 12 * MIB or server.is_sanitized)
