"""ONNX's own backend test cases."""

import functools
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tests.conformance.generate_cases import CACHE, generated_folder
from tests.support import oracle

SUITES = [
    generated_folder() / "node",
    generated_folder() / "simple",
    # ONNX has dropped these, which are the only cases at opset 6. install-deps.sh fetches them.
    CACHE / "onnx-pytorch-cases" / "pytorch-converted",
    CACHE / "onnx-pytorch-cases" / "pytorch-operator",
]
PROTOCOL_TYPES = {
    getattr(TensorProto, name)
    for name in """BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64
                   FLOAT16 BFLOAT16 FLOAT DOUBLE STRING""".split()  # noqa: SIM905
}


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.folder.name.removeprefix('test_')}"

    @property
    def suite(self) -> str:
        return self.folder.parent.name

    @property
    def path(self) -> Path:
        return self.folder / "model.onnx"

    @functools.cached_property
    def graph(self) -> onnx.GraphProto:
        return onnx.load(self.path).graph

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        constants = {tensor.name for tensor in self.graph.initializer}
        return [value for value in self.graph.input if value.name not in constants]

    @property
    def fits_protocol(self) -> bool:
        values = [*self.inputs, *self.graph.output]
        return all(value.type.tensor_type.elem_type in PROTOCOL_TYPES for value in values)

    def data_sets(self) -> list[tuple[dict[str, Any], list[Any]]]:
        """Named inputs and expected outputs. A sequence is a list, and an empty optional None."""
        return [
            (
                {v.name: _read(folder / f"input_{i}.pb", v) for i, v in enumerate(self.inputs)},
                [_read(folder / f"output_{i}.pb", v) for i, v in enumerate(self.graph.output)],
            )
            for folder in sorted(self.folder.glob("test_data_set_*"))
        ]

    def expectations(self) -> list[tuple[dict[str, Any], list[Any]]]:
        """The data sets, but with ONNX Runtime's outputs where the stored ones are disputed."""
        if self.name not in DISPUTED:
            return self.data_sets()
        model = onnx.load(self.path)
        return [(inputs, oracle.expected(model, inputs)) for inputs, _ in self.data_sets()]

    def assert_matches(self, actual: Any, expected: Any) -> None:
        """Compares kinds, types and shapes exactly, and values within ONNX's own tolerance."""
        if expected is None:
            assert actual is None
        elif isinstance(expected, list):
            assert isinstance(actual, list) and len(actual) == len(expected)
            for one, other in zip(actual, expected, strict=True):
                self.assert_matches(one, other)
        else:
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if self.name not in RANDOM:
                self._assert_values(actual, expected)

    def _assert_values(self, actual: np.ndarray, expected: np.ndarray) -> None:
        tolerance = {"rtol": 1e-3, "atol": 1e-7}
        if (settings := self.folder / "data.json").exists():
            tolerance = {key: json.loads(settings.read_text())[key] for key in tolerance}
        if self.name in ROUNDED | DISPUTED:
            tolerance["atol"] = 1e-6
        if expected.dtype.name == "bfloat16":
            tolerance["rtol"] = max(tolerance["rtol"], 2**-6)
        if expected.dtype == object:
            assert [_bytes(s) for s in actual.flat] == [_bytes(s) for s in expected.flat]
        elif "float" in expected.dtype.name:
            wide = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(*wide, tolerance["rtol"], tolerance["atol"])
        else:
            assert actual.tolist() == expected.tolist()


def _bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _read(path: Path, value: onnx.ValueInfoProto) -> Any:
    # A sequence of maps is ZipMap's output, which is served as a tensor.
    if value.type.HasField("sequence_type") and not value.type.sequence_type.elem_type.HasField(
        "map_type"
    ):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    if value.type.HasField("optional_type"):
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(path.read_bytes()))
    return numpy_helper.to_array(onnx.load_tensor(path))


CASES = [Case(folder) for suite in SUITES for folder in sorted(suite.iterdir())]

EXCEPTIONS = tomllib.loads((Path(__file__).parent / "exceptions.toml").read_text())
# For each case that must be refused, a word that the refusal must hold.
REFUSED = {name: group["mentions"] for group in EXCEPTIONS["refused"] for name in group["cases"]}
RANDOM = set(EXCEPTIONS["random"]["cases"])
ROUNDED = set(EXCEPTIONS["rounded"]["cases"])
DISPUTED = set(EXCEPTIONS["disputed"]["cases"])
NOT_PASSING = REFUSED.keys() | RANDOM | ROUNDED | DISPUTED
