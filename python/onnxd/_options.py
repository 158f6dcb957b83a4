"""ONNX Runtime's options. Those that only tune or log its own engine are kept, and do nothing."""

import enum
from dataclasses import dataclass, field
from typing import Literal

from onnxd import _engine

CPU_PROVIDER = "CPUExecutionProvider"
_DEFAULT_LIMITS = _engine.Limits()


class GraphOptimizationLevel(enum.IntEnum):
    """ORT_DISABLE_ALL runs the graph node for node. Every other level applies all rewrites."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    """0 shares one thread for each CPU with the other sessions that leave this at 0."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL

    # onnxd's own, named after the flags of `onnxd serve`.
    precision: Literal["float32", "bf16"] = "float32"
    max_nodes: int = _DEFAULT_LIMITS.max_nodes
    max_rank: int = _DEFAULT_LIMITS.max_rank
    max_subgraph_depth: int = _DEFAULT_LIMITS.max_subgraph_depth
    max_function_depth: int = _DEFAULT_LIMITS.max_function_depth
    max_folded_bytes: int = _DEFAULT_LIMITS.max_folded_bytes
    max_folding_seconds: int = _DEFAULT_LIMITS.max_folding_seconds

    # These ask for files that onnxd does not write, so a session warns of them.
    enable_profiling: bool = False
    optimized_model_filepath: str = ""

    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Not needed: onnxd plans for each shape that it is given."""

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Not needed: onnxd plans for each shape that it is given."""


class RunOptions:
    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self._control = _engine.Control()

    @property
    def terminate(self) -> bool:
        """While true, runs with these options fail, those in progress included."""
        return self._control.terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._control.terminate = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f'the options have no entry "{key}"')
    return entries[key]


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Does nothing: a session logs nothing."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: a session logs nothing."""


def disable_telemetry_events() -> None:
    """Does nothing: onnxd reports to nobody."""


def set_memory_budget(size: int) -> None:
    """Bounds the bytes of all sessions' weights, activations and outputs in this process.

    It starts at nine tenths of the machine's memory, or of the container's.
    """
    if size <= 0:
        raise ValueError(f"the memory budget must be positive, but is {size}")
    _engine.set_memory_budget(size)
