"""Holds the rule that dependencies point one way, by reading #include lines."""

import re
from pathlib import PurePath

# A folder may include its own files and those of later rows. Folders that share a row are peers,
# and may not include each other.
LAYERS = [
    ["python/binding", "server/cli"],
    ["server/grpc", "server/http"],
    ["server/net"],
    ["server/api"],
    ["server/lifecycle", "server/telemetry"],
    ["server/servables", "server/sources"],
    ["server/config"],
    ["server/store"],
    ["server/processors"],
    ["server/scheduler"],
    ["server/metrics"],
    ["server/common"],
    ["server"],
    ["engine/generation"],
    ["engine"],
    ["engine/import"],
    ["engine/runtime"],
    ["engine/rewrite"],
    ["engine/ops"],
    ["engine/kernels", "engine/codecs"],
    ["engine/weights"],
    ["engine/graph"],
    ["engine/tensor"],
    ["engine/base"],
]
DEPTH = {folder: depth for depth, row in enumerate(LAYERS) for folder in row}

# Libraries that only some folders may see.
CONFINED = {
    "onnx/": ("engine/import",),
    "grpcpp/": ("server/grpc", "server/cli"),
}

INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def _layer(path: str) -> str | None:
    return next((str(folder) for folder in PurePath(path).parents if str(folder) in DEPTH), None)


def violations(path: str, text: str) -> list[str]:
    """What is wrong with the includes of the file at `path`, relative to the project's root."""
    own = _layer(path)
    if own is None:
        return []
    problems = []
    for included in INCLUDE.findall(text):
        other = _layer(included)
        if other is not None and other != own and DEPTH[other] <= DEPTH[own]:
            problems.append(f"{path}: {own}/ may not include {included}, which is not below it")
        for library, folders in CONFINED.items():
            if included.startswith(library) and own not in folders:
                problems.append(f"{path}: only {' and '.join(folders)} may include {included}")
    return problems
