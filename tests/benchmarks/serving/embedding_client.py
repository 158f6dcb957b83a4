"""A load client for OpenAI's embeddings route. It shares the cores with the server, so it only
moves bytes while the clock runs: requests are encoded before, and replies decoded after.
"""

import base64
import contextlib
import json
import re
import selectors
import socket
import time
from dataclasses import dataclass, field

import numpy as np

TIMEOUT_SECONDS = 120
CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Load:
    """Each client sends its next request as soon as it has the last one's answer."""

    clients: int
    texts_per_request: int


@dataclass
class Timed:
    seconds: float
    embeddings: np.ndarray
    latencies: list[float] = field(default_factory=list)


@dataclass
class _Exchange:
    index: int
    sent_at: float
    received: bytearray = field(default_factory=bytearray)

    def body(self) -> bytearray | None:
        """None until the whole reply is here."""
        end = self.received.find(b"\r\n\r\n")
        if end < 0:
            return None
        length = int(CONTENT_LENGTH.findall(self.received, 0, end)[0])
        if len(self.received) < end + 4 + length:
            return None
        if not self.received.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the request was not served: {self.received.decode()}")
        return self.received[end + 4 :]


def _request(model: str, texts: list[str]) -> bytes:
    body = json.dumps({"model": model, "input": texts, "encoding_format": "base64"})
    head = "POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json"
    return f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def embed_over_http(port: int, model: str, load: Load, texts: list[str]) -> Timed:
    size = load.texts_per_request
    requests = [_request(model, texts[i : i + size]) for i in range(0, len(texts), size)]
    unsent = iter(enumerate(requests))
    exchanges: dict[socket.socket, _Exchange] = {}
    bodies, latencies = {}, []

    def send_next(connection: socket.socket) -> None:
        if following := next(unsent, None):
            exchanges[connection] = _Exchange(following[0], time.perf_counter())
            connection.sendall(following[1])

    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(load.clients):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ, connection)
        start = time.perf_counter()
        for key in selector.get_map().values():
            send_next(key.data)
        while exchanges:
            if not (ready := selector.select(TIMEOUT_SECONDS)):
                raise TimeoutError(f"no reply came for {TIMEOUT_SECONDS} seconds")
            for key, _ in ready:
                if not (data := key.data.recv(1 << 16)):
                    raise ConnectionError("the server closed a connection")
                exchange = exchanges[key.data]
                exchange.received += data
                if (body := exchange.body()) is not None:
                    bodies[exchanges.pop(key.data).index] = body
                    latencies.append(time.perf_counter() - exchange.sent_at)
                    send_next(key.data)
        seconds = time.perf_counter() - start

    items = [item for index in sorted(bodies) for item in json.loads(bodies[index])["data"]]
    rows = [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in items]
    return Timed(seconds, np.array(rows), latencies)
