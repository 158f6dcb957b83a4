"""Reduces a failing case to a small one that fails the same comparison."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from tests.differential.case import Case, Feed
from tests.differential.onnx_runtime import all_values
from tests.support import engine

MAX_REDUCTIONS = 60


def _without_unused(case: Case, model: onnx.ModelProto, runs: list[Feed]) -> Case:
    graph = model.graph
    needed = {info.name for info in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(graph.node[index].input)
        else:
            del graph.node[index]
    for items in (graph.input, graph.initializer):
        for index in reversed(range(len(items))):
            if items[index].name not in needed:
                del items[index]
    runs = [{name: data for name, data in feed.items() if name in needed} for feed in runs]
    return replace(case, model=model, runs=runs)


def _declaration(
    name: str, data: np.ndarray, shape: Sequence[int | None] | None
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(data.dtype), shape)


def _fewer_runs(case: Case) -> Iterator[Case]:
    if case.threads > 1:
        yield replace(case, threads=1)
    for index in range(len(case.runs) if len(case.runs) > 1 else 0):
        yield replace(case, runs=case.runs[:index] + case.runs[index + 1 :])


def _fewer_nodes(case: Case) -> Iterator[Case]:
    nodes = list(case.model.graph.node)
    outputs = [info.name for info in case.model.graph.output]
    try:
        values = [all_values(case, feed) for feed in case.runs]
    except (engine.Refused, engine.RunError):
        values = []

    # End the graph at an earlier node, or drop all outputs but one.
    for name in (node.output[0] for node in nodes):
        if outputs != [name]:
            model = case.copy_of_model()
            del model.graph.output[:]
            output = _declaration(name, values[0][name], None) if values else None
            model.graph.output.append(output or onnx.ValueInfoProto(name=name))
            yield _without_unused(case, model, case.runs)

    # Feed a node's result as an input, with dynamic dimensions if the failure allows.
    for index in reversed(range(len(nodes) if values else 0)):
        name, data = nodes[index].output[0], values[0][nodes[index].output[0]]
        if len(nodes[index].output) > 1 or name in outputs:
            continue
        runs = [feed | {name: run[name]} for feed, run in zip(case.runs, values, strict=True)]
        for shape in ([None] * data.ndim, [size or None for size in data.shape]):
            model = case.copy_of_model()
            del model.graph.node[index]
            model.graph.input.append(_declaration(name, data, shape))
            yield _without_unused(case, model, runs)

    # Skip a node in the middle.
    for node in nodes:
        for source in node.input[:2] if node.output[0] not in outputs else []:
            model = case.copy_of_model()
            for reader in model.graph.node:
                reader.input[:] = [source if n == node.output[0] else n for n in reader.input]
            if model != case.model:
                yield _without_unused(case, model, case.runs)


def _simpler_data(case: Case) -> Iterator[Case]:
    for index, feed in enumerate(case.runs):
        changes = [
            {name: np.where(np.isfinite(data), data, 0).astype(data.dtype)}
            for name, data in feed.items()
            if not np.isfinite(data).all()
        ]
        # Halve every axis of one size together, which keeps the operands' shapes matching.
        for size in sorted({size for data in feed.values() for size in data.shape if size > 1}):
            for half in (slice(size // 2), slice(size // 2, None)):
                changes.append(
                    {
                        name: np.array(
                            data[tuple(half if n == size else slice(None) for n in data.shape)]
                        )
                        for name, data in feed.items()
                    }
                )
        for change in changes:
            yield replace(case, runs=[*case.runs[:index], feed | change, *case.runs[index + 1 :]])


def shrink(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    """Applies reductions, each of which makes the case smaller, until none keeps the failure."""
    reductions = (_fewer_runs, _fewer_nodes, _simpler_data)
    for _ in range(MAX_REDUCTIONS):
        candidates = (smaller for reduction in reductions for smaller in reduction(case))
        smaller = next(filter(still_fails, candidates), None)
        if smaller is None:
            break
        case = smaller
    return case
