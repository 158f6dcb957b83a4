"""The first request to a model that loads on demand, beside ONNX Runtime opening the same file."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from tests.benchmarks.serving.load import verdict
from tests.support.server import Server


def cold_start(model: onnx.ModelProto, rounds: int) -> None:
    inputs = {"x": np.ones((1, model.graph.input[0].type.tensor_type.shape.dim[1].dim_value), "f")}
    flags = ["--model-control-mode=on-demand"]
    with tempfile.TemporaryDirectory() as store, Server(Path(store), *flags) as server:
        server.add("uploaded", model)
        file = Path(store, "copied/1/model.onnx")
        file.parent.mkdir(parents=True)
        onnx.save(model, file)
        server.stop()
        times: dict[str, list[float]] = {"ONNX Runtime opens it": [], "copied": [], "uploaded": []}
        for _ in range(3 * rounds):
            start = time.perf_counter()
            session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
            times["ONNX Runtime opens it"].append(time.perf_counter() - start)
            del session
            # A server of its own each time, so that no weights are there to share.
            for name in ("copied", "uploaded"):
                with Server(Path(store), *flags) as fresh:
                    fresh.client.is_server_ready()
                    start = time.perf_counter()
                    fresh.infer(name, inputs)
                    times[name].append(time.perf_counter() - start)
    rival = statistics.median(times.pop("ONNX Runtime opens it"))
    print(f"  ONNX Runtime opens it in {1e3 * rival:.1f} ms")
    for name, each in times.items():
        ours = statistics.median(each)
        verdict(f"{name}, answered in {1e3 * ours:.1f} ms, over that", ours / rival, at_most=1)
