"""Inputs for the model fuzzer. As a pytest plugin, it records the models that tests load."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tests.conformance.backend_cases import CASES, Case
from tests.support import engine

OWN_CASES = Path(__file__).parents[1] / "cases"
MOST_BYTES = 32 << 10


def with_inputs(model: onnx.ModelProto, inputs: Mapping[str, Any]) -> bytes:
    """The model, with its input arrays as the initializers that fed_inputs.h describes."""
    carrier = onnx.ModelProto()
    for name, value in inputs.items():
        if isinstance(value, np.ndarray) and value.dtype.kind != "c":
            tensor = carrier.graph.initializer.add(doc_string="fed")
            tensor.MergeFrom(engine.to_proto(value))
            tensor.name = name
    # Serialized messages merge when they are joined.
    return model.SerializeToString() + carrier.SerializeToString()


def from_cases() -> Iterator[bytes]:
    """The project's own cases, the refused ones too, and ONNX's."""
    for path in sorted(OWN_CASES.glob("*/model.onnx")):
        yield path.read_bytes()
    own = [Case(folder.parent) for folder in sorted(OWN_CASES.glob("*/test_data_set_0"))]
    for case in [*own, *CASES]:
        if case.path.stat().st_size < MOST_BYTES and "external" not in case.name:
            yield with_inputs(onnx.load(case.path), case.data_sets()[0][0])


def save(seed: bytes, folder: Path) -> None:
    if len(seed) <= MOST_BYTES:
        (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


def pytest_configure() -> None:
    folder = Path(os.environ["ONNXD_RECORD_MODELS"])
    load, bind = engine.Model.__init__, engine.Model.bind

    def recording_load(self: Any, source: Any, *options: Any) -> None:
        load(self, source, *options)
        self.proto = source if isinstance(source, onnx.ModelProto) else None
        if self.proto is not None and self.report.verdict == "rejected":
            save(source.SerializeToString(), folder)

    def recording_bind(self: Any, inputs: Mapping[str, Any]) -> None:
        bind(self, inputs)
        if self.proto is not None:
            save(with_inputs(self.proto, inputs), folder)

    engine.Model.__init__, engine.Model.bind = recording_load, recording_bind  # type: ignore
