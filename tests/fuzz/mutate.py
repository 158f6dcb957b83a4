"""Loads and runs mutants, and reports each that crashes, hangs or ends in an internal error.

python -m tests.fuzz.mutate FIRST_SEED COUNT
"""

import faulthandler
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.sharedctypes import RawValue

from tests.fuzz.mutants import Mutant
from tests.support import engine

SECONDS_FOR_ONE = 60


def survive(seed: int) -> None:
    mutant = Mutant(seed)
    try:
        with engine.memory_budget(128 << 20):
            engine.load(mutant.model, max_folding_seconds=2).run(mutant.inputs, timeout=2)
    except engine.Refused as refusal:
        assert "load-failed" not in refusal.report.codes, refusal
    except engine.RunError as error:
        assert error.code != "INTERNAL", error


def failing_seeds(seeds: range, attempt: Callable[[int], None] = survive) -> list[int]:
    """Tries the seeds in a child process, and goes on in a new one after each failure."""
    Mutant(seeds.start)  # Reads the cases once, for all the children.
    current = RawValue("q", seeds.start)
    failures = []
    while current.value < seeds.stop:
        if (child := os.fork()) == 0:
            faulthandler.disable()
            try:
                while current.value < seeds.stop:
                    signal.alarm(SECONDS_FOR_ONE)
                    attempt(current.value)
                    current.value += 1
            except Exception as error:
                print(f"{type(error).__name__}: {error}"[:600], flush=True)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if current.value < seeds.stop:
            print(f"FAILED with status {status}: {Mutant(current.value)}", flush=True)
            failures.append(current.value)
            current.value += 1
    return failures


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed = failing_seeds(range(first, first + count))
    print(f"mutants: {count - len(failed)} passed, {len(failed)} failed")
    sys.exit(1 if failed else 0)
