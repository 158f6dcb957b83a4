"""Run, check and serve ONNX models. InferenceSession takes the place of ONNX Runtime's."""

from onnxd import _engine
from onnxd._commands import Report, Upload, check, upload
from onnxd._errors import Error, Finding, InvalidArgument, ModelError, RunError, ServerError
from onnxd._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_memory_budget,
)
from onnxd._server import Server, serve
from onnxd._session import InferenceSession, ModelMetadata, NodeArg

__version__ = _engine.version

__all__ = [
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Finding",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "Report",
    "RunError",
    "RunOptions",
    "Server",
    "ServerError",
    "SessionOptions",
    "Upload",
    "check",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "serve",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_memory_budget",
    "upload",
]
