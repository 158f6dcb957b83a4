"""check and upload. They run the onnxd program, so they find just what a server would."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from onnxd._errors import Finding, ModelError, ServerError, list_findings
from onnxd._program import program_path

# A file, a folder, or a serialized model.
Model = str | os.PathLike[str] | bytes

_EXIT_USAGE = 2


@dataclass(frozen=True)
class Report:
    """What a check found. It is true unless the model is rejected."""

    verdict: Literal["runs", "runs_with_warning", "rejected"]
    findings: list[Finding]
    summary: dict[str, Any] = field(repr=False)
    """The inputs, outputs, operators and sizes, as `onnxd check --json` gives them."""

    @property
    def ok(self) -> bool:
        return self.verdict != "rejected"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.verdict + list_findings(self.findings)


@dataclass(frozen=True)
class Upload:
    """A model's version that a server has stored."""

    name: str
    version: int
    unchanged: bool
    """True if the server had the same files already, and made no new version."""
    report: Report


def as_flags(options: Mapping[str, object]) -> list[str]:
    """max_rank=8 is --max-rank=8. A list repeats its flag, and None leaves it out."""
    flags = []
    for name, given in options.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, bool):
                value = str(value).lower()
            elif isinstance(value, os.PathLike):
                value = os.fspath(value)
            if value is not None:
                flags.append(f"--{name.replace('_', '-')}={value}")
    return flags


def _as_setting(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    return json.dumps(value, default=_from_numpy)


def _from_numpy(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a setting cannot hold a {type(value).__name__}")


@contextlib.contextmanager
def _as_path(model: Model) -> Iterator[str]:
    if isinstance(model, bytes | bytearray | memoryview):
        with tempfile.TemporaryDirectory(prefix="onnxd-") as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(model)
            yield str(path)
    elif isinstance(model, str | os.PathLike):
        os.stat(model)  # Raises FileNotFoundError.
        yield os.path.abspath(model)
    else:
        raise TypeError(f"the model must be a path or bytes, but is a {type(model).__name__}")


def _run(command: str, model: Model, options: Mapping[str, object]) -> dict[str, Any]:
    with _as_path(model) as path:
        arguments = [str(program_path()), command, path, "--json", "--all", *as_flags(options)]
        done = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        result: dict[str, Any] = json.loads(done.stdout)
    except ValueError:
        printed = done.stderr.decode(errors="replace").strip()
        result = {"error": printed or f"onnxd {command} ended with {done.returncode}"}
    if "error" in result:
        raise (ValueError if done.returncode == _EXIT_USAGE else ServerError)(result["error"])
    return result


def _read_report(result: Mapping[str, Any]) -> Report:
    names = [known.name for known in fields(Finding)]
    findings = [Finding(*(found.get(name, "") for name in names)) for found in result["findings"]]
    return Report(result["verdict"], findings, result.get("summary", {}))


def check(model: Model, **options: object) -> Report:
    """Says whether a model runs, and what is wrong with it if not.

    `model` is an .onnx file, its folder, a repository, or bytes. `options` are flags of
    `onnxd check`, such as fix="standard.onnx".
    """
    return _read_report(_run("check", model, options))


def upload(
    model: Model,
    name: str | None = None,
    *,
    server: str | None = None,
    settings: Mapping[str, object] | None = None,
    **options: object,
) -> Upload:
    """Sends a file, a folder or bytes to a server, and returns once the model is served.

    `server` is the HOST:PORT of its gRPC port; by default ONNXD_SERVER, or else 127.0.0.1:8001.
    `settings` change those of onnxd.json. `options` are flags of `onnxd upload`, such as canary=10.
    Raises ModelError, with the findings, if the model is refused.
    """
    if name is None and isinstance(model, bytes | bytearray | memoryview):
        raise ValueError("a model that is given as bytes needs a name")
    changes = [f"{key}={_as_setting(value)}" for key, value in (settings or {}).items()]
    result = _run("upload", model, {"name": name, "server": server, "set": changes, **options})
    report = _read_report(result)
    if not report.ok:
        raise ModelError(f"{name or model!s} was refused:", report.findings)
    return Upload(result["name"], result["version"], result["unchanged"], report)
