"""Requests whose replies are server-sent events, and the tiny generators that answer them."""

import http.client
import json
import socket
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tests.support import tiny_generators
from tests.support.server import Server
from tests.support.tiny_generators.vocabularies import WORDS, spell

STORY = "Tell me a story"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
# With "slow", it goes on for longer than any test waits.
ENDLESS = {"model": "slow", "prompt": STORY, "max_tokens": 8000}
# With "wordy", it writes over 10 MB, which is more than the system's buffers hold.
FLOOD = {"max_tokens": 480, "ignore_eos": True}


def lengthen_words(folder: Path, ending: str) -> Path:
    """Makes the model write `ending` after each of its words. It then reads prompts as bytes."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words, spelled = {spell(f" {word}".encode()) for word in WORDS}, spell(ending.encode())
    model = tokenizer["model"]
    model["vocab"] = {t + spelled if t in words else t: i for t, i in model["vocab"].items()}
    model["merges"] = []
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_store(store: Path, *names: str) -> Path:
    makers: dict[str, Callable[[Path], Path]] = {
        "llama": tiny_generators.llama,
        "gpt2": tiny_generators.gpt2,
        "whisper": tiny_generators.whisper,
        "slow": lambda folder: tiny_generators.llama_genai(folder, slow=True),
        "wordy": lambda folder: lengthen_words(tiny_generators.llama(folder), "_" * 60_000),
    }
    for name in names:
        makers[name](store / name / "1")
    return store


def oracle(server: Server, name: str) -> tiny_generators.Oracle:
    return tiny_generators.Oracle(server.repository / name / "1")


def outcomes(server: Server, model: str) -> tuple[float, float]:
    """How many of the model's requests have succeeded, and how many have failed."""
    kinds = "nv_inference_request_success", "nv_inference_request_failure"
    return server.metric(kinds[0], model=model), server.metric(kinds[1], model=model)


def parse_events(body: bytes) -> list[Any]:
    """The JSON of each event, or "[DONE]". The body must hold nothing else."""
    *events, rest = body.decode().split("\n\n")
    assert rest == ""
    assert all(event.startswith("data: ") and len(event.splitlines()) == 1 for event in events)
    data = [event.removeprefix("data: ") for event in events]
    return [text if text == "[DONE]" else json.loads(text) for text in data]


def completion_text(events: list[Any]) -> str:
    assert events[-1] == "[DONE]"
    return "".join(choice["text"] for event in events[:-1] for choice in event["choices"])


def wire(path: str, body: dict[str, Any], *headers: str, version: str = "1.1") -> bytes:
    data = json.dumps(body).encode()
    head = [f"POST {path} HTTP/{version}", "Host: localhost", f"Content-Length: {len(data)}"]
    return "\r\n".join([*head, *headers, "", ""]).encode() + data


class OpenStream:
    """A completion that has begun, on a connection with a small receive buffer."""

    def __init__(
        self, server: Server, body: dict[str, Any], tls: ssl.SSLContext | None = None
    ) -> None:
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        self.socket.settimeout(120)
        self.socket.connect(("127.0.0.1", server.ports["http"]))
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.socket.sendall(wire("/v1/completions", body | {"stream": True}))
        self.response = http.client.HTTPResponse(self.socket)
        self.response.begin()
        assert self.response.status == 200, self.response.read()

    def __enter__(self) -> "OpenStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.response.close()
        self.socket.close()

    def events(self) -> Iterator[Any]:
        """Reads them as they come."""
        while line := self.response.readline():
            yield from parse_events(line + self.response.readline())
