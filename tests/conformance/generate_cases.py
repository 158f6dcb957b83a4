"""Writes ONNX's backend cases to the user's cache folder. The package ships only their generators.

The generators seed numpy's global generator themselves, so every run writes the same files.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxd"


def generated_folder() -> Path:
    """The folder with a subfolder for each suite, written on first use."""
    folder = CACHE / f"onnx-{onnx.__version__}-cases"
    if folder.exists():
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            # In a process of their own, since the generators change numpy's global state.
            subprocess.run([sys.executable, "-P", __file__, partial], check=True)
            partial.rename(folder)
    return folder


def _serialize(value: Any, info: onnx.ValueInfoProto) -> bytes:
    if info.type.HasField("sequence_type"):
        return numpy_helper.from_list(value, info.name).SerializeToString()
    if info.type.HasField("optional_type"):
        return numpy_helper.from_optional(value, info.name).SerializeToString()
    if isinstance(value, onnx.TensorProto):
        return value.SerializeToString()
    return numpy_helper.from_array(value, info.name).SerializeToString()


def _write_case(case: Any, folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "model.onnx").write_bytes(case.model.SerializeToString())
    (folder / "data.json").write_text(json.dumps({"rtol": case.rtol, "atol": case.atol}))
    graph = case.model.graph
    for number, (inputs, outputs) in enumerate(case.data_sets):
        data = folder / f"test_data_set_{number}"
        data.mkdir()
        for kind, values, infos in (
            ("input", inputs, graph.input),
            ("output", outputs, graph.output),
        ):
            for i, value in enumerate(values):
                (data / f"{kind}_{i}.pb").write_bytes(_serialize(value, infos[i]))


def _write_all(folder: Path) -> None:
    from onnx.backend.test.case import model, node

    # Many generators overflow or divide by zero on purpose.
    warnings.simplefilter("ignore")
    for case in [*node.collect_testcases(), *model.collect_testcases()]:
        if case.model is not None:  # The others are downloads.
            _write_case(case, folder / case.kind / case.name)


if __name__ == "__main__":
    _write_all(Path(sys.argv[1]))
