"""Times a text encoder on sentences of 5 to 60 tokens, on one thread.

onnxd packs them. The rivals run padded batches of 8, sorted by length. All take turns on every 16
sentences, and are timed by the process's CPU clock, so other load on the machine matters little.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from tests.benchmarks.engine import runtimes
from tests.support import engine

BATCH, TURN = 8, 16
Sentences = Sequence[np.ndarray]
Contender = Callable[[Sentences], object]


def padded(sentences: Sentences) -> dict[str, np.ndarray]:
    lengths = np.array([len(sentence) for sentence in sentences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(sentences)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def in_batches(run: runtimes.Run, size: int) -> Contender:
    return lambda some: [run(padded(some[i : i + size])) for i in range(0, len(some), size)]


def contenders(path: Path) -> dict[str, Contender]:
    model = engine.load(path)

    def run(inputs: engine.Inputs | list[engine.Inputs]) -> None:
        model.bind(inputs)
        model.execute()

    return {
        "onnxd, packed": lambda some: run([padded([sentence]) for sentence in some]),
        "onnxd, one by one": in_batches(run, 1),
        "ONNX Runtime": in_batches(runtimes.onnx_runtime(path, 1, {})()[0], BATCH),
        "OpenVINO": in_batches(runtimes.open_vino(path, 1, {})()[0], BATCH),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.packing", description=__doc__)
    parser.add_argument("--model", type=Path, help="with BERT's inputs; by default MiniLM-L6")
    parser.add_argument("--sentences", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    path = options.model or Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

    random = np.random.default_rng(0)
    lengths = np.sort(random.integers(5, 61, options.sentences))
    sentences = [random.integers(1000, 20000, length) for length in lengths]
    turns = [sentences[i : i + TURN] for i in range(0, len(sentences), TURN)]
    runs = contenders(path)
    seconds = np.zeros((options.rounds, len(turns), len(runs)))
    for round_, turn, contender in np.ndindex(seconds.shape):
        start = time.process_time()
        [*runs.values()][contender](turns[turn])
        seconds[round_, turn, contender] = time.process_time() - start

    totals = seconds.min(axis=0).sum(axis=0)
    for name, total in zip(runs, totals, strict=True):
        print(f"{name:20} {len(sentences) / total:6.1f} sentences/s  {total / totals[0]:.2f}x time")


if __name__ == "__main__":
    main()
