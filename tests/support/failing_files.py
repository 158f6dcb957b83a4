"""Makes a server's file-system calls fail, through the library of failing_files.cc."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path

from tests.support.server import BUILD, wait_until

# In place of an errno: the calls wait until the fault ends, and then succeed.
HANG = -1


class _Plan(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("calls", "first", "last", "error", "thread", "latest_thread")
    ]


class FailingFiles:
    """Give `env` to a server. Its calls on files under `root` can then be counted and failed."""

    def __init__(self, root: Path, plan_file: Path) -> None:
        plan_file.write_bytes(bytes(ctypes.sizeof(_Plan)))
        with plan_file.open("r+b") as file:
            self._plan = _Plan.from_buffer(mmap.mmap(file.fileno(), 0))
        self.env = {
            "LD_PRELOAD": str(BUILD / "tests" / "libonnxd_failing_files.so"),
            "FAILING_FILES_ROOT": str(root),
            "FAILING_FILES_PLAN": str(plan_file),
        }

    @property
    def calls(self) -> int:
        """Those counted since `failing` last began."""
        return int(self._plan.calls)

    def polling_thread(self) -> int:
        """The id of the thread that reads the store of a server that has nothing else to do."""
        self._plan.latest_thread = 0
        wait_until(lambda: self._plan.latest_thread != 0)
        return int(self._plan.latest_thread)

    @contextlib.contextmanager
    def failing(self, error: int, first: int, count: int, thread: int = 0) -> Iterator[None]:
        """Fails `count` calls with this errno, from the call numbered `first`, counted from 1.

        With a `thread` above 0 only that thread's calls count, and with its negative only the rest.
        """
        plan = self._plan
        plan.thread, plan.error, plan.first, plan.calls = thread, error, first, 0
        plan.last = first + count - 1
        try:
            yield
        finally:
            plan.last = 0
