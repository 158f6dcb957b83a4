"""The three runtimes behind one signature. A process imports only the one that it times."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

Run = Callable[[dict[str, Any]], list[Any]]
# The inputs' shapes where they never change, or else nothing.
Shapes = dict[str, tuple[int, ...]]
Load = Callable[[], Run]


def onnxd(path: Path, threads: int, shapes: Shapes) -> Load:
    """A server cannot know the shapes to come, so onnxd is not told them."""
    from tests.support import engine

    # Opens the library, which the rivals do on import.
    engine.check(engine.text_model("g (float x) => (float y) { y = Identity(x) }"))
    return lambda: engine.load(path, threads=threads).run


def onnx_runtime(path: Path, threads: int, shapes: Shapes) -> Load:
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    for value in onnx.load(path, load_external_data=False).graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False
        ):
            if dim.dim_param:
                options.add_free_dimension_override_by_name(dim.dim_param, size)

    def load() -> Run:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)

    return load


def open_vino(path: Path, threads: int, shapes: Shapes) -> Load:
    import openvino

    core = openvino.Core()
    core.get_versions("CPU")
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
    }

    def load() -> Run:
        model = core.read_model(path)
        if shapes:
            model.reshape({name: list(shape) for name, shape in shapes.items()})
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda inputs: request.infer(inputs, True, True).to_tuple()

    return load


OURS = "onnxd"
RUNTIMES = {OURS: onnxd, "ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
