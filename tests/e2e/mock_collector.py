"""An OTLP/HTTP collector on loopback, which decodes the spans that it is sent."""

import http.server
import ssl
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

from google.protobuf import empty_pb2
from google.protobuf.unknown_fields import UnknownFieldSet

from tests.support.server import wait_until


def _fields(message: bytes) -> dict[int, list[Any]]:
    """The values of each field, by the numbers of opentelemetry-proto."""
    found = defaultdict(list)
    for field in UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        found[field.field_number].append(field.data)
    return found


def _attributes(key_values: list[bytes]) -> dict[str, str | int]:
    found = {}
    for pair in map(_fields, key_values):
        value = _fields(pair[2][0])
        found[pair[1][0].decode()] = value[1][0].decode() if value[1] else value[3][0]
    return found


@dataclass
class Span:
    trace: str
    id: str
    state: str
    parent: str
    name: str
    kind: int
    start: int
    end: int
    attributes: dict[str, str | int]
    error: str | None
    resource: dict[str, str | int]


def _decode(request: bytes) -> list[Span]:
    (resource_spans,) = map(_fields, _fields(request)[1])
    resource = _attributes(_fields(resource_spans[1][0])[1])
    spans = []
    for span in map(_fields, _fields(resource_spans[2][0])[2]):
        status = _fields(b"".join(span[15]))
        spans.append(
            Span(
                trace=span[1][0].hex(),
                id=span[2][0].hex(),
                state=b"".join(span[3]).decode(),
                parent=b"".join(span[4]).hex(),
                name=span[5][0].decode(),
                kind=span[6][0],
                start=span[7][0],
                end=span[8][0],
                attributes=_attributes(span[9]),
                error=status[2][0].decode() if status[3] == [2] else None,
                resource=resource,
            )
        )
    return spans


class Collector(http.server.ThreadingHTTPServer):
    """Answers with each of `statuses`, and then with 200 and `reply`, while `answering` is set."""

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.posts: list[tuple[str, Any]] = []
        self.spans: list[Span] = []
        self.statuses: list[int] = []
        self.reply = b""
        self.answering = threading.Event()
        self.answering.set()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """A server that has stopped leaves its connection broken."""

    def flags(self) -> list[str]:
        settings = [f"url={self.url}/v1/traces", "bsp_schedule_delay=5"]
        return [f"--trace-config=opentelemetry,{setting}" for setting in settings]

    def trace(self, trace_id: str) -> list[Span]:
        """Waits for the call's own span, which is sent last."""

        def spans() -> list[Span]:
            return [span for span in self.spans if span.trace == trace_id]

        wait_until(lambda: any(span.name == "InferRequest" for span in spans()))
        return spans()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Collector

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append((self.path, self.headers))
        self.server.answering.wait()
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            self.server.spans += _decode(body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(self.server.reply)))
        self.end_headers()
        self.wfile.write(self.server.reply)

    def log_message(self, *_: object) -> None:
        pass
