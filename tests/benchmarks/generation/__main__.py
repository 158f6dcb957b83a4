"""Times generation and speech beside their rivals. docs/performance.md gives the method."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tests.benchmarks.engine import report
from tests.benchmarks.engine.report import table_head, table_line
from tests.benchmarks.generation import rivals, workload
from tests.benchmarks.generation.served import Served, serving
from tests.benchmarks.generation.workload import Rates
from tests.models import generator_zoo

PAGE = Path(__file__).parents[3] / "docs" / "performance.md"
# Each export's title, and the precision that its rivals run at.
EXPORTS = {
    "smollm2-genai": ("float32, GenAI's export", "fp32"),
    "smollm2": ("float32, Optimum's export", "fp32"),
    "smollm2-int4": ("4 bits", "int4"),
}
# For each field of Rates: a title, a goal, and the tokens that one reading of the weights serves.
FIGURES = {
    "one_stream": ("one stream", 1.2, 1),
    "prompt": (f"a prompt of {workload.LONG_PROMPT}", 1.2, workload.LONG_PROMPT),
    "streams": (f"{workload.STREAMS} streams", 1.5, workload.STREAMS),
}
RIVALS = {"GenAI": rivals.genai, "llama.cpp": rivals.llama_cpp}
LONG_CONTEXT = 2000
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.2
# Long enough for the memory that the load freed to go back to the system.
PURGE_SECONDS = 3


def interleaved[T](contenders: dict[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    found: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(PAUSE_SECONDS)
            found[name].append(run())
    return found


def speed_lines(served: Served, rates: dict[str, list[Rates]], bandwidth: float) -> list[str]:
    lines = []
    for field, (title, goal, tokens) in FIGURES.items():
        ours, *theirs = (
            statistics.median(getattr(each, field) for each in rates[name])
            for name in (served.name, *RIVALS)
        )
        share = ours / tokens * served.weight_bytes() / bandwidth
        cells = [f"{EXPORTS[served.name][0]}: {title}", *(f"{x:,.0f}" for x in (ours, *theirs))]
        lines.append(table_line([*cells, f"**{ours / max(theirs):.2f}**", goal, f"{share:.0%}"]))
    return lines


def cost_line(served: Served, idle_bytes: int) -> str:
    short, long = (1e3 / served.rate_after(n) for n in (workload.SHORT_PROMPT, LONG_CONTEXT))
    megabytes = (f"{size / 1e6:.0f}" for size in (served.weight_bytes(), idle_bytes))
    times = (f"{value:.1f}" for value in (short, long, 1e3 * served.neighbours_p99()))
    return table_line([EXPORTS[served.name][0], *megabytes, *times])


def text(rounds: int) -> list[str]:
    bandwidth = rivals.apart(rivals.memory_bandwidth)
    speed = [table_head("Tokens a second", "onnxd", *RIVALS, "Ratio", "Goal", "Of the bound")]
    token_times = (f"A token after {n:,}, ms" for n in (workload.SHORT_PROMPT, LONG_CONTEXT))
    costs = [table_head("Export", "Weights, MB", "Resident, MB", *token_times, "Tiny p99, ms")]
    for precision in ("fp32", "int4"):
        with contextlib.ExitStack() as stack:
            names = [name for name, (_, theirs) in EXPORTS.items() if theirs == precision]
            ours = [stack.enter_context(serving(name)) for name in names]
            resident = []
            for served in ours:
                served.generation_rate(1)
                time.sleep(PURGE_SECONDS)
                resident.append(served.server.memory())
                served.rates()
            contenders: dict[str, Callable[[], Rates]] = {each.name: each.rates for each in ours}
            contenders |= {n: partial(rivals.apart, run, precision) for n, run in RIVALS.items()}
            rates = interleaved(contenders, rounds)
            for served, size in zip(ours, resident, strict=True):
                speed += speed_lines(served, rates, bandwidth)
                costs.append(cost_line(served, size))
    reading = f"{workload.THREADS} threads read memory at {bandwidth / 1e9:.0f} GB/s."
    return [reading, "\n".join(speed), "\n".join(costs)]


def speech(rounds: int) -> list[str]:
    job = (generator_zoo.SPEECH, 3)
    with serving("whisper-tiny") as served:
        served.transcribe(*job)
        contenders: dict[str, Callable[[], tuple[float, str]]] = {
            "onnxd": partial(served.transcribe, *job),
            "faster-whisper": partial(rivals.apart, rivals.faster_whisper, *job),
        }
        found = interleaved(contenders, rounds)
    if len(texts := {said.strip() for runs in found.values() for _, said in runs}) != 1:
        raise RuntimeError(f"the transcripts differ: {texts}")
    ours, theirs = (1e3 * statistics.median(s for s, _ in runs) for runs in found.values())
    cells = [
        "whisper-tiny, float32",
        f"{ours:.0f}",
        f"{theirs:.0f}",
        f"**{theirs / ours:.2f}**",
        1.2,
    ]
    head = table_head("One spoken sentence", "onnxd, ms", "faster-whisper, ms", "Ratio", "Goal")
    return [f"{head}\n{table_line(cells)}"]


def main() -> None:
    parts = {"text": text, "speech": speech}
    parser = argparse.ArgumentParser("make bench-generation ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    rivals.apart(generator_zoo.export, [*EXPORTS, "whisper-tiny"])
    rivals.apart(rivals.convert)
    for name in arguments.parts or parts:
        section = "\n\n".join([report.machine(), *parts[name](arguments.rounds)])
        print(section, end="\n\n", flush=True)
        if arguments.write:
            report.replace_section(PAGE, name, section)


if __name__ == "__main__":
    main()
