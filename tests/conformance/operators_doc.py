"""Writes docs/operators.md from the engine's registry and ONNX's schemas."""

import collections
from pathlib import Path

import onnx

from tests.conformance import onnx_runtime_operators
from tests.conformance.backend_cases import CASES, EXCEPTIONS, NOT_PASSING
from tests.support import engine

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
# These never become steps of a run.
IMPORTED = {("ai.onnx", "Constant"), ("ai.onnx", "Identity")}
INTRODUCTION = """\
# Operators

<!-- Written by `make operators-doc`. -->

`onnxd check MODEL` says whether one model runs. This page lists everything that can.

*Versions* are the opsets in which an operator changed, and each runs with its own meaning. *Types*
are those of the main input in the newest version. An operator marked *function* runs as the graph
of simpler operators by which ONNX defines it.
"""

Key = tuple[str, str]


def _schemas() -> dict[Key, list[onnx.defs.OpSchema]]:
    schemas = collections.defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.deprecated:
            schemas[schema.domain or "ai.onnx", schema.name].append(schema)
    return schemas


def _has_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _numbers(versions: set[int]) -> str:
    return ", ".join(map(str, sorted(versions)))


def unsupported() -> dict[Key, set[int]]:
    """The versions of ONNX's operators that have neither an implementation nor a function body."""
    native = {(op.domain, op.name): set(op.versions) for op in engine.operators()}
    missing = {
        key: {s.since_version for s in versions if not _has_body(s)} - native.get(key, set())
        for key, versions in _schemas().items()
    }
    return {key: versions for key, versions in missing.items() if versions and key not in IMPORTED}


def _operator_tables() -> list[str]:
    native = {(op.domain, op.name): op for op in engine.operators()}
    schemas, missing = _schemas(), unsupported()
    rows = collections.defaultdict(list)
    for key in sorted(native.keys() | schemas.keys()):
        op = native.get(key)
        own = set(op.versions if op else [])
        others = {schema.since_version for schema in schemas[key]} - own - missing.get(key, set())
        if op:
            notes = [op.note, f"Function in {_numbers(others)}." if others else ""]
            # With no ONNX schema to narrow them, all types are registered and Infer checks them.
            is_open = not schemas[key] and "string" in op.types and "complex64" in op.types
            types = "as in ONNX Runtime" if is_open else op.types
            cells = [_numbers(own | others), types, " ".join(filter(None, notes))]
        elif others:
            cells = [_numbers(others), "any" if key in IMPORTED else "*function*", ""]
        else:
            continue
        rows[key[0]].append(f"| {key[1]} | {' | '.join(cells)} |\n")
    head = "| Operator | Versions | Types | Notes |\n|---|---|---|---|\n"
    return [f"## {domain}\n\n{head}{''.join(lines)}" for domain, lines in rows.items()]


def _conformance() -> str:
    lines = ["| Suite | Cases | Pass | Fit the protocol's types | Pass through the server |"]
    lines.append("|---|--:|--:|--:|--:|")
    for suite in dict.fromkeys(case.suite for case in CASES):
        cases = [case for case in CASES if case.suite == suite]
        passing = [case for case in cases if case.name not in NOT_PASSING]
        fitting = [sum(case.fits_protocol for case in group) for group in (cases, passing)]
        lines.append(f"| {suite} | {len(cases)} | {len(passing)} | {fitting[0]} | {fitting[1]} |")
    reasons = [
        f"- {len(group['cases'])} case{'s' * (len(group['cases']) != 1)}: {group['reason']}"
        for group in [
            *EXCEPTIONS["refused"],
            *(EXCEPTIONS[k] for k in ("random", "rounded", "disputed")),
        ]
    ]
    return (
        f"## Conformance\n\n`make test` runs the backend cases of ONNX {onnx.__version__}.\n\n"
        + "\n".join(lines)
        + "\n\nThe rest are named in [exceptions.toml](../tests/conformance/exceptions.toml):\n\n"
        + "\n".join(reasons)
        + "\n"
    )


def _left_out() -> str:
    rows = []
    for reason, names in sorted(onnx_runtime_operators.left_out().items(), key=lambda x: x[1]):
        why, _, advice = reason.rpartition(". ")
        rows.append(f"| {', '.join(names)} | {why[0].upper()}{why[1:]}. | {advice}. |\n")
    return (
        "### ONNX Runtime's operators that are left out\n\n"
        "These are in `com.microsoft`, unless a domain is named. A model that holds one is refused "
        "with the reason and the advice below.\n\n"
        "| Operators | Reason | What to do |\n|---|---|---|\n" + "".join(rows)
    )


def page() -> str:
    refused = [
        f"- {name} ({domain}, version {_numbers(versions)})\n"
        for (domain, name), versions in sorted(unsupported().items())
    ]
    sections = [
        INTRODUCTION,
        _conformance(),
        "## Not supported\n\n" + "".join(refused),
        _left_out(),
    ]
    return "\n".join(sections + _operator_tables())


if __name__ == "__main__":
    PAGE.write_text(page())
