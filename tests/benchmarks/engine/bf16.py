"""onnxd in bf16 beside OpenVINO's default, which is bfloat16 on a CPU that has it."""

import statistics
import sys

from tests.benchmarks.engine.measure import Result, measure
from tests.benchmarks.engine.report import table_head, table_line
from tests.benchmarks.engine.rows import Row
from tests.benchmarks.engine.runtimes import IN_BF16, OURS
from tests.support import engine

GOAL = 1.1
ROWS = [
    Row("resnet50", "ResNet-50", "resnet50"),
    Row("resnet50-b8", "ResNet-50, batch 8", "resnet50", 1),
    Row("minilm-16", "MiniLM-L6, 16 tokens", "minilm", 0),
    Row("minilm-128", "MiniLM-L6, 128 tokens", "minilm", 1),
    Row("vit-b", "ViT-B/16", "vit-b"),
]
HEAD = table_head(
    "Model",
    "Threads",
    "onnxd float32, ms",
    *(f"{name}, ms" for name in IN_BF16),
    "Ratio",
    "Goal",
    "Largest error, %",
    "RMS error, %",
)


def _line(result: Result) -> str:
    ours, theirs = (result.figures[name] for name in IN_BF16)
    ratio = statistics.median(b / a for a, b in zip(ours.rounds, theirs.rounds, strict=True))
    return table_line(
        [
            result.row.title,
            result.threads,
            *(f"{each.seconds * 1e3:.3g}" for each in (result.figures[OURS], ours, theirs)),
            f"**{ratio:.2f}**",
            f"{GOAL} {'met' if ratio >= GOAL else 'missed'}",
            f"{100 * ours.error:.2f} / {100 * theirs.error:.2f}",
            f"{100 * ours.rms_error:.2f} / {100 * theirs.rms_error:.2f}",
        ]
    )


def bf16_table(threads: list[int], seconds: float, cpu_time: bool) -> str:
    """Prints the table as it grows, and returns it."""
    if not engine.cpu_has_bf16():
        sys.exit("onnxd has no bf16 on this CPU")
    lines = [HEAD]
    print(HEAD)
    for row in ROWS:
        for count in threads:
            lines.append(_line(measure(row, count, [OURS, *IN_BF16], seconds, cpu_time)))
            print(lines[-1], flush=True)
    return "\n".join(lines)
