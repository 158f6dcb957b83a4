"""The compiled module, from python/binding."""

from collections.abc import Iterable
from typing import Any, TypedDict

import numpy.typing as npt

version: str

class Spec(TypedDict):
    """An input or output as the engine has it, with maps as tensors."""

    name: str
    type: str
    element_type: int
    element_name: str
    is_sequence: bool
    optional: bool
    has_default: bool
    class_labels: npt.NDArray[Any] | None

class Value:
    @staticmethod
    def reinterpret(bits: npt.NDArray[Any], element_type: int, /) -> Value: ...
    @staticmethod
    def sequence(items: list[npt.NDArray[Any] | Value], type_if_empty: int, /) -> Value: ...

class Limits:
    max_nodes: int
    max_rank: int
    max_subgraph_depth: int
    max_function_depth: int
    max_folded_bytes: int
    max_folding_seconds: int

class Control:
    terminate: bool
    timeout: float

class Session:
    @staticmethod
    def load(
        source: bytes,
        is_path: bool,
        threads: int,
        limits: Limits,
        rewrites: bool,
        bf16: bool,
        control: Control | None = None,
    ) -> Session: ...
    def run(
        self, names: Iterable[str] | None, inputs: object, control: Control | None
    ) -> list[Any] | None: ...
    def is_loaded(self) -> bool: ...
    def findings(self) -> list[dict[str, Any]]: ...
    def input_specs(self) -> list[Spec]: ...
    def output_specs(self) -> list[Spec]: ...
    def inputs(self) -> list[tuple[str, str, list[int | str | None]]]: ...
    def outputs(self) -> list[tuple[str, str, list[int | str | None]]]: ...
    def overridable_initializers(self) -> list[tuple[str, str, list[int | str | None]]]: ...
    def metadata(self) -> dict[str, Any]: ...

def zip_map(labels: tuple[Any, ...], scores: npt.NDArray[Any], /) -> list[dict[Any, float]]: ...
def available_cpus() -> int: ...
def memory_budget() -> int: ...
def set_memory_budget(size: int, /) -> None: ...
