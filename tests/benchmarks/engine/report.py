"""Results as Markdown tables and as a chart."""

import importlib.metadata
import os
import re
from collections.abc import Iterable
from pathlib import Path

from tests.benchmarks.engine.measure import Figures, Result
from tests.benchmarks.engine.runtimes import OURS, RUNTIMES
from tests.models import zoo
from tests.models.catalog import CATALOG


def table_line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table_head(*titles: str) -> str:
    return table_line(titles) + "\n|---" + "|--:" * (len(titles) - 1) + "|"


SPEED_HEAD = table_head(
    "Model", "Threads", *(f"{name}, ms" for name in RUNTIMES), "Ratio", "Quartiles", "Goal"
)


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    cpu = next(iter(re.findall(r"model name\s*: (.*)", info)), os.uname().machine)
    simd = next((name for name in ("avx512f", "avx2", "asimd") if name in info), "baseline")
    version = importlib.metadata.version
    return (
        f"{cpu} ({simd}), {len(os.sched_getaffinity(0))} cores. "
        f"ONNX Runtime {version('onnxruntime')}, OpenVINO {version('openvino')}."
    )


def speed_line(result: Result) -> str:
    def milliseconds(figures: Figures | None) -> str:
        if figures is None:
            return "–"
        inexact = figures.error > CATALOG[result.row.model].tolerance
        value = figures.seconds * 1e3
        return (f"{value:.0f}" if value >= 100 else f"{value:#.3g}") + ("†" if inexact else "")

    cells = [result.row.title, result.threads]
    cells += [milliseconds(result.figures.get(name)) for name in RUNTIMES]
    if OURS in result.figures and result.rivals:
        low, ratio, high = result.ratio_quartiles()
        verdict = "met" if ratio >= result.row.goal else "missed"
        cells += [f"**{ratio:.2f}**", f"{low:.2f}–{high:.2f}", f"{result.row.goal} {verdict}"]
    else:
        cells += ["–"] * 3
    return table_line(cells)


def speed_table(results: list[Result]) -> str:
    return "\n".join([SPEED_HEAD, *map(speed_line, results)])


def loading_table(results: list[Result]) -> str:
    """One line for each model, from its first row at the most threads."""
    threads = max(result.threads for result in results)
    firsts: dict[str, Result] = {}
    for result in results:
        if result.threads == threads:
            firsts.setdefault(result.row.model, result)
    lines = [table_head("Model", "File, MB", "Load, ms", "Peak in loading, MB", "Resident, MB")]
    for model, result in firsts.items():
        columns = [
            " / ".join(
                f"{getattr(result.figures[name], field) * scale:.0f}"
                if name in result.figures
                else "–"
                for name in RUNTIMES
            )
            for field, scale in [
                ("load_seconds", 1e3),
                ("load_peak_bytes", 1e-6),
                ("resident_bytes", 1e-6),
            ]
        ]
        size = sum(path.stat().st_size for path in zoo.model_files(model))
        lines.append(table_line([model, f"{size / 1e6:.0f}", *columns]))
    return f"Each cell reads {' / '.join(RUNTIMES)}.\n\n" + "\n".join(lines)


def chart(results: list[Result]) -> str:
    """An SVG of our ratio over the faster rival, with a bar for each row and thread count."""
    titles = list(dict.fromkeys(result.row.title for result in results))
    threads = sorted({result.threads for result in results})
    colours = ["#8bb8e8", "#1f5fa8", "#0b2c50"]
    left, top, bar, width = 210, 58, 11, 740
    pitch = bar * len(threads) + 8
    bottom = top + pitch * len(titles)
    unit = (width - left - 50) / max(2, *(result.ratio_quartiles()[1] for result in results))

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'

    def colour(count: int) -> str:
        return colours[threads.index(count) % len(colours)]

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 26}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(
            12, 22, "onnxd's speed over the faster of ONNX Runtime and OpenVINO", 'font-size="15"'
        ),
    ]
    for index, count in enumerate(threads):
        x = left + 100 * index
        parts.append(f'<rect x="{x}" y="35" width="10" height="10" fill="{colour(count)}"/>')
        parts.append(text(x + 15, 44, f"{count} thread{'s' * (count > 1)}"))
    for index, title in enumerate(titles):
        parts.append(text(left - 8, top + pitch * (index + 0.5), title, 'text-anchor="end"'))
    for result in results:
        ratio = result.ratio_quartiles()[1]
        y = top + pitch * titles.index(result.row.title) + bar * threads.index(result.threads)
        size = f'width="{ratio * unit:.0f}" height="{bar - 1}"'
        parts.append(f'<rect x="{left}" y="{y}" {size} fill="{colour(result.threads)}"/>')
        parts.append(
            text(left + max(ratio, 1) * unit + 5, y + 9, f"{ratio:.2f}×", 'font-size="10"')
        )
    parts.append(f'<path d="M{left + unit:.0f} {top - 4}V{bottom}" stroke="#c33"/>')
    parts.append(text(left + unit, bottom + 15, "as fast as the rival", 'text-anchor="middle"'))
    return "\n".join([*parts, "</svg>\n"])


def replace_section(page: Path, name: str, text: str) -> None:
    """Puts `text` between the page's <!-- name --> and <!-- /name --> marks."""
    before, rest = page.read_text().split(f"<!-- {name} -->")
    after = rest.split(f"<!-- /{name} -->")[1]
    page.write_text(f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}")
