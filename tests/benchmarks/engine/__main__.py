"""Times onnxd's engine beside ONNX Runtime and OpenVINO. docs/performance.md gives the method."""

import argparse
import itertools
import sys
from pathlib import Path

from tests.benchmarks.engine import bf16, report
from tests.benchmarks.engine.measure import SIMD, measure
from tests.benchmarks.engine.rows import HEADLINE, OTHERS, SPECIAL_RIVALS, SUITES, UNTUNED
from tests.benchmarks.engine.runtimes import OURS, RUNTIMES
from tests.benchmarks.engine.scaling import BATCHED, scaling_table
from tests.benchmarks.engine.worker import WorkerError
from tests.models import zoo

DOCS = Path(__file__).parents[3] / "docs"
ROWS = {row.key: row for row in HEADLINE + UNTUNED + OTHERS}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"in place of a suite, some of: {' '.join(ROWS)}")
    parser.add_argument("--suite", choices=[*SUITES, "scaling", "bf16"], default="headline")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each runtime in each row")
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--simd", nargs="+", choices={SIMD, "AVX2"}, default=[SIMD])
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


def compare(arguments: argparse.Namespace) -> tuple[dict[str, str], int]:
    """Runs the chosen rows. Returns the page's new sections, and how many rows onnxd failed."""
    suite = arguments.suite
    rows = [ROWS[key] for key in arguments.rows] or SUITES[suite]
    runtimes = [OURS, *SPECIAL_RIVALS[suite]] if suite in SPECIAL_RIVALS else arguments.runtimes
    require([row.model for row in rows])
    setup = f"{report.machine()} {report.versions(runtimes)}"
    print(setup, report.times_head(runtimes), sep="\n\n")
    results, failures = [], []
    for row, simd, threads in itertools.product(rows, arguments.simd, arguments.threads):
        try:
            result = measure(row, threads, runtimes, arguments.seconds, arguments.cpu_time, simd)
            results.append(result)
            print(report.times_line(result, runtimes), flush=True)
        except WorkerError as error:
            failures.append(f"onnxd failed on {row.title} at {threads} threads: {error}")
            print(failures[-1], flush=True)
    if not results:
        sys.exit(1)
    if suite in SPECIAL_RIVALS:
        lines = [report.times_line(result, runtimes) for result in results]
        table = "\n".join([report.times_head(runtimes), *lines])
        return {suite: "\n\n".join([setup, table, *failures])}, len(failures)
    if OURS not in runtimes:
        return {}, 0
    table = report.ratio_table(results, with_mean=suite == "untuned")
    loading = report.loading_table(results)
    print("", table, loading, sep="\n\n")
    sections = {suite: "\n\n".join([setup, table, *failures])}
    if suite == "headline" and arguments.write:
        sections["loading"] = loading
        (DOCS / "performance.svg").write_text(report.chart(results))
    return sections, len(failures)


def main() -> int:
    arguments = parse_arguments()
    if arguments.suite == "scaling":
        require(list(BATCHED))
        sections, failures = {"scaling": f"{report.machine()}\n\n{scaling_table()}"}, 0
        print(sections["scaling"])
    elif arguments.suite == "bf16":
        require([row.model for row in bf16.ROWS])
        table = bf16.bf16_table(arguments.threads, arguments.seconds, arguments.cpu_time)
        sections, failures = {"bf16": f"{report.machine()}\n\n{table}"}, 0
    else:
        sections, failures = compare(arguments)
    if arguments.write:
        for name, text in sections.items():
            report.replace_section(DOCS / "performance.md", name, text)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
