"""Times one row on all runtimes, interleaved."""

import contextlib
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.benchmarks.engine.rows import Row
from tests.benchmarks.engine.runtimes import OURS
from tests.benchmarks.engine.worker import Worker, WorkerError
from tests.models import zoo
from tests.models.catalog import CATALOG

MIN_ROUNDS = 5
ROUNDS = 15

_CPU = Path("/proc/cpuinfo").read_text()
_SIMD_FLAGS = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
# This CPU's widest instructions.
SIMD = next((name for flag, name in _SIMD_FLAGS.items() if flag in _CPU), "baseline")


@dataclass
class Figures:
    load_seconds: float
    load_peak_bytes: int
    # Against the stored outputs, as a share of the largest.
    error: float
    # The root mean square of the differences, as a share of that of the stored outputs.
    rms_error: float
    resident_bytes: int = 0
    rounds: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


@dataclass
class Result:
    row: Row
    threads: int
    # The widest instructions that the runtimes were shown.
    simd: str
    # Only the runtimes that could run the model.
    figures: dict[str, Figures]

    @property
    def rivals(self) -> list[Figures]:
        return [figures for name, figures in self.figures.items() if name != OURS]

    @property
    def fastest_rival(self) -> Figures:
        return min(self.rivals, key=lambda figures: figures.seconds)

    @property
    def ratio(self) -> float:
        return self.ratio_quartiles()[1]

    def ratio_quartiles(self) -> list[float]:
        """Our speed over the faster rival's, round by round."""
        pairs = zip(self.fastest_rival.rounds, self.figures[OURS].rounds, strict=True)
        return statistics.quantiles((theirs / ours for theirs, ours in pairs), method="inclusive")


def _rms_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape or expected.dtype.kind != "f" or not expected.any():
        return zoo.relative_error(actual, expected)
    wanted = expected.astype(np.float64)
    return float(np.linalg.norm(actual - wanted) / np.linalg.norm(wanted))


def _prepare(worker: Worker, runtime: str, row: Row, threads: int) -> Figures:
    inputs, expected = zoo.data_sets(row.model)[row.sample]
    shapes = {name: value.shape for name, value in inputs.items()} if row.fixed_shapes else {}
    # Otherwise the first runtime alone would wait for the disk.
    for path in zoo.model_files(row.model):
        path.read_bytes()
    seconds, peak = worker.call("load", runtime, zoo.model_path(row.model), threads, shapes)
    outputs = list(map(zoo.as_tensor, worker.call("outputs", inputs)))
    error = max(map(zoo.relative_error, outputs, expected.values()))
    if runtime == OURS and error > CATALOG[row.model].tolerance:
        raise WorkerError(f"the outputs are off by {error:.1e} of the largest")
    worker.call("set_calls", row.calls(inputs))
    return Figures(seconds, peak, error, max(map(_rms_error, outputs, expected.values())))


def measure(
    row: Row, threads: int, runtimes: list[str], seconds: float, cpu_time: bool, simd: str = SIMD
) -> Result:
    """Gives each runtime about `seconds`. Raises WorkerError if onnxd fails or is wrong."""
    with contextlib.ExitStack() as stack:
        workers, figures = {}, {}
        for runtime in runtimes:
            worker = stack.enter_context(contextlib.closing(Worker()))
            try:
                if simd != SIMD:
                    worker.call("hide_avx512")
                figures[runtime] = _prepare(worker, runtime, row, threads)
                workers[runtime] = worker
            except WorkerError as error:
                if runtime == OURS:
                    raise
                reason = " ".join(str(error).split())[-200:]
                print(f"{runtime} cannot run {row.title}: {reason}", file=sys.stderr)

        # All make the same calls in a round, so that changing inputs cost each the same.
        typical = statistics.mean(worker.call("time", 1, cpu_time) for worker in workers.values())
        if typical * 20 < seconds:
            typical = statistics.mean(w.call("time", 5, cpu_time) for w in workers.values())
        calls = round(seconds / typical)
        rounds = min(ROUNDS, max(MIN_ROUNDS, calls // 3))
        order = list(workers)
        for _ in range(rounds):
            order = order[1:] + order[:1]
            for runtime in order:
                median = workers[runtime].call("time", max(1, calls // rounds), cpu_time)
                figures[runtime].rounds.append(median)
        for runtime, worker in workers.items():
            figures[runtime].resident_bytes = worker.call("resident")
    return Result(row, threads, simd, figures)
