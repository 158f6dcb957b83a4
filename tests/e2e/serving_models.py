"""Small models for the tests of the server, and ways to watch requests come and go."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import onnx
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.support.engine import text_model
from tests.support.server import Server, wait_until

FOREVER = 2**62


def scale(factor: float = 2) -> onnx.ModelProto:
    return text_model(
        "g (float[N,3] x) => (float[N,3] y) { y = Mul(x, factor) }",
        initializers={"factor": np.float32(factor)},
    )


def counter() -> onnx.ModelProto:
    """Counts to n, one step at a time, so a request chooses how long it runs."""
    return text_model("""
        g (int64 n) => (int64 total) {
          zero = Constant <value = int64 {0}> ()
          total = Loop (n, "", zero) <body = step (int64 i, bool go, int64 sum)
                                            => (bool on, int64 next) {
            one = Constant <value = int64 {1}> ()
            on = Identity(go)
            next = Add(sum, one)
          }>
        }""")


def raw_request(model: str, name: str, array: np.ndarray, datatype: str, **parameters: int) -> Any:
    return service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[{"name": name, "datatype": datatype, "shape": array.shape}],
        raw_input_contents=[array.tobytes()],
        parameters={key: {"int64_param": value} for key, value in parameters.items()},
    )


def count_request(n: int, model: str = "counter", **parameters: int) -> Any:
    return raw_request(model, "n", np.array(n, np.int64), "INT64", **parameters)


def send(server: Server, request: Any, **options: Any) -> Any:
    """Starts a ModelInfer, and gives its future."""
    return server.rpc("ModelInfer").future(request, metadata=server.metadata, **options)


def wait_for_queue(server: Server, length: int) -> None:
    wait_until(lambda: server.metric("onnxd_queued_requests") == length)


@contextlib.contextmanager
def occupied(server: Server) -> Iterator[Any]:
    """Holds one more of the server's threads with an endless run, which is cancelled at the end."""
    if not any(model.name == "blocker" for model in server.models()):
        server.add("blocker", counter())
    before = server.metric("onnxd_runs_in_progress")
    endless = send(server, count_request(FOREVER, "blocker"))
    try:
        wait_until(lambda: server.metric("onnxd_runs_in_progress") == before + 1)
        yield endless
    finally:
        endless.cancel()


@contextlib.contextmanager
def refused(code: str, *words: str) -> Iterator[None]:
    """Expects a call to fail with this status, and a message that has these words."""
    with pytest.raises((grpc.RpcError, InferenceServerException)) as caught:
        yield
    error = caught.value
    stock = isinstance(error, InferenceServerException)
    status, message = (
        (error.status(), error.message()) if stock else (error.code(), error.details())
    )
    assert str(status) == f"StatusCode.{code}", message
    for word in words:
        assert word in message


def make_identity(folder: Path, name: str) -> tuple[Path, Path]:
    """A self-signed certificate for 127.0.0.1 and its key, as paths."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-nodes", "-days", "1"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key
