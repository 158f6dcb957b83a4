"""Whether ten times the work takes about ten times the time."""

import contextlib
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.benchmarks.engine.report import table_head, table_line
from tests.benchmarks.engine.runtimes import OURS
from tests.benchmarks.engine.worker import Worker
from tests.models import zoo
from tests.support import engine

BATCHED = {"resnet18": 0, "mobilenetv2": 0, "minilm": 1, "gbdt-500": 0}


def _chain(nodes: int) -> onnx.ModelProto:
    """Residual blocks of four nodes, each with weights of its own."""
    weight = np.eye(4, dtype=np.float32) / nodes
    body, weights = [], []
    for n in range(nodes // 4):
        weights += [
            numpy_helper.from_array(weight, f"w{n}"),
            numpy_helper.from_array(weight[0], f"b{n}"),
        ]
        body += [
            helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"m{n}"]),
            helper.make_node("Add", [f"m{n}", f"b{n}"], [f"a{n}"]),
            helper.make_node("Relu", [f"a{n}"], [f"r{n}"]),
            helper.make_node("Add", [f"r{n}", f"x{n}"], [f"x{n + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["batch", 4])
        for n in (0, nodes // 4)
    )
    graph = helper.make_graph(body, "chain", [first], [last], weights)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def _seconds(work: Callable[..., object], argument: object) -> float:
    return timeit.timeit(partial(work, argument), number=1)


def _seconds_to_load_afresh(path: Path) -> float:
    with contextlib.closing(Worker()) as worker:
        return float(worker.call("load", OURS, path, 1, {})[0])


def _line(title: str, seconds: Callable[[Any], float], small: object, large: object) -> str:
    rounds = [[seconds(work) for work in (small, large)] for _ in range(4)]
    one, ten = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    return table_line([title, f"{one * 1e3:.1f}", f"{ten * 1e3:.1f}", f"{ten / one:.1f}"])


def scaling_table() -> str:
    lines = [table_head("Work, on one thread", "Once, ms", "Ten times, ms", "Ratio")]
    for name, sample in BATCHED.items():
        model = engine.load(zoo.model_path(name))
        inputs = zoo.data_sets(name)[sample][0]
        tenfold = {key: np.repeat(value, 10, axis=0) for key, value in inputs.items()}
        lines.append(_line(f"A batch of {name}", partial(_seconds, model.run), inputs, tenfold))
    chains = [_chain(nodes) for nodes in (10_000, 100_000)]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("small.onnx", "large.onnx")]
        for chain, path in zip(chains, paths, strict=True):
            onnx.save(chain, path)
        lines.append(
            _line("Loading 10,000 nodes in a new process", _seconds_to_load_afresh, *paths)
        )
    again = "Loading and unloading them again in one process"
    return "\n".join([*lines, _line(again, partial(_seconds, engine.load), *chains)])
