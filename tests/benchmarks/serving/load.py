"""Runs the native load generator, and compares contenders in interleaved rounds."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

from tests.support.server import BUILD


@dataclass
class Rpc:
    method: str
    request: bytes = b""


@dataclass
class Result:
    per_second: float
    p50: float = 0
    p99: float = 0
    answered: int = 0
    refused: int = 0
    failed: int = 0


LIVE = Rpc("ServerLive")


def infer(model: str, inputs: Mapping[str, np.ndarray]) -> Rpc:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return Rpc("ModelInfer", request.SerializeToString())


def generate(port: int, rpc: Rpc, seconds: float, clients: int = 0, rate: float = 0) -> Result:
    with tempfile.NamedTemporaryFile() as file:
        file.write(rpc.request)
        file.flush()
        method = f"/inference.GRPCInferenceService/{rpc.method}"
        pace = ["clients", clients] if clients else ["rate", rate]
        command = [BUILD / "bin" / "load_generator", port, method, file.name, seconds, *pace]
        result = Result(**json.loads(subprocess.check_output([str(word) for word in command])))
    if result.failed or not result.answered:
        raise RuntimeError(f"{rpc.method} was not served: {result}")
    return result


def compare(contenders: Mapping[str, Callable[[], Result]], rounds: int) -> list[Result]:
    """Prints each contender's medians, and gives them in the same order."""
    samples = [[run() for run in contenders.values()] for _ in range(rounds)]
    medians = []
    for name, results in zip(contenders, zip(*samples, strict=True), strict=True):
        rates = [result.per_second for result in results]
        median = Result(
            statistics.median(rates),
            statistics.median(result.p50 for result in results),
            statistics.median(result.p99 for result in results),
        )
        spread = f"({min(rates):,.0f} to {max(rates):,.0f})"
        show(name, median, spread)
        medians.append(median)
    return medians


def show(name: str, result: Result, note: str = "") -> None:
    latency = (
        f"p50 {1e3 * result.p50:8.3f} ms  p99 {1e3 * result.p99:8.3f} ms" if result.p50 else ""
    )
    print(f"  {name:32}{result.per_second:10,.1f}/s  {latency:32}  {note}", flush=True)


def verdict(what: str, value: float, at_least: float = 0, at_most: float = float("inf")) -> None:
    target = f"at least {at_least}" if at_least else f"at most {at_most}"
    missed = "" if at_least <= value <= at_most else "  MISSED"
    print(f"  => {what}: {value:.2f} (target {target}){missed}", flush=True)
