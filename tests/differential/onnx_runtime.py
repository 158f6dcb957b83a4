"""ONNX Runtime as an oracle, and the cases in which it cannot be one."""

import numpy as np
import onnx
import onnxruntime

from tests.differential.case import Case, Feed
from tests.support import engine

_OPTIONS = onnxruntime.SessionOptions()
_OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
_OPTIONS.intra_op_num_threads = 1
_OPTIONS.log_severity_level = 4
_OPTIONS.enable_cpu_mem_arena = False
_OPTIONS.enable_mem_pattern = False


def run_all(serialized: bytes, runs: list[Feed]) -> list[list[np.ndarray] | None]:
    """The outputs of each run, or None where ONNX Runtime refuses the model or the inputs."""
    results: list[list[np.ndarray] | None] = [None] * len(runs)
    try:
        session = onnxruntime.InferenceSession(
            serialized, _OPTIONS, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception:  # Its errors have no other common base.
        return results
    for index, feed in enumerate(runs):
        try:
            # BatchNormalization in training mode overwrites the statistics that it is given.
            results[index] = session.run(None, {name: data.copy() for name, data in feed.items()})
        except Exception:
            continue
    return results


def all_values(case: Case, feed: Feed) -> Feed:
    """Every value of the graph, as the engine computes it without rewrites."""
    model = case.copy_of_model()
    names = [name for node in model.graph.node for name in node.output]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    outputs = engine.load(model, rewrites=False).run(feed)
    return constants | feed | dict(zip(names, outputs, strict=True))


def _is_unreliable_on(node: onnx.NodeProto, values: Feed) -> bool:
    """ONNX leaves these cases open, or its reference and ONNX Runtime disagree on them."""
    operands = [values[name] for name in node.input if name]
    finite = [bool(np.isfinite(data).all()) for data in operands]
    result = values[node.output[0]]
    if result.dtype == np.float16 and all(finite) and np.isinf(result).any():
        return True  # It keeps float32 between most nodes, so it overflows later or never.
    match node.op_type:
        case "MaxPool" | "GlobalMaxPool":  # It starts from the lowest finite number.
            return not finite[0]
        case "ReduceMax" | "ReduceMin" | "ReduceLogSumExp":
            return bool(np.isnan(operands[0]).any())  # It drops some NaNs and keeps others.
        case "Resize" | "LRN":  # Its zero weights and running sums spread NaN beyond the window.
            return not finite[0]
        case "DynamicQuantizeLinear" | "DynamicQuantizeMatMul":  # There is no valid scale.
            return not finite[0] or operands[0].size == 0
        case "Clip":  # It takes the largest finite number for a missing bound.
            return len(operands) < 3 and bool(np.isinf(operands[0]).any())
        case (
            "Conv" | "FusedConv"
        ):  # It multiplies a depthwise convolution's padding by the weights.
            return not finite[1] and operands[1].shape[1] == 1
        case "BatchNormalization":  # It folds the mean into the bias, where infinities cancel.
            return len(node.output) > 1 and not all(finite[1:3])
        case "InstanceNormalization":  # It scales before it subtracts the mean.
            return not finite[1]
        case "BatchNormalization":  # The same, in training mode.
            return len(node.output) > 1 and not finite[1]
        case "Sigmoid" | "Softmax" | "LogSoftmax":  # Its float64 exponential clamps infinities.
            return result.dtype == np.float64 and not finite[0]
        case "QLinearMatMul" | "MatMulInteger":  # It leaves the output unwritten if K is 0.
            return operands[0].size == 0
        case "ReduceMean":  # It gives 0 for the mean of nothing.
            return operands[0].size == 0
    return False


def is_unreliable(case: Case, feed: Feed) -> bool:
    """Whether some node gets operands for which ONNX Runtime's answer proves nothing.

    The engine must still agree with itself on them.
    """
    values = all_values(case, feed)
    return any(_is_unreliable_on(node, values) for node in case.model.graph.node)
