"""Imports the named libraries in order, and then uses each. It runs where the wheel is installed.

Its folder holds digits.onnx, seven.npy and broken.onnx. It keeps to Python 3.10.
"""

import ctypes
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def assert_reads_seven(library: Any) -> None:
    import numpy as np

    session = library.InferenceSession("digits.onnx", providers=["CPUExecutionProvider"])
    # Enough samples for the run to use its worker threads.
    samples = np.repeat(np.load("seven.npy"), 4096, axis=0)
    (scores,) = session.run(["probabilities"], {session.get_inputs()[0].name: samples})
    assert set(scores.argmax(axis=1)) == {7}


def use_onnxd(onnxd: Any) -> None:
    assert_reads_seven(onnxd)
    try:
        onnxd.InferenceSession("broken.onnx")
    except onnxd.ModelError as error:
        assert len(error.findings) == 3
    else:
        raise AssertionError("the broken model was loaded")
    # An exception that one C++ runtime throws and another catches leaves this count wrong.
    assert ctypes.CDLL("libstdc++.so.6")._ZSt19uncaught_exceptionsv() == 0
    assert "libjemalloc" not in Path("/proc/self/maps").read_text()


def serve_and_check() -> None:
    import onnxd

    with onnxd.serve() as server:
        assert server.upload("digits.onnx").version == 1
    assert len(onnxd.check("broken.onnx").findings) == 3


def use_onnx(onnx: Any) -> None:
    model = onnx.shape_inference.infer_shapes(onnx.load("digits.onnx"), strict_mode=True)
    onnx.checker.check_model(model, full_check=True)
    try:
        onnx.checker.check_model("broken.onnx")
    except onnx.checker.ValidationError:
        return
    raise AssertionError("onnx passed the broken model")


def use_onnxruntime(onnxruntime: Any) -> None:
    assert_reads_seven(onnxruntime)


def use_grpc(grpc: Any) -> None:
    echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    handlers = [grpc.method_handlers_generic_handler("test", {"Echo": echo})]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert channel.unary_unary("/test/Echo")(b"hello", timeout=60) == b"hello"
    server.stop(0).wait()


def use_torch(torch: Any) -> None:
    ones = torch.ones(256, 256)
    assert (ones @ ones).mean() == 256
    try:
        ones @ torch.ones(3)
    except RuntimeError as error:
        assert "256" in str(error)
    else:
        raise AssertionError("torch multiplied matrices of different sizes")


def use(names: list[str]) -> None:
    for name in names:
        globals()[f"use_{name}"](sys.modules[name])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module(name)
    # Twice, so that each library also runs after all the others have.
    use(sys.argv[1:] * 2)
