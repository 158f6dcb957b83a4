"""Runtimes for one kind of model: compilers of trees, and runtimes for mobile networks.

Each converts the model at its first use, and keeps the result in the model's folder `native`.
"""

import contextlib
import importlib.metadata
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tests.benchmarks.engine.runtimes import Load, Run, Shapes


def _native(path: Path, name: str) -> Path:
    (path.parent / "native").mkdir(exist_ok=True)
    return path.parent / "native" / name


def _two_classes(predict: Callable[[np.ndarray], np.ndarray]) -> tuple[Run, Run]:
    """`predict` gives the second class's probability. Only that call is timed."""

    def outputs(inputs: dict[str, Any]) -> list[np.ndarray]:
        second = predict(inputs["input"]).ravel().astype(np.float32)
        return [(second > 0.5).astype(np.int64), np.stack([1 - second, second], 1)]

    return lambda inputs: predict(inputs["input"]), outputs


def tl2cgen(path: Path, threads: int, shapes: Shapes) -> Load:
    import tl2cgen
    import treelite

    library = _native(path, "tl2cgen.so")
    if not library.exists():
        trees = treelite.frontend.load_lightgbm_model(_native(path, "lightgbm.txt"))
        tl2cgen.export_lib(trees, "gcc", library, {"parallel_comp": 8, "quantize": 1})

    def load() -> tuple[Run, Run]:
        predictor = tl2cgen.Predictor(library, nthread=threads)
        return _two_classes(lambda rows: predictor.predict(tl2cgen.DMatrix(rows)))

    return load


def lleaves(path: Path, threads: int, shapes: Shapes) -> Load:
    import lleaves

    def load() -> tuple[Run, Run]:
        model = lleaves.Model(str(_native(path, "lightgbm.txt")))
        model.compile(cache=str(_native(path, "lleaves.o")), use_fp64=False)
        return _two_classes(lambda rows: model.predict(rows, n_jobs=min(threads, len(rows))))

    return load


def ncnn(path: Path, threads: int, shapes: Shapes) -> Load:
    import ncnn

    graph = _native(path, "model.ncnn.param")
    if not graph.exists():
        converter = importlib.metadata.distribution("pnnx").locate_file("pnnx/pnnx")
        shape = str(list(shapes["input"])).replace(" ", "")
        copy = shutil.copy(path, graph.parent)
        command = [str(converter), copy, f"inputshape={shape}", "fp16=0"]
        subprocess.run(command, cwd=graph.parent, check=True, capture_output=True)

    def load() -> tuple[Run, Run]:
        net = ncnn.Net()
        net.opt.num_threads = threads
        net.opt.use_vulkan_compute = net.opt.use_bf16_storage = False
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        net.load_param(str(graph))
        net.load_model(str(graph.with_suffix(".bin")))

        def run(inputs: dict[str, Any]) -> list[np.ndarray]:
            with net.create_extractor() as extractor:
                extractor.input("in0", ncnn.Mat(inputs["input"][0]))
                return [np.array(extractor.extract("out0")[1]).reshape(1, -1)]

        return run, run

    return load


def mnn(path: Path, threads: int, shapes: Shapes) -> Load:
    import MNN

    converted = _native(path, "model.mnn")
    if not converted.exists():
        # The mnnconvert command would report its use to its makers.
        import _tools

        with contextlib.chdir(converted.parent):
            files = ["--modelFile", str(path), "--MNNModel", str(converted)]
            _tools.mnnconvert(["mnnconvert", "-f", "ONNX", *files])

    def load() -> tuple[Run, Run]:
        interpreter = MNN.Interpreter(str(converted))
        session = interpreter.createSession({"numThread": threads, "precision": "high"})
        source = interpreter.getSessionInput(session)
        interpreter.resizeTensor(source, shapes["input"])
        interpreter.resizeSession(session)
        result = interpreter.getSessionOutput(session)

        def on_host(values: np.ndarray) -> Any:
            layout = MNN.Tensor_DimensionType_Caffe
            return MNN.Tensor(values.shape, MNN.Halide_Type_Float, values, layout)

        def run(inputs: dict[str, Any]) -> list[np.ndarray]:
            source.copyFrom(on_host(inputs["input"]))
            interpreter.runSession(session)
            logits = on_host(np.zeros(result.getShape(), np.float32))
            result.copyToHostTensor(logits)
            return [logits.getNumpyData().copy()]

        return run, run

    return load


SPECIALISTS = {"tl2cgen": tl2cgen, "lleaves": lleaves, "ncnn": ncnn, "MNN": mnn}
