"""The rivals of the embedding benchmark, and the settings that each may choose from."""

import base64
import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests.benchmarks.serving.embedding_client import Load, Timed, embed_over_http
from tests.benchmarks.serving.embedding_loop import CORES
from tests.models.zoo import MODELS_PYTHON, RIVALS_PYTHON

START_SECONDS = 600
ENVIRONMENT = os.environ | {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_OFFLINE": "1",
    # Infinity's transformers would import the TensorFlow that it finds, and look larger than it is.
    "USE_TF": "0",
}


class LoopSetting(NamedTuple):
    streams: int
    batch: int

    def __str__(self) -> str:
        return f"batches of {self.batch}, {self.streams} at a time"


class InfinitySetting(NamedTuple):
    engine: str
    batch: int

    def __str__(self) -> str:
        return f"{self.engine} engine, batches of {self.batch}"

    @property
    def model(self) -> str:
        return f"{self.engine}-{self.batch}"


def loop_settings(load: Load) -> list[LoopSetting]:
    """All cores on one batch, or a core for each."""
    shared, apart = ((8, 16, 32), (4, 8, 16)) if load.clients == 1 else ((4, 8), (1, 2, 4))
    return [LoopSetting(1, n) for n in shared] + [LoopSetting(CORES, n) for n in apart]


INFINITY_SETTINGS = [
    InfinitySetting(engine, batch) for engine in ("optimum", "torch") for batch in (4, 8, 32)
]


@contextlib.contextmanager
def _running(*command: object, **options: Any) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, command)), env=ENVIRONMENT, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@dataclass
class LoopRival:
    process: subprocess.Popen

    def embed(self, setting: LoopSetting, load: Load, texts: list[str]) -> Timed:
        job = {"texts": texts, "clients": load.clients, "per_request": load.texts_per_request}
        assert self.process.stdin and self.process.stdout
        print(json.dumps(job | setting._asdict()), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.args!r} failed")
        reply = json.loads(line)
        values = np.frombuffer(base64.b64decode(reply["embeddings"]), np.float32)
        return Timed(reply["seconds"], values.reshape(len(texts), -1))


@contextlib.contextmanager
def loop(library: str, folder: Path, graph: Path) -> Iterator[LoopRival]:
    python = RIVALS_PYTHON if library == "fastembed" else MODELS_PYTHON
    command = [python, "-m", "tests.benchmarks.serving.embedding_loop", library, folder, graph]
    with _running(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield LoopRival(process)


@dataclass
class Infinity:
    process: subprocess.Popen
    port: int

    def embed(self, setting: InfinitySetting, load: Load, texts: list[str]) -> Timed:
        return embed_over_http(self.port, setting.model, load, texts)


@contextlib.contextmanager
def infinity(folder: Path, settings: Sequence[InfinitySetting]) -> Iterator[Infinity]:
    """Serves the model once for each setting."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--host=127.0.0.1", f"--port={port}", "--url-prefix=/v1", "--log-level=warning"]
    flags += ["--device=cpu", "--dtype=float32", "--pooling-method=mean", "--no-model-warmup"]
    flags += ["--onnx-do-not-prefer-quantized", "--no-trust-remote-code"]
    # The folder has the faster graph already, and this step fails with Optimum 2.
    flags += ["--onnx-disable-optimize"]
    for setting in settings:
        # By any other path, its optimum engine does not find a local graph.
        flags += ["--model-id=.", f"--served-model-name={setting.model}"]
        flags += [f"--engine={setting.engine}", f"--batch-size={setting.batch}"]
    command = [RIVALS_PYTHON.with_name("infinity_emb"), "v2", *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        _running(*command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        deadline = time.monotonic() + START_SECONDS
        while not _listens(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Infinity did not start:\n{Path(log.name).read_text()}")
            time.sleep(0.1)
        yield Infinity(process, port)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
