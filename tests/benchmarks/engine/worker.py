"""One runtime with one model, in a fresh process that is frozen whenever it is not being timed.

Thread pools spin for a while after a call. Left running, they would take cores from the next
runtime, and with spinning switched off they would not be at their best.
"""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import re
import signal
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tests.benchmarks.engine.runtimes import IN_BF16, RUNTIMES, Shapes
from tests.benchmarks.engine.specialists import SPECIALISTS
from tests.support.engine import BUILD


class WorkerError(Exception):
    """The runtime refused the model, or died."""


def _memory(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


class _Session:
    """The far side of a Worker."""

    def hide_avx512(self) -> None:
        """Must come before the runtime is imported."""
        hide = ctypes.CDLL(str(BUILD / "tests" / "libhide_avx512.so")).HideAvx512
        hide.restype = ctypes.c_bool
        if not hide():
            raise RuntimeError("this CPU or kernel cannot hide AVX-512")

    def load(self, runtime: str, path: Path, threads: int, shapes: Shapes) -> tuple[float, int]:
        """The seconds that loading took, and the most memory that it added."""
        load = (RUNTIMES | SPECIALISTS | IN_BF16)[runtime](path, threads, shapes)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self.baseline = _memory("VmRSS")
        start = time.perf_counter()
        self.run, self.run_to_arrays = load()
        return time.perf_counter() - start, _memory("VmHWM") - self.baseline

    def outputs(self, inputs: dict[str, Any]) -> list[Any]:
        return list(self.run_to_arrays(inputs))

    def set_calls(self, calls: list[dict[str, Any]]) -> None:
        self.calls = itertools.cycle(calls)

    def time(self, count: int, cpu_time: bool) -> float:
        """The median seconds of the next `count` calls."""
        clock = time.process_time if cpu_time else time.perf_counter
        seconds = []
        for inputs in itertools.islice(self.calls, count):
            start = clock()
            self.run(inputs)
            seconds.append(clock() - start)
        return statistics.median(seconds)

    def resident(self) -> int:
        return _memory("VmRSS") - self.baseline


def _serve(pipe: Connection) -> None:
    session = _Session()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(getattr(session, method)(*arguments))
            except Exception as error:
                pipe.send(WorkerError(str(error)))


class Worker:
    def __init__(self) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(target=_serve, args=[far_end])
        self._process.start()
        far_end.close()

    def call(self, method: str, *arguments: Any) -> Any:
        """Thaws the process for one method of _Session."""
        assert self._process.pid is not None
        os.kill(self._process.pid, signal.SIGCONT)
        try:
            self._pipe.send((method, arguments))
            result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkerError("the process died") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        if isinstance(result, WorkerError):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
