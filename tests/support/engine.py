"""The engine, in process, through the compiled module of the Python package.

Unlike onnxd.InferenceSession, this shows a model as the server sees it, with maps as tensors.
"""

import contextlib
import copy
import functools
import importlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

BUILD = Path(os.environ.get("ONNXD_BUILD_DIR", Path(__file__).parents[2] / "build"))
sys.path.insert(0, str(BUILD / "python"))

Source = onnx.ModelProto | bytes | str | Path
# An array, a list of arrays for a sequence, None for an empty optional, or the proto of any.
Inputs = Mapping[str, Any]


@functools.cache
def package() -> Any:
    """The package onnxd. Those who only build models with this file do not need it."""
    return importlib.import_module("onnxd")


def testing() -> Any:
    """What engine_binding.cc and decoder_binding.cc add to the compiled module."""
    return package()._engine.testing


def media() -> Any:
    """The module of tests/support/media_binding.cc."""
    return importlib.import_module("onnxd_test_images")


@dataclass
class Finding:
    severity: str
    code: str
    path: str
    text: str


@dataclass
class Spec:
    name: str
    type: str
    is_sequence: bool
    optional: bool
    has_default: bool
    class_labels: np.ndarray | None


@dataclass
class Report:
    verdict: str = ""
    rows_independent: bool = False
    batching_obstacle: str = ""
    packs_tokens: bool = False
    parameters: int = 0
    flops: float = 0
    findings: list[Finding] = field(default_factory=list)
    inputs: list[Spec] = field(default_factory=list)
    outputs: list[Spec] = field(default_factory=list)

    @property
    def codes(self) -> list[str]:
        return [finding.code for finding in self.findings]

    @property
    def text(self) -> str:
        return "\n".join(f"[{finding.code}] {finding.text}" for finding in self.findings)


@dataclass
class Step:
    op_type: str
    place: str
    output: str
    seconds: float
    flops: float
    rewrites: list[str]


@dataclass
class Operator:
    domain: str
    name: str
    versions: list[int]
    types: str
    note: str


class Refused(Exception):
    def __init__(self, report: Report) -> None:
        super().__init__(report.text)
        self.report = report


class RunError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code


@contextlib.contextmanager
def run_errors() -> Iterator[None]:
    """Turns the package's RunError into ours, whose text starts with the code."""
    try:
        yield
    except package().RunError as error:
        raise RunError(error.code, str(error)) from None


def within(timeout: float) -> Any:
    """A control for one call. 0 means no deadline."""
    control = package()._engine.Control()
    control.timeout = timeout
    return control


def read_findings(findings: list[dict[str, str]]) -> list[Finding]:
    public = (package().Finding(**fields) for fields in findings)
    return [Finding(f.severity, f.code, f.path, str(f)) for f in public]


def to_proto(array: Any) -> onnx.TensorProto:
    array = np.asarray(array)
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind in "SU" else array)


def _read_specs(specs: list[dict[str, Any]]) -> list[Spec]:
    return [Spec(**{name: spec[name] for name in Spec.__annotations__}) for spec in specs]


class Model:
    """A loaded or refused model. One thread at a time may use it."""

    def __init__(
        self,
        source: Source,
        threads: int,
        rewrites: bool,
        limits: Mapping[str, int],
        timeout: float = 0,
        bf16: bool = False,
    ):
        if isinstance(source, onnx.ModelProto):
            source = source.SerializeToString()
        module = package()._engine
        bounds = module.Limits()
        for name, value in limits.items():
            setattr(bounds, name, value)
        is_path = not isinstance(source, bytes)
        # Work is partitioned for `threads`, however few CPUs there are.
        self._session = module.Session.load(
            os.fsencode(source), is_path, max(threads, 1), bounds, rewrites, bf16, within(timeout)
        )
        inputs, outputs = self._session.input_specs(), self._session.output_specs()
        self._input_types = {spec["name"]: spec["element_type"] for spec in inputs}
        self._converters = {
            spec["name"]: package()._values.output_converter(spec | {"class_labels": None})
            for spec in outputs
        }
        self.report = Report(
            **testing().summary(self._session),
            findings=read_findings(self._session.findings()),
            inputs=_read_specs(inputs),
            outputs=_read_specs(outputs),
        )
        self.bind({})

    def bind(self, inputs: Inputs | list[Inputs], outputs: Sequence[str] = ()) -> None:
        """Sets the inputs of the following calls of execute(), and the outputs if not all.

        A list holds requests that run together.
        """
        self._wanted, self._together = outputs, isinstance(inputs, list)
        with run_errors():
            self._requests = [
                {name: self._convert(name, v) for name, v in request.items() if v is not None}
                for request in (inputs if isinstance(inputs, list) else [inputs])
            ]

    def _convert(self, name: str, value: Any) -> Any:
        plain, element_type = package()._values.plain, self._input_types.get(name, 1)
        if isinstance(value, onnx.OptionalProto):
            present = [item for key, item in value.ListFields() if key.name.endswith("_value")]
            value = present[0] if present else None
        if isinstance(value, onnx.SequenceProto):
            value = list(value.tensor_values)
        if isinstance(value, list):
            items = [self._convert(name, item) for item in value]
            return package()._engine.Value.sequence(items, element_type)
        if isinstance(value, onnx.TensorProto):
            return testing().parse_tensor(value.SerializeToString())
        return None if value is None else plain(np.asarray(value))

    def execute(self, timeout: float = 0) -> None:
        """Runs on the bound inputs."""
        self._results: list[Any] = []
        with run_errors():
            if self._together:
                self._results, _ = self._run_for_tests(timeout, profile=False)
            else:
                self._results = self._session.run(self._wanted, self._requests[0], within(timeout))

    def _run_for_tests(self, timeout: float, profile: bool) -> Any:
        arguments = (self._wanted, self._requests, self._together, profile, within(timeout))
        return testing().run(self._session, *arguments)

    def run(self, inputs: Inputs, timeout: float = 0, outputs: Sequence[str] = ()) -> list[Any]:
        """The named outputs, or else all in the model's order. Strings are str."""
        self.bind(inputs, outputs)
        self.execute(timeout)
        return self.results()

    def run_together(
        self, requests: list[Inputs], timeout: float = 0, outputs: Sequence[str] = ()
    ) -> list[list[Any]]:
        """What run() gives for each request, from one call of Model::RunTogether."""
        self.bind(requests, outputs)
        self.execute(timeout)
        results, count = self.results(), len(outputs or self.report.outputs)
        return [results[first : first + count] for first in range(0, len(results), count)]

    def results(self) -> list[Any]:
        """The outputs of the last call of execute(), as copies that the budget does not count."""
        converters = [self._converters[name] for name in self._wanted or self._converters]
        return [
            copy.deepcopy(convert(value) if convert else value)
            for value, convert in zip(self._results, itertools.cycle(converters))
        ]

    def profile(self, inputs: Inputs | list[Inputs], outputs: Sequence[str] = ()) -> list[Step]:
        """The steps of a warm run."""
        self.bind(inputs, outputs)
        self.execute()
        with run_errors():
            self._results, steps = self._run_for_tests(0, profile=True)
        return [Step(*step) for step in steps]


def cpu_has_bf16() -> bool:
    """Whether the manual says that precision bf16 takes effect on this CPU."""
    return {"AuthenticAMD", "avx512_bf16"} <= set(Path("/proc/cpuinfo").read_text().split())


def load(
    source: Source, threads: int = 1, rewrites: bool = True, bf16: bool = False, **limits: int
) -> Model:
    model = Model(source, threads, rewrites, limits, bf16=bf16)
    if model.report.verdict == "rejected":
        raise Refused(model.report)
    return model


def check(source: Source, **limits: int) -> Report:
    return Model(source, 1, True, limits).report


def operators() -> list[Operator]:
    return [Operator(*fields) for fields in testing().operators()]


def memory_in_use() -> int:
    return int(testing().memory_in_use())


@contextlib.contextmanager
def memory_budget(size: int) -> Iterator[None]:
    module = package()._engine
    before = module.memory_budget()
    module.set_memory_budget(size)
    try:
        yield
    finally:
        module.set_memory_budget(before)


def _make_model(
    graph: onnx.GraphProto, opset: int, constants: Inputs | None, domains: Mapping[str, int] | None
) -> onnx.ModelProto:
    for name, array in (constants or {}).items():
        tensor = array if isinstance(array, onnx.TensorProto) else to_proto(array)
        graph.initializer.add().CopyFrom(tensor)
        graph.initializer[-1].name = name
    opsets = {"": opset, "ai.onnx.ml": 3, "com.microsoft": 1, **(domains or {})}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def text_model(
    graph: str,
    opset: int = 17,
    initializers: Inputs | None = None,
    domains: Mapping[str, int] | None = None,
) -> onnx.ModelProto:
    """A model from a graph in ONNX's text syntax."""
    return _make_model(onnx.parser.parse_graph(graph), opset, initializers, domains)


def node_model(
    op_type: str,
    inputs: Inputs,
    opset: int = 17,
    constants: Inputs | None = None,
    outputs: int | Sequence[str] = 1,
    order: Sequence[str] | None = None,
    domain: str = "",
    **attributes: Any,
) -> onnx.ModelProto:
    """A model of one node, with outputs y0, y1 and so on.

    The node reads `inputs` and then `constants`, or else the names in `order`. A value of None, or
    an empty name, leaves an input out. `opset` is that of the node's domain.
    """
    operands = {**inputs, **(constants or {})}
    names = order or [name if value is not None else "" for name, value in operands.items()]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else list(outputs)
    fed = {name: to_proto(value) for name, value in inputs.items() if value is not None}
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, name="subject", domain=domain, **attributes)],
        op_type,
        [helper.make_tensor_value_info(name, t.data_type, t.dims) for name, t in fed.items()],
        [onnx.ValueInfoProto(name=name) for name in results if name],
    )
    given = {name: value for name, value in (constants or {}).items() if value is not None}
    domains = {domain: min(opset, 1 if domain == "com.microsoft" else 5)} if domain else None
    return _make_model(graph, 17 if domain else opset, given, domains)
