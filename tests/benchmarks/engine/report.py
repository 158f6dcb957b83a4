"""Results as Markdown tables and as a chart."""

import importlib.metadata
import os
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

from tests.benchmarks.engine.measure import SIMD, Figures, Result
from tests.benchmarks.engine.runtimes import OURS, RUNTIMES
from tests.models import zoo
from tests.models.catalog import CATALOG

MEAN_GOAL = 1.3


def table_line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table_head(*titles: str) -> str:
    return table_line(titles) + "\n|---" + "|--:" * (len(titles) - 1) + "|"


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    cpu = next(iter(re.findall(r"model name\s*: (.*)", info)), os.uname().machine)
    return f"{cpu} ({SIMD}), {len(os.sched_getaffinity(0))} cores."


def versions(runtimes: Iterable[str]) -> str:
    packages = {name: name.lower().replace(" ", "") for name in runtimes if name != OURS}
    return (
        ", ".join(f"{name} {importlib.metadata.version(p)}" for name, p in packages.items()) + "."
    )


def _milliseconds(figures: Figures) -> str:
    value = figures.seconds * 1e3
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _dagger(result: Result, figures: Figures) -> str:
    return "†" if figures.error > CATALOG[result.row.model].tolerance else ""


def _setting(result: Result) -> str:
    return f"{result.simd}, {result.threads} thread{'s' * (result.threads > 1)}"


def times_head(runtimes: list[str]) -> str:
    return table_head(
        "Model", "Run on", *(f"{name}, ms" for name in runtimes), "Ratio", "Quartiles"
    )


def times_line(result: Result, runtimes: list[str]) -> str:
    cells = [result.row.title, _setting(result)]
    for figures in map(result.figures.get, runtimes):
        cells.append(_milliseconds(figures) + _dagger(result, figures) if figures else "–")
    if OURS not in result.figures or not result.rivals:
        return table_line([*cells, "–", "–"])
    low, ratio, high = result.ratio_quartiles()
    return table_line([*cells, f"**{ratio:.2f}**", f"{low:.2f}–{high:.2f}"])


def ratio_table(results: list[Result], with_mean: bool = False) -> str:
    """A line for each row, and a column for each setting. A ratio that meets its goal is bold."""
    settings = list(dict.fromkeys(map(_setting, results)))
    found = {(result.row, _setting(result)): result for result in results if result.rivals}

    def cell(result: Result | None) -> str:
        if result is None:
            return "–"
        bold = "**" if round(result.ratio, 2) >= result.row.goal else ""
        return f"{bold}{result.ratio:.2f}{bold}{_dagger(result, result.fastest_rival)}"

    lines = [table_head("Model", "onnxd, ms", *settings, "Goal")]
    for row in dict.fromkeys(result.row for result in results):
        first = next(result for result in results if result.row == row)
        ratios = [cell(found.get((row, setting))) for setting in settings]
        lines.append(table_line([row.title, _milliseconds(first.figures[OURS]), *ratios, row.goal]))
    if with_mean:
        means = [
            statistics.geometric_mean(r.ratio for (_, s), r in found.items() if s == setting)
            for setting in settings
        ]
        lines.append(table_line(["Geometric mean", "", *(f"{m:.2f}" for m in means), MEAN_GOAL]))
    return "\n".join(lines)


def loading_table(results: list[Result]) -> str:
    """One line for each model, from its first row at the most threads."""
    threads = max(result.threads for result in results)
    firsts: dict[str, Result] = {}
    for result in results:
        if result.threads == threads and result.simd == SIMD:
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
    results = [result for result in results if result.simd == SIMD]
    titles = list(dict.fromkeys(result.row.title for result in results))
    threads = sorted({result.threads for result in results})
    colours = ["#8bb8e8", "#1f5fa8", "#0b2c50"]
    left, top, bar, width = 210, 58, 11, 740
    pitch = bar * len(threads) + 8
    bottom = top + pitch * len(titles)
    unit = (width - left - 50) / max(2, *(result.ratio for result in results))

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
        ratio = result.ratio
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
