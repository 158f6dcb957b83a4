"""Plain HTTP, curl and the command line, as the tests of a server use them."""

import http.client
import json
import os
import socket
import ssl
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from typing import Any

import onnx

from tests.support.server import ONNXD, Server

# Neither the developer's settings nor a proxy may come between a test and its server.
CLEAN_ENV = {
    key: value
    for key, value in os.environ.items()
    if not key.startswith(("ONNXD_", "OTEL_")) and not key.lower().endswith("_proxy")
}
ROW = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    def assert_error(self, status: int, *words: str) -> None:
        assert self.status == status, self.body
        for word in words:
            assert word in self.json["error"]


def call(
    server: Server,
    method: str,
    path: str,
    body: Any = None,
    headers: Mapping[str, object] | None = None,
    tls: ssl.SSLContext | None = None,
    port: str = "http",
) -> Reply:
    """One request on a connection of its own. A dict is sent as JSON, and a model as its bytes."""
    if isinstance(body, dict):
        body = json.dumps(body)
    elif isinstance(body, onnx.ModelProto):
        body = body.SerializeToString()
    address = ("127.0.0.1", server.ports[port])
    connection = (
        http.client.HTTPSConnection(*address, timeout=120, context=tls)
        if tls
        else http.client.HTTPConnection(*address, timeout=120)
    )
    try:
        connection.request(method, path, body, {k: str(v) for k, v in (headers or {}).items()})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def factor_of(server: Server, name: str, version: int | None = None) -> tuple[int, float]:
    """The version of a `scale` model that answers, and what it multiplies by."""
    path = f"/v2/models/{name}" + (f"/versions/{version}" if version else "")
    reply = call(server, "POST", f"{path}/infer", {"inputs": [ROW]})
    assert reply.status == 200, reply.body
    return int(reply.json["model_version"]), reply.json["outputs"][0]["data"][0]


def connect(server: Server) -> socket.socket:
    return socket.create_connection(("127.0.0.1", server.ports["http"]), timeout=60)


def read_to_end(connection: socket.socket) -> bytes:
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def shell(command: str, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """The output of a command that must succeed."""
    done = subprocess.run(
        ["sh", "-c", command], cwd=cwd, env={**CLEAN_ENV, **(env or {})}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def onnxd(
    *args: object,
    server: Server | None = None,
    code: int | None = 0,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs a subcommand, which must exit with `code` unless that is None."""
    command = [
        str(ONNXD),
        *map(str, args),
        *([f"--server={server.grpc_address}"] if server else []),
    ]
    done = subprocess.run(command, env={**CLEAN_ENV, **(env or {})}, capture_output=True, text=True)
    assert code in (done.returncode, None), done.stdout + done.stderr
    return done


def write_files(root: Path, files: Mapping[str, onnx.ModelProto | bytes | str]) -> Path:
    for name, content in files.items():
        data = content.SerializeToString() if isinstance(content, onnx.ModelProto) else content
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def snapshot(root: Path) -> dict[str, bytes | None]:
    """Everything under `root`: each file's content, and None for each folder."""
    paths = root.rglob("*")
    return {str(p.relative_to(root)): p.read_bytes() if p.is_file() else None for p in paths}
