"""Findings, and the exceptions. All can be pickled, so they cross multiprocessing's pipes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A warning or an error about a model."""

    severity: Literal["warning", "error"]
    code: str
    """Stable, such as "tensor-size-mismatch"."""
    place: str
    """For people: 'initializer "stem.weight"'."""
    path: str
    """For programs: "graph.initializer[3]". Empty for the file as a whole."""
    message: str
    advice: str
    """For an error, what to do, if that is known. For a warning, how the model was read."""

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" + (f". {self.advice}" if self.advice else "")


def list_findings(findings: Sequence[Finding]) -> str:
    return "".join(f"\n  {finding.severity} [{finding.code}] {finding}" for finding in findings)


class Error(RuntimeError):
    """The base of onnxd's exceptions."""


class ModelError(Error):
    """A model was refused. `findings` has every cause."""

    def __init__(self, message: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message + list_findings(findings))
        self.findings = list(findings)


class RunError(Error):
    """A run failed. `code` is a gRPC status name, such as "RESOURCE_EXHAUSTED" or "CANCELLED"."""

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.code = code


class InvalidArgument(RunError, ValueError):
    """A run was given names or values that the model does not take."""


class ServerError(Error):
    """The onnxd program failed, or a server could not be reached or denied a call."""


def run_error(code: str, message: str) -> RunError:
    """The compiled module makes its exceptions with this."""
    return (InvalidArgument if code == "INVALID_ARGUMENT" else RunError)(message, code)
