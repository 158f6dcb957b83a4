"""Honest and hostile clients, uploads and swaps, all at once, under a budget of 1 GiB.

`make soak` runs it for 20 minutes, or for MINUTES.
"""

import collections
import contextlib
import gzip
import json
import os
import random
import threading
import time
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
from tests.e2e.rest_client import call
from tests.e2e.serving_models import raw_request
from tests.e2e.stalled_grpc import send_all_but_the_end, send_and_never_read
from tests.support.engine import text_model
from tests.support.server import Server, request

BUDGET = 1 << 30
SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "20"))
INFER = "/v2/models/m/infer"
# Small integers, whose products with a version's number are exact.
VALUES = (np.arange(100 * MIB // 4) % 251).astype(np.float32)


def version_of_m(number):
    """Multiplies by its number, which it looks up in 30 MB of weights."""
    graph = """g (float[N] x) => (float[N] y) {
        index = Cast <to = 7> (x)
        factor = Gather(table, index)
        y = Mul(x, factor)
    }"""
    return text_model(graph, initializers={"table": np.full(30 * MIB // 4, number, np.float32)})


class Refused(Exception):
    """The server said no, in these words."""


class Clients:
    """Each public method is one round of a client, which a thread repeats."""

    def __init__(self, server, stop):
        self.server, self.stop, self.dice = server, stop, random.Random(0)
        self.newest = server.add("m", version_of_m(1))
        self.slowest_probe = 0.0
        server.add("spread", spread())
        server.add("text", spread("string"))
        self.zeros = gzip.compress(bytes(10 * MIB)) * 30

    def _input(self, most_mib):
        return VALUES[: self.dice.randint(1, int(most_mib * MIB / 4))]

    def _check(self, x, version, y):
        assert np.array_equal(y, x * int(version)), f"version {version} gave a wrong answer"

    def _check_grpc(self, x, reply):
        self._check(x, reply.model_version, np.frombuffer(reply.raw_output_contents[0], np.float32))

    def _rest(self, *arguments):
        reply = call(self.server, *arguments)
        if reply.status != 200:
            raise Refused(reply.json["error"])
        return reply

    def _json(self, x, compress=False):
        tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
        body = json.dumps({"inputs": [tensor]}).encode()
        headers = {"Content-Encoding": "gzip"} if compress else {}
        reply = self._rest(
            "POST", INFER, gzip.compress(body, 1) if compress else body, headers
        ).json
        self._check(x, reply["model_version"], reply["outputs"][0]["data"])

    def _linger(self):
        self.stop.wait(self.dice.uniform(1, 15))

    # Honest clients.

    def probe(self):
        start = time.monotonic()
        self._rest("GET", "/v2/health/ready")
        self.slowest_probe = max(self.slowest_probe, time.monotonic() - start)
        self.stop.wait(0.1)

    def small_grpc(self):
        x = self._input(0.01)
        self._check_grpc(x, self.server.rpc("ModelInfer")(raw_request("m", "x", x, "FP32")))
        self.stop.wait(0.01)

    def small_json(self):
        self._json(self._input(0.002))
        self.stop.wait(0.01)

    def large_grpc(self):
        inputs = [self._input(40) for _ in range(4)]
        with own_stub(self.server) as stub:
            calls = [stub.ModelInfer.future(raw_request("m", "x", x, "FP32")) for x in inputs]
            for x, each in zip(inputs, calls, strict=True):
                self._check_grpc(x, each.result())

    def large_binary(self):
        x = self._input(60)
        reply = self._rest("POST", INFER, x.tobytes(), {"Inference-Header-Content-Length": 0})
        split = int(reply.headers["Inference-Header-Content-Length"])
        version = json.loads(reply.body[:split])["model_version"]
        self._check(x, version, np.frombuffer(reply.body, np.float32, offset=split))

    def large_json(self):
        self._json(self._input(2), compress=self.dice.random() < 0.5)
        self.stop.wait(0.5)

    def stream(self):
        inputs = [self._input(2) for _ in range(20)]
        with own_stub(self.server) as stub:
            replies = stub.ModelStreamInfer(raw_request("m", "x", x, "FP32") for x in inputs)
            for x, reply in zip(inputs, replies, strict=True):
                if reply.error_message:
                    raise Refused(reply.error_message)
                self._check_grpc(x, reply.infer_response)

    def upload_and_roll_back(self):
        model = version_of_m(self.newest + 1)
        if self.newest % 2:
            version = self._rest("PUT", "/onnxd/v1/models/m", model).json["version"]
        else:
            response = self.server.upload("m", model)
            if not (version := response.version):
                raise Refused(response.error)
        assert version == self.newest + 1
        self.newest = version
        self.stop.wait(1)
        self.server.call("RollbackModel", name="m")
        self.stop.wait(1)

    # Hostile clients.

    def unread_stream(self):
        with own_stub(self.server, read_ahead=False) as stub:
            message = spread_request(4 * MIB, typed=self.dice.random() < 0.5)
            replies = stub.ModelStreamInfer(iter([message] * 64))
            self._linger()
            replies.cancel()

    def unread_calls(self):
        with open_socket(self.server, "grpc") as connection:
            send_and_never_read(connection, spread_request(2 * MIB).SerializeToString(), calls=100)
            self._linger()
        self._linger()

    def unread_rest(self):
        with contextlib.ExitStack() as stack:
            for _ in range(8):
                connection = stack.enter_context(open_socket(self.server, "http"))
                post(connection, "spread", spread_body(8 * MIB, binary=True))
            self._linger()
        self._linger()

    def stalled_senders(self):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            for _ in range(3):
                size = self.dice.randint(MIB, 100 * MIB)
                send_all_but_the_end(stack.enter_context(open_socket(self.server, "grpc", 5)), size)
                post(
                    stack.enter_context(open_socket(self.server, "http", 5)),
                    "m",
                    bytes(size),
                    size + 1,
                )
            self._linger()

    def idle_and_garbage(self):
        with contextlib.ExitStack() as stack:
            for port in ["grpc", "http", "metrics"] * 50:
                connection = stack.enter_context(open_socket(self.server, port))
                connection.sendall(self.dice.randbytes(self.dice.choice([0, 10, 1000])))
            self._linger()

    def too_large(self):
        self.stop.wait(1)
        kind = self.dice.randrange(4)
        if kind == 0:
            self._rest("POST", INFER, self.zeros, {"Content-Encoding": "gzip"})
        elif kind == 1:
            self._rest(
                "POST", "/v2/models/text/infer", spread_body(200_000, "\x01" * 1000, "BYTES")
            )
        elif kind == 2:
            self.server.rpc("ModelInfer")(spread_request(2**40))
        else:
            message = request("ModelInfer", raw_input_contents=[bytes(200 * MIB)])
            self.server.rpc("ModelInfer")(message, compression=grpc.Compression.Gzip)
        raise AssertionError(f"oversized request {kind} was answered")


HONEST = ["probe", "small_grpc", "small_json", "large_grpc", "large_grpc", "large_binary"]
HONEST += ["large_json", "stream", "upload_and_roll_back"]
HOSTILE = [
    "unread_stream",
    "unread_calls",
    "unread_rest",
    "stalled_senders",
    "idle_and_garbage",
    "too_large",
]


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 600)
def test_memory_stays_in_budget_and_answers_stay_right_under_mixed_load(tmp_path):
    stop = threading.Event()
    rounds, refusals = collections.Counter(), collections.Counter()

    def repeat(name):
        try:
            while not stop.is_set():
                rounds[name] += 1
                try:
                    getattr(clients, name)()
                except (Refused, grpc.RpcError) as error:
                    reason = str(error) if isinstance(error, Refused) else error.details()
                    # gRPC's client fails a call that it has not begun to send when a connection
                    # reaches --max-connection-age-seconds, and then names "max_age".
                    causes = ("--memory-budget", "--max-", "max_age")
                    assert any(cause in reason for cause in causes), f"{name}: {reason}"
                    refusals[name] += 1
                    stop.wait(0.1)
        finally:
            stop.set()

    with Server(
        tmp_path, "--threads=2", f"--memory-budget={BUDGET}", "--keep-versions=3"
    ) as server:
        clients = Clients(server, stop)
        with ThreadPoolExecutor(len(HONEST + HOSTILE)) as pool:
            running = [pool.submit(repeat, name) for name in HONEST + HOSTILE]
            end = time.monotonic() + SECONDS
            while not stop.wait(0.1):
                if time.monotonic() > end or server.memory() > 2 * BUDGET:
                    stop.set()
        peak = server.memory("VmHWM")
        print(f"\npeak resident: {peak / BUDGET:.2f} of the budget; {clients.newest} versions")
        print(f"slowest probe, as this busy client saw it: {clients.slowest_probe:.2f} s")
        for name, count in rounds.items():
            print(f"{name}: {count} rounds, {refusals[name]} refused")
        for each in running:
            each.result()
    assert peak < 1.15 * BUDGET
    assert refusals["probe"] == 0
    for name in HONEST:
        assert refusals[name] <= rounds[name] / 2, name
