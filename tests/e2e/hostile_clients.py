"""Clients that stall, or never read, for the tests of a server on loopback."""

import contextlib
import json
import socket
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np
import onnx
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.engine import text_model
from tests.support.server import Server

MIB = 1 << 20


def spread(dtype: str = "float") -> onnx.ModelProto:
    """Repeats x, so a small request can have a large reply."""
    return text_model(
        f"g ({dtype}[1] x, int64[1] size) => ({dtype}[N] y) {{ y = Expand(x, size) }}"
    )


def spread_request(count: int, typed: bool = False, value: float = 1) -> Any:
    message = service_pb2.ModelInferRequest(model_name="spread")
    x = message.inputs.add(name="x", datatype="FP32", shape=[1])
    size = message.inputs.add(name="size", datatype="INT64", shape=[1])
    if typed:
        x.contents.fp32_contents.append(value)
        size.contents.int64_contents.append(count)
    else:
        message.raw_input_contents.extend([np.float32(value).tobytes(), np.int64(count).tobytes()])
    return message


def spread_body(
    count: int, value: object = 1, datatype: str = "FP32", binary: bool = False
) -> bytes:
    inputs = [
        {"name": "x", "datatype": datatype, "shape": [1], "data": [value]},
        {"name": "size", "datatype": "INT64", "shape": [1], "data": [count]},
    ]
    return json.dumps({"inputs": inputs, "parameters": {"binary_data_output": binary}}).encode()


@contextlib.contextmanager
def own_stub(server: Server, read_ahead: bool = True) -> Iterator[Any]:
    """A connection of its own. Without `read_ahead` it takes replies only when asked."""
    options = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.http2.bdp_probe", int(read_ahead)),
    ]
    with grpc.insecure_channel(server.grpc_address, options) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def open_socket(server: Server, port: str, timeout: float = 60) -> socket.socket:
    return socket.create_connection(("127.0.0.1", server.ports[port]), timeout)


def post(connection: socket.socket, model: str, body: bytes, announced: int = 0) -> None:
    """Sends an inference request and reads nothing. It may announce a longer body than it sends."""
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nContent-Length: {announced or len(body)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + body)
