"""The engine, in process. Models are loaded the way uploads are."""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

BUILD = Path(os.environ.get("ONNXD_BUILD_DIR", Path(__file__).parents[2] / "build"))
LIMITS = (
    "max_nodes",
    "max_rank",
    "max_subgraph_depth",
    "max_function_depth",
    "max_folded_bytes",
    "max_folding_seconds",
)

Source = onnx.ModelProto | bytes | str | Path
# An array, a list of arrays for a sequence, None for an empty optional, or the proto of any.
Inputs = Mapping[str, Any]


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(BUILD / "lib" / "libonnxd_test_engine.so"))
    pointer, text, number = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
    signatures: dict[str, list[Any]] = {
        "ReplyCount": [number, pointer],
        "ReplySize": [number, pointer, number],
        "ReplyData": [pointer, pointer, number],
        "ReplyFree": [None, pointer],
        "SessionOpen": [pointer, text, number, number, number, pointer, ctypes.c_double, number],
        "SessionClose": [None, pointer],
        "SessionReport": [pointer, pointer],
        "SessionClearInputs": [None, pointer],
        "SessionEndRequest": [None, pointer],
        "SessionWantOutput": [None, pointer, text],
        "SessionAddArray": [None, pointer, text, pointer],
        "SessionAddStrings": [pointer, pointer, text, number, pointer, text],
        "SessionAddProto": [pointer, pointer, text, number, text, number],
        "SessionRun": [pointer, pointer, ctypes.c_double],
        "SessionOutputs": [pointer, pointer],
        "SessionProfile": [pointer, pointer],
        "ListOperators": [pointer],
        "BytesInUse": [number],
        "ExchangeMemoryBudget": [number, number],
    }
    for name, (result, *arguments) in signatures.items():
        getattr(library, name).restype = result
        getattr(library, name).argtypes = arguments
    return library


def _read(reply: int) -> list[bytes]:
    library = _library()
    items = [
        ctypes.string_at(library.ReplyData(reply, i), library.ReplySize(reply, i))
        for i in range(library.ReplyCount(reply))
    ]
    library.ReplyFree(reply)
    return items


def _records(reply: int) -> Iterator[list[bytes]]:
    record: list[bytes] = []
    for item in _read(reply):
        if item == b"\x1e":
            yield record
            record = []
        else:
            record.append(item)


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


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


def _raise_failure(reply: int | None) -> None:
    if reply:
        raise RunError(*map(_text, _read(reply)))


@functools.lru_cache(maxsize=1024)
def _array_header(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes | None:
    """What SessionAddArray is told of an array. None for a type that it cannot take."""
    # A type of ml_dtypes has isbuiltin 2. One of NumPy's own has 1, but 0 once it was pickled.
    if dtype.kind not in "biuf" or dtype.isbuiltin == 2 or not dtype.isnative:
        return None
    numbers = (helper.np_dtype_to_tensor_dtype(dtype), len(shape), *shape)
    return struct.pack(f"{len(numbers)}q", *numbers) + name.encode()


def _address(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):  # Read-only or empty. This way takes five times as long.
        return array.ctypes.data


def to_proto(array: Any) -> onnx.TensorProto:
    array = np.asarray(array)
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind in "SU" else array)


def _to_array(tensor: onnx.TensorProto) -> np.ndarray:
    if tensor.data_type != onnx.TensorProto.STRING:
        return numpy_helper.to_array(tensor)
    return np.array([_text(item) for item in tensor.string_data], object).reshape(tensor.dims)


def _to_value(raw: bytes) -> Any:
    value = onnx.OptionalProto.FromString(raw)
    if value.HasField("sequence_value"):
        return [_to_array(item) for item in value.sequence_value.tensor_values]
    return _to_array(value.tensor_value) if value.HasField("tensor_value") else None


def _read_report(reply: int) -> Report:
    report = Report()
    for kind, *raw in _records(reply):
        fields = [_text(item) for item in raw]
        if kind == b"summary":
            report.verdict, independent, report.batching_obstacle, parameters, flops, packs = fields
            report.packs_tokens = packs == "1"
            report.rows_independent = independent == "1"
            report.parameters, report.flops = int(parameters), float(flops)
        elif kind == b"finding":
            report.findings.append(Finding(*fields))
        else:
            labels = _to_array(onnx.TensorProto.FromString(raw[5])) if raw[5] else None
            is_sequence, optional, has_default = (flag == "1" for flag in fields[2:5])
            spec = Spec(fields[0], fields[1], is_sequence, optional, has_default, labels)
            (report.inputs if kind == b"input" else report.outputs).append(spec)
    return report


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
        self._library = _library()
        if isinstance(source, onnx.ModelProto):
            source = source.SerializeToString()
        data, size = (
            (source, len(source)) if isinstance(source, bytes) else (os.fsencode(source), -1)
        )
        values = (ctypes.c_int64 * len(LIMITS))()
        for name, value in limits.items():
            values[LIMITS.index(name)] = value
        self._session = self._library.SessionOpen(
            data, size, threads, rewrites, values, timeout, bf16
        )
        self._borrowed: list[np.ndarray] = []
        self.report = _read_report(self._library.SessionReport(self._session))

    def __del__(self) -> None:
        self._library.SessionClose(self._session)

    def bind(self, inputs: Inputs | list[Inputs], outputs: Sequence[str] = ()) -> None:
        """Sets the inputs of the following calls of execute(), and the outputs if not all.

        A list holds requests that run together.
        """
        self._library.SessionClearInputs(self._session)
        for output in outputs:
            self._library.SessionWantOutput(self._session, output.encode())
        self._borrowed = []
        for request in inputs if isinstance(inputs, list) else [inputs]:
            for name, value in request.items():
                if not (isinstance(value, np.ndarray) and self._bind_plain(name, value)):
                    self._bind_proto(name, value)
            if isinstance(inputs, list):
                self._library.SessionEndRequest(self._session)

    def _bind_plain(self, name: str, array: np.ndarray) -> bool:
        """Numbers and plain text skip protobuf, which costs more than a small model's run."""
        if header := _array_header(name, array.dtype, array.shape):
            array = np.asarray(array, order="C")
            self._borrowed.append(array)
            self._library.SessionAddArray(self._session, header, _address(array))
            return True
        words = array.ravel().tolist() if array.dtype.kind in "OU" else []
        if set(map(type, words)) != {str} or (text := "\0".join(words)).count("\0") >= len(words):
            return False
        shape = struct.pack(f"{array.ndim}q", *array.shape)
        add = self._library.SessionAddStrings
        _raise_failure(add(self._session, name.encode(), array.ndim, shape, text.encode()))
        return True

    def _bind_proto(self, name: str, value: Any) -> None:
        if isinstance(value, onnx.OptionalProto):
            present = [item for key, item in value.ListFields() if key.name.endswith("_value")]
            value = present[0] if present else None
        if value is None:
            return
        if isinstance(value, list):
            value = onnx.SequenceProto(tensor_values=[to_proto(item) for item in value])
        if not isinstance(value, onnx.TensorProto | onnx.SequenceProto):
            value = to_proto(value)
        items = 0
        if isinstance(value, onnx.SequenceProto):
            items = (
                value.tensor_values[0].data_type if value.tensor_values else self._item_type(name)
            )
        raw = value.SerializeToString()
        _raise_failure(
            self._library.SessionAddProto(self._session, name.encode(), items, raw, len(raw))
        )

    def _item_type(self, name: str) -> int:
        declared = next(spec.type for spec in self.report.inputs if spec.name == name)
        element = declared.removeprefix("sequence of ").partition("[")[0]
        return int(
            helper.np_dtype_to_tensor_dtype(np.dtype("O" if element == "string" else element))
        )

    def execute(self, timeout: float = 0) -> None:
        """Runs on the bound inputs and converts nothing: what a benchmark should time."""
        _raise_failure(self._library.SessionRun(self._session, timeout))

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
        """The outputs of the last call of execute()."""
        return [_to_value(raw) for raw in _read(self._library.SessionOutputs(self._session))]

    def profile(self, inputs: Inputs | list[Inputs], outputs: Sequence[str] = ()) -> list[Step]:
        """The steps of a warm run."""
        self.bind(inputs, outputs)
        self.execute()
        return [
            Step(
                _text(op_type),
                _text(place),
                _text(output),
                float(seconds),
                float(flops),
                _text(rules).split(),
            )
            for op_type, place, output, seconds, flops, rules in _records(
                self._library.SessionProfile(self._session)
            )
        ]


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
    records = ([_text(item) for item in record] for record in _records(_library().ListOperators()))
    return [
        Operator(domain, name, [int(version) for version in versions.split(",")], types, note)
        for domain, name, versions, types, note in records
    ]


def memory_in_use() -> int:
    return int(_library().BytesInUse())


@contextlib.contextmanager
def memory_budget(size: int) -> Iterator[None]:
    before = _library().ExchangeMemoryBudget(size)
    try:
        yield
    finally:
        _library().ExchangeMemoryBudget(before)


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
