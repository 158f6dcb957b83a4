"""InferenceSession, with the plain API of ONNX Runtime's."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxd import _engine
from onnxd._errors import Finding, ModelError
from onnxd._options import CPU_PROVIDER, GraphOptimizationLevel, RunOptions, SessionOptions
from onnxd._values import convert_inputs, output_converter

Providers = Sequence[str | tuple[str, Mapping[Any, Any]]]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    """In ONNX's notation, such as "tensor(float)"."""
    shape: list[int | str | None]
    """A size, a name or None for each axis. Empty for a sequence, a map or an unknown rank."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _load(model: object, options: SessionOptions) -> _engine.Session:
    if isinstance(model, str | os.PathLike):
        source, is_path = os.fsencode(model), True
        if b"\0" in source:
            raise ValueError("the model's path holds a null character")
        # Overriding an initializer reads the file again, perhaps from another working directory.
        source = os.path.join(os.getcwdb(), source) if not os.path.isabs(source) else source
    elif isinstance(model, bytes | bytearray | memoryview):
        source, is_path = bytes(model), False
    else:
        raise TypeError(f"the model must be a path or bytes, but is a {type(model).__name__}")
    if options.precision not in ("float32", "bf16"):
        raise ValueError(f'precision must be "float32" or "bf16", but is {options.precision!r}')
    limits = _engine.Limits()
    for name in (name for name in dir(limits) if name.startswith("max_")):
        setattr(limits, name, getattr(options, name))
    return _engine.Session.load(
        source,
        is_path,
        min(max(options.intra_op_num_threads, 0), _engine.available_cpus()),
        limits,
        rewrites=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        bf16=options.precision == "bf16",
    )


def _warn_of_providers(providers: Providers | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider if isinstance(provider, str) else provider[0]
        if name != CPU_PROVIDER:
            warnings.warn(f"onnxd has no provider {name!r}, and runs on the CPU", stacklevel=3)


class InferenceSession:
    """A loaded model. Any number of threads may run it at once.

    Raises ModelError, with every cause, if the model is refused. The warnings about one that runs
    are in `findings`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str] | os.PathLike[bytes],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(self._options, SessionOptions):
            raise TypeError(f"sess_options must be an onnxd.SessionOptions, not {sess_options!r}")
        _warn_of_providers(providers)
        for name in "enable_profiling", "optimized_model_filepath":
            if getattr(self._options, name):
                warnings.warn(f"onnxd writes no file for SessionOptions.{name}", stacklevel=2)

        self._session = _load(path_or_bytes, self._options)
        self.findings = [Finding(**fields) for fields in self._session.findings()]
        if not self._session.is_loaded():
            is_path = isinstance(path_or_bytes, str | os.PathLike)
            name = os.fsdecode(path_or_bytes) if is_path else "the model"
            raise ModelError(f"{name} was refused:", self.findings)

        self._inputs = {spec["name"]: spec for spec in self._session.input_specs()}
        self._maps = {arg.name for arg in self.get_inputs() if arg.type.startswith("map")}
        outputs = self._session.output_specs()
        self._output_names = [spec["name"] for spec in outputs]
        self._converters = {
            spec["name"]: converter for spec in outputs if (converter := output_converter(spec))
        }

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them. Raises InvalidArgument or another RunError.

        A tensor is an array, a sequence a list, a map a dict, and an empty optional None.
        """
        if output_names is not None:
            if isinstance(output_names, str):
                raise TypeError(f"output_names must be a list, such as [{output_names!r}], or None")
            if len(output_names) > 1 and len(set(output_names)) < len(output_names):
                distinct = list(set(output_names))
                values = self.run(distinct, input_feed, run_options)
                return [values[distinct.index(name)] for name in output_names]
        control = None if run_options is None else run_options._control
        outputs = self._session.run(output_names, input_feed, control)
        if outputs is None:
            converted = convert_inputs(input_feed, self._inputs, self._maps)
            outputs = self._session.run(output_names, converted, control)
            assert outputs is not None
        if self._converters:
            for index, name in enumerate(output_names or self._output_names):
                if name in self._converters:
                    outputs[index] = self._converters[name](outputs[index])
        return outputs

    def get_inputs(self) -> list[NodeArg]:
        """The inputs, less the initializers."""
        return [NodeArg(*fields) for fields in self._session.inputs()]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(*fields) for fields in self._session.outputs()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg(*fields) for fields in self._session.overridable_initializers()]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**self._session.metadata())

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        _warn_of_providers(providers)

    def end_profiling(self) -> str:
        """The profile's path, which is empty since onnxd writes none."""
        return ""

    def disable_fallback(self) -> None:
        """Does nothing: there is one provider."""

    def enable_fallback(self) -> None:
        """Does nothing: there is one provider."""
