"""The cache of built models, in the layout of ONNX's test data. Reading it needs no exporter.

    python -m tests.models.zoo [NAME...]    builds what is missing, in the models environment

A model's folder holds model.onnx, any external data, and test_data_set_N/ with input_N.pb and
output_N.pb. The outputs are ONNX Runtime's, unless the catalog asks for a float64 evaluation.
Delete a folder to have it built again.
"""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from tests.models.catalog import CATALOG

Tensors = dict[str, np.ndarray]

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxd" / "models"
MODELS_PYTHON = CACHE.parent / "venv-models" / "bin" / "python"
RIVALS_PYTHON = CACHE.parent / "venv-rivals" / "bin" / "python"


def model_path(name: str) -> Path:
    return CACHE / name / "model.onnx"


def model_files(name: str) -> list[Path]:
    """The model and its external data."""
    return sorted(path for path in (CACHE / name).iterdir() if path.is_file())


def data_sets(name: str) -> list[tuple[Tensors, Tensors]]:
    """Each sample's inputs, and the outputs expected for them."""
    folders = sorted((CACHE / name).glob("test_data_set_*"))
    return [(_read(folder, "input"), _read(folder, "output")) for folder in folders]


def for_onnx_runtime(path: Path) -> Path | bytes:
    """The model, with a locale for StringNormalizer. Many machines lack its en_US.UTF-8."""
    model = onnx.load(path, load_external_data=False)
    normalizers = [node for node in model.graph.node if node.op_type == "StringNormalizer"]
    for node in normalizers:
        node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
    return model.SerializeToString() if normalizers else path


def reference_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    # Without VNNI, ONNX Runtime's default 8-bit kernels saturate their 16-bit sums.
    options.add_session_config_entry("session.x64quantprecision", "1")
    model = onnx.load(path, load_external_data=False)
    levels = [
        attribute
        for node in model.graph.node
        for attribute in node.attribute
        if node.op_type == "MatMulNBits" and attribute.name == "accuracy_level"
    ]
    if not levels:
        return onnxruntime.InferenceSession(for_onnx_runtime(path), options)
    # A higher level lets ONNX Runtime round the activations to int8. onnxd does so too, but
    # ties round differently, so both are measured against float32.
    for level in levels:
        level.i = 1
    folder_key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder_key, str(path.parent))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_reference(session: onnxruntime.InferenceSession, inputs: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(as_tensor, session.run(None, inputs)), strict=True))


def as_tensor(output: Any) -> np.ndarray:
    """ZipMap's list of dictionaries becomes the table of probabilities that onnxd serves."""
    if isinstance(output, list):
        return np.array([list(row.values()) for row in output], np.float32)
    return output


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest error as a share of the largest expected value.

    Another shape, a NaN, or any difference in integers or strings counts as infinite.
    """
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype.kind == "O":
        actual, expected = _encoded(actual), _encoded(expected)
    if np.array_equal(actual, expected):
        return 0.0
    if expected.dtype.kind != "f":
        return np.inf
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    return np.inf if np.isnan(error) else float(error)


def _encoded(strings: np.ndarray) -> np.ndarray:
    return np.array([s.encode() if isinstance(s, str) else s for s in strings.flat], object)


def _read(folder: Path, kind: str) -> Tensors:
    count = len(list(folder.glob(f"{kind}_*.pb")))
    protos = [onnx.load_tensor(folder / f"{kind}_{index}.pb") for index in range(count)]
    return {proto.name: numpy_helper.to_array(proto) for proto in protos}


def _write(folder: Path, kind: str, tensors: Tensors) -> None:
    for index, (name, value) in enumerate(tensors.items()):
        onnx.save_tensor(numpy_helper.from_array(value, name), folder / f"{kind}_{index}.pb")


def build(name: str) -> None:
    """Builds one model in this process. Its folder appears whole or not at all."""
    recipe = CATALOG[name]
    module, function = recipe.builder.split(".")
    builder = getattr(importlib.import_module(f"tests.models.builders.{module}"), function)
    staging = CACHE / f".{name}"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    samples = builder(staging / "model.onnx", *recipe.arguments)
    session = reference_session(staging / "model.onnx")
    for index, sample in enumerate(samples):
        inputs = {value.name: sample[value.name] for value in session.get_inputs()}
        folder = staging / f"test_data_set_{index}"
        folder.mkdir()
        _write(folder, "input", inputs)
        if recipe.expected_in_float64:
            from tests.models import float64

            outputs = float64.run(staging / "model.onnx", inputs)
        else:
            outputs = run_reference(session, inputs)
        _write(folder, "output", outputs)
    staging.rename(CACHE / name)


def ensure(names: list[str]) -> list[str]:
    """Builds the missing models and returns those that failed.

    Each gets its own process, since PyTorch and TensorFlow cannot safely share one.
    """
    failed = []
    for name in names:
        if not model_path(name).exists():
            print(f"Building {name}: {CATALOG[name].description}", flush=True)
            code = f"from tests.models.zoo import build; build({name!r})"
            if subprocess.run([sys.executable, "-c", code]).returncode != 0:
                failed.append(name)
    return failed


if __name__ == "__main__":
    if failures := ensure(sys.argv[1:] or list(CATALOG)):
        sys.exit(f"Could not build: {', '.join(failures)}")
