"""onnxd, as a server that is called over HTTP. Its times include sampling and the network."""

import contextlib
import http.client
import json
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tests.benchmarks.generation import workload
from tests.benchmarks.generation.workload import THREADS, Rates, new_prompt
from tests.models import generator_zoo
from tests.support.server import ONNXD, Server

DEMO_INPUT = {"name": "image", "datatype": "FP32", "shape": [1, 8, 8], "data": [0] * 64}


class Served:
    def __init__(self, server: Server, name: str) -> None:
        self.server, self.name = server, name

    def _send(self, route: str, body: bytes, **headers: str) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.server.http_address)
        connection.request("POST", route, body, headers)
        return connection

    @staticmethod
    def _receive(connection: http.client.HTTPConnection) -> Any:
        with contextlib.closing(connection):
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(reply.read().decode())
            return json.load(reply)

    def complete(self, prompts: list[list[int]], tokens: int) -> float:
        """The seconds until all prompts, sent at once, have that many new tokens."""
        options = {"model": self.name, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        bodies = [json.dumps(options | {"prompt": prompt}).encode() for prompt in prompts]
        start = time.perf_counter()
        for connection in [self._send("/v1/completions", body) for body in bodies]:
            if self._receive(connection)["usage"]["completion_tokens"] != tokens:
                raise RuntimeError("the reply has another number of tokens")
        return time.perf_counter() - start

    def generation_rate(self, streams: int) -> float:
        def seconds(tokens: int) -> float:
            prompts = [new_prompt(workload.SHORT_PROMPT) for _ in range(streams)]
            return self.complete(prompts, tokens)

        return streams * workload.NEW_TOKENS / (seconds(workload.NEW_TOKENS + 1) - seconds(1))

    def rates(self) -> Rates:
        return Rates(
            one_stream=self.generation_rate(1),
            prompt=workload.LONG_PROMPT / self.complete([new_prompt(workload.LONG_PROMPT)], 1),
            streams=self.generation_rate(workload.STREAMS),
        )

    def rate_after(self, length: int) -> float:
        """One stream's tokens a second after a prompt of that length, whose cache is reused."""
        prompts = [new_prompt(length)]
        self.complete(prompts, 1)
        first = self.complete(prompts, 1)
        return workload.NEW_TOKENS / (self.complete(prompts, workload.NEW_TOKENS + 1) - first)

    def neighbours_p99(self) -> float:
        """The seconds that a tiny model takes beside streams that begin with long prompts."""
        prompts = [new_prompt(workload.LONG_PROMPT) for _ in range(workload.STREAMS)]
        streams = threading.Thread(target=self.complete, args=(prompts, workload.NEW_TOKENS))
        body, seconds = json.dumps({"inputs": [DEMO_INPUT]}).encode(), []
        streams.start()
        while streams.is_alive():
            start = time.perf_counter()
            self._receive(self._send("/v2/models/digits/infer", body))
            seconds.append(time.perf_counter() - start)
            time.sleep(0.01)
        return float(np.percentile(seconds, 99))

    def transcribe(self, clip: Path, repeats: int) -> tuple[float, str]:
        """The median seconds, and the transcript."""
        fields = {"model": self.name.encode(), "language": b"en", "file": clip.read_bytes()}
        body = b"".join(
            b'--onnxd\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
            % (name.encode(), value)
            for name, value in fields.items()
        )
        headers, seconds = {"Content-Type": "multipart/form-data; boundary=onnxd"}, []
        for _ in range(repeats):
            start = time.perf_counter()
            call = self._send("/v1/audio/transcriptions", body + b"--onnxd--\r\n", **headers)
            text = self._receive(call)["text"]
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds), text

    def weight_bytes(self) -> int:
        (found,) = self.server.call("ModelStatistics", name=self.name).model_stats
        return int(found.memory_usage[0].byte_size)


@contextlib.contextmanager
def serving(name: str) -> Iterator[Served]:
    with (
        tempfile.TemporaryDirectory() as store,
        Server(Path(store), "--demo", f"--threads={THREADS}") as server,
    ):
        command = [
            str(ONNXD),
            "upload",
            str(generator_zoo.folder(name)),
            f"--server={server.grpc_address}",
        ]
        subprocess.run(command, check=True, capture_output=True)
        yield Served(server, name)
