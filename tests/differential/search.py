"""Tries a range of seeds, and saves each failure as a small case."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from tests.differential.case import Case
from tests.differential.compare import Coverage, Failure, compare
from tests.differential.generator import generate, recipe_of
from tests.differential.shrink import shrink
from tests.support import engine

FAILURES = engine.BUILD / "differential"


def save_shrunk(case: Case, failure: Failure, folder: Path) -> str:
    """Returns the report that it has written to `folder`, beside the model and its inputs."""

    def still_fails(smaller: Case) -> bool:
        found = compare(smaller)
        # A reduction can make the graph invalid, which must not pass for the same failure.
        return found is not None and (found.comparison, found.refused) == (
            failure.comparison,
            failure.refused,
        )

    small = shrink(case, still_fails)
    small.save(folder)
    command = shlex.join([sys.executable, "-m", "tests.differential", "--replay", str(folder)])
    report = f"{compare(small) or failure}\n{small.describe()}\nTo reproduce: {command}\n"
    (folder / "report.txt").write_text(report)
    return report


def search(seeds: Iterable[int], coverage: Coverage, failures: Path = FAILURES) -> Iterator[str]:
    """Yields a report for each seed that fails."""
    for seed in seeds:
        case = generate(seed)
        coverage.counts["graphs"] += 1
        if failure := compare(case, coverage):
            report = save_shrunk(case, failure, failures / str(seed))
            yield f"Seed {seed} ({recipe_of(seed).pattern.__name__}), {report}"
