"""The three runtimes behind one signature. A process imports only the one that it times."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Run = Callable[[dict[str, Any]], Any]
# The inputs' shapes where they never change, or else nothing.
Shapes = dict[str, tuple[int, ...]]
# Gives the call to time, and a call that returns the outputs as arrays.
Load = Callable[[], tuple[Run, Run]]


def onnxd(path: Path, threads: int, shapes: Shapes, bf16: bool = False) -> Load:
    """A server cannot know the shapes to come, so onnxd is not told them."""
    from tests.support import engine

    package = engine.package()
    # Registers the operators, which the rivals do on import.
    engine.check(engine.text_model("g (float x) => (float y) { y = Identity(x) }"))
    precision = "bf16" if bf16 else "float32"
    options = package.SessionOptions(intra_op_num_threads=threads, precision=precision)

    def load() -> tuple[Run, Run]:
        run = partial(package.InferenceSession(path, options).run, None)
        return run, run

    return load


def onnx_runtime(path: Path, threads: int, shapes: Shapes) -> Load:
    import onnx
    import onnxruntime

    from tests.models.zoo import for_onnx_runtime

    source = for_onnx_runtime(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    for value in onnx.load(path, load_external_data=False).graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False
        ):
            if dim.dim_param:
                options.add_free_dimension_override_by_name(dim.dim_param, size)

    def load() -> tuple[Run, Run]:
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        run = partial(session.run, None)
        return run, run

    return load


def open_vino(path: Path, threads: int, shapes: Shapes, float32: bool = True) -> Load:
    import openvino

    core = openvino.Core()
    core.get_versions("CPU")
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        **({"INFERENCE_PRECISION_HINT": "f32"} if float32 else {}),
    }

    def load() -> tuple[Run, Run]:
        model = core.read_model(path)
        if shapes:
            model.reshape({name: list(shape) for name, shape in shapes.items()})
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        run = partial(request.infer, share_inputs=True, share_outputs=True)
        return run, lambda inputs: run(inputs).to_tuple()

    return load


OURS = "onnxd"
RUNTIMES = {OURS: onnxd, "ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
IN_BF16 = {
    "onnxd bf16": partial(onnxd, bf16=True),
    "OpenVINO default": partial(open_vino, float32=False),
}
