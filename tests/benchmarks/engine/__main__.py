"""Times onnxd's engine beside ONNX Runtime and OpenVINO. docs/performance.md gives the method."""

import argparse
import sys
from pathlib import Path

from tests.benchmarks.engine import report
from tests.benchmarks.engine.measure import measure
from tests.benchmarks.engine.rows import HEADLINE, OTHERS, SUITES
from tests.benchmarks.engine.runtimes import RUNTIMES
from tests.benchmarks.engine.scaling import BATCHED, scaling_table
from tests.benchmarks.engine.worker import WorkerError
from tests.models import zoo

DOCS = Path(__file__).parents[3] / "docs"
ROWS = {row.key: row for row in HEADLINE + OTHERS}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"in place of a suite, some of: {' '.join(ROWS)}")
    parser.add_argument("--suite", choices=[*SUITES, "scaling"], default="headline")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each runtime in each row")
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"no such row: {', '.join(unknown)}")
    if arguments.write and (arguments.rows or arguments.runtimes != list(RUNTIMES)):
        parser.error("--write takes a whole suite on all runtimes")
    return arguments


def require(models: list[str]) -> None:
    if missing := zoo.ensure(models):
        sys.exit(f"Could not build: {', '.join(missing)}")


def compare(arguments: argparse.Namespace) -> tuple[str, int]:
    """Runs the chosen rows. Returns their tables, and how many onnxd failed."""
    rows = [ROWS[key] for key in arguments.rows] or SUITES[arguments.suite]
    require([row.model for row in rows])
    print(report.machine(), report.SPEED_HEAD, sep="\n\n")
    results, failures = [], []
    for row in rows:
        for threads in arguments.threads:
            try:
                result = measure(
                    row, threads, arguments.runtimes, arguments.seconds, arguments.cpu_time
                )
                results.append(result)
                print(report.speed_line(result), flush=True)
            except WorkerError as error:
                failures.append(f"onnxd failed on {row.title} at {threads} threads: {error}")
                print(failures[-1], flush=True)
    if not results:
        sys.exit(1)
    loading = report.loading_table(results)
    print("\n" + loading)
    tables = [report.speed_table(results), *failures]
    if arguments.suite == "headline":
        tables.append(loading)
        if arguments.write:
            (DOCS / "performance.svg").write_text(report.chart(results))
    return "\n\n".join(tables), len(failures)


def main() -> int:
    arguments = parse_arguments()
    if arguments.suite == "scaling":
        require(list(BATCHED))
        tables, failures = scaling_table(), 0
        print(tables)
    else:
        tables, failures = compare(arguments)
    if arguments.write:
        text = f"{report.machine()}\n\n{tables}"
        report.replace_section(DOCS / "performance.md", arguments.suite, text)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
