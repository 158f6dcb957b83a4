"""The operators that ONNX Runtime adds to the standard, and what onnxd says of those it lacks."""

import collections

import numpy as np
from onnxruntime.capi import _pybind_state

from tests.support import engine

MICROSOFT = "com.microsoft"
REFUSAL = "onnxd does not run "


def names(domain: str) -> set[str]:
    """Those of a domain for which ONNX Runtime has a schema or a kernel."""
    schemas = {s.name for s in _pybind_state.get_all_operator_schema() if s.domain == domain}
    return schemas | {k.op_name for k in _pybind_state.get_all_opkernel_def() if k.domain == domain}


def unsupported(domain: str) -> list[str]:
    return sorted(names(domain) - {op.name for op in engine.operators() if op.domain == domain})


def reason(domain: str, name: str) -> str | None:
    """The reason and the advice in the finding that refuses the operator, if it gives them."""
    model = engine.node_model(name, {"x": np.zeros(1, np.float32)}, domain=domain)
    for finding in engine.check(model).findings:
        _, found, rest = finding.text.partition(f'{REFUSAL}"{name}": ')
        if found and finding.code == "unsupported-operator":
            return rest
    return None


def left_out() -> dict[str, list[str]]:
    """The operators that are left out, by reason. A domain that is left out whole is named once."""
    groups = collections.defaultdict(list)
    for domain in ["com.microsoft.nchwc", "com.ms.internal.nhwc"]:
        groups[reason(domain, "Conv") or ""].append(f"All of `{domain}`")
    for name in unsupported(MICROSOFT):
        groups[reason(MICROSOFT, name) or ""].append(name)
    return groups
