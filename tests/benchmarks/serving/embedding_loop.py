"""A rival with no server around it: a loop that sorts the waiting texts by length, and embeds them
in small batches. Its clients are imaginary, and cost it nothing.

    python -m tests.benchmarks.serving.embedding_loop LIBRARY FOLDER GRAPH

Each line of input is the JSON of a job, and is answered by a line with the time and the embeddings.
A process imports only the library that it times.
"""

import base64
import ctypes
import gc
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

CORES = len(os.sched_getaffinity(0))


@dataclass
class Embedder:
    # One for each batch that may run at a time. They share the cores equally.
    streams: Sequence[Callable[[list[Any]], Any]]
    # Turns texts into what the streams take, whose len() they are sorted by.
    prepare: Callable[[list[str]], list[Any]] = list


def _on_token_ids(folder: Path, graphs: Sequence[Callable[[dict[str, Any]], Any]]) -> Embedder:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(graph: Callable[[dict[str, Any]], Any], batch: list[list[int]]) -> np.ndarray:
        lengths = np.array([len(ids) for ids in batch])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(batch)
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        hidden = graph(inputs | {"token_type_ids": np.zeros_like(ids)})[0]
        sums = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return Embedder(
        [partial(embed, graph) for graph in graphs],
        lambda texts: [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)],
    )


def onnx_runtime(folder: Path, graph: Path, streams: int) -> Embedder:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES // streams
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return _on_token_ids(folder, [partial(session.run, None)] * streams)


def open_vino(folder: Path, graph: Path, streams: int) -> Embedder:
    import openvino

    # On a CPU with AMX, its default is bfloat16.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": CORES,
        "NUM_STREAMS": streams,
        "ENABLE_HYPER_THREADING": True,
    }
    model = openvino.Core().compile_model(graph, "CPU", settings)
    requests = [model.create_infer_request() for _ in range(streams)]
    calls = [partial(request.infer, share_inputs=True, share_outputs=True) for request in requests]
    return _on_token_ids(folder, calls)


def fastembed(folder: Path, graph: Path, streams: int) -> Embedder:
    """It reads the folder's model.onnx."""
    from fastembed import TextEmbedding

    model = TextEmbedding(
        "sentence-transformers/all-MiniLM-L6-v2",
        threads=CORES // streams,
        specific_model_path=str(folder),
    )
    return Embedder([lambda texts: list(model.embed(texts, len(texts)))] * streams)


def sentence_transformers(folder: Path, graph: Path, streams: int) -> Embedder:
    """It runs the folder's safetensors in PyTorch."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(CORES // streams)
    model = SentenceTransformer(str(folder), device="cpu")
    # The first call configures the tokenizer, which two threads may not do at once.
    model.encode(["first"])
    return Embedder([lambda texts: model.encode(texts, batch_size=len(texts))] * streams)


class Loop:
    """Embeds `texts` as if clients sent them, each waiting for one request's answer at a time."""

    def __init__(
        self, embedder: Embedder, texts: list[str], clients: int, per_request: int, batch: int
    ) -> None:
        self.embeddings: list[Any] = [None] * len(texts)
        self._embedder, self._texts = embedder, texts
        self._per_request, self._batch_size = per_request, batch
        # The texts before `_sent` have arrived, and those before `_taken` have been batched.
        self._sent, self._taken = min(clients * per_request, len(texts)), 0
        self._unanswered = [per_request] * (len(texts) // per_request)
        self._batches: list[list[tuple[int, Any]]] = []
        self._changed = threading.Condition()

    def work(self, stream: Callable[[list[Any]], Any]) -> None:
        while batch := self._next_batch():
            try:
                rows = stream([item for _, item in batch])
                for (index, _), row in zip(batch, rows, strict=True):
                    self.embeddings[index] = row
            finally:
                self._answer([index for index, _ in batch])

    def _next_batch(self) -> list[tuple[int, Any]] | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._batches or self._taken < self._sent or self._sent == len(self._texts)
            )
            if not self._batches:
                items = self._embedder.prepare(self._texts[self._taken : self._sent])
                waiting = sorted(enumerate(items, self._taken), key=lambda pair: len(pair[1]))
                size = self._batch_size
                self._batches = [waiting[i : i + size] for i in range(0, len(waiting), size)]
                self._taken = self._sent
            # The longest go first, so that the streams end together.
            return self._batches.pop() if self._batches else None

    def _answer(self, indices: list[int]) -> None:
        with self._changed:
            for request in (index // self._per_request for index in indices):
                self._unanswered[request] -= 1
                if self._unanswered[request] == 0:
                    self._sent = min(self._sent + self._per_request, len(self._texts))
            self._changed.notify_all()


def main(library: str, folder: str, graph: str) -> None:
    loaders = (onnx_runtime, open_vino, fastembed, sentence_transformers)
    load = next(loader for loader in loaders if loader.__name__ == library)
    # What the libraries print must not mix with the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    embedder = Embedder([])
    for line in sys.stdin:
        job = json.loads(line)
        if (streams := job.pop("streams")) != len(embedder.streams):
            # The last setting's memory must not count against this one.
            embedder = Embedder([])
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            embedder = load(Path(folder), Path(graph), streams)
        with ThreadPoolExecutor(streams) as pool:
            start = time.perf_counter()
            loop = Loop(embedder, **job)
            list(pool.map(loop.work, embedder.streams))
            seconds = time.perf_counter() - start
        packed = base64.b64encode(np.array(loop.embeddings, np.float32).tobytes()).decode()
        del loop
        print(json.dumps({"seconds": seconds, "embeddings": packed}), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:4])
