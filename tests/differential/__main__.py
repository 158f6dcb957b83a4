"""Compares the engine with itself and with ONNX Runtime on random graphs."""

import argparse
import faulthandler
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tests.differential.case import Case
from tests.differential.compare import Coverage, compare
from tests.differential.search import search


def with_progress(seeds: range) -> Iterator[int]:
    """The last line printed tells where to look if the process crashes."""
    for seed in seeds:
        if (seed - seeds.start) % 5000 == 0:
            print(f"From seed {seed}", flush=True)
        yield seed


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--graphs", type=int, default=100_000, help="how many seeds to try")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--max-failures", type=int, default=10, help="stop after so many")
    parser.add_argument("--replay", type=Path, metavar="FOLDER", help="run one saved failure")
    options = parser.parse_args()
    faulthandler.enable()
    if options.replay:
        failure = compare(Case.load(options.replay))
        print(failure or "All comparisons agree.")
        return failure is None

    coverage, failures = Coverage(), 0
    seeds = with_progress(range(options.first_seed, options.first_seed + options.graphs))
    for report in itertools.islice(search(seeds, coverage), options.max_failures):
        print(report, flush=True)
        failures += 1
    for name, count in (*coverage.counts.items(), *sorted(coverage.rules.items())):
        print(f"{count:9,}  {name}")
    print(f"{failures} failures, in {time.process_time():.0f} s of CPU time")
    return failures == 0


sys.exit(0 if main() else 1)
