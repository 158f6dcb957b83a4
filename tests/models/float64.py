"""Runs a model in float64, with ONNX's reference evaluator and PyTorch's convolutions."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun


class Conv(OpRun):
    """Over one axis, with equal padding at both ends."""

    convolve = staticmethod(torch.nn.functional.conv1d)

    def _run(self, *operands: np.ndarray, **attributes: Any) -> tuple[np.ndarray]:
        (padding,) = set(attributes["pads"])
        result = self.convolve(
            *(torch.tensor(operand.copy()) for operand in operands),
            stride=attributes["strides"],
            padding=padding,
            dilation=attributes["dilations"],
            groups=attributes["group"],
        )
        return (result.numpy(),)


class ConvTranspose(Conv):
    convolve = staticmethod(torch.nn.functional.conv_transpose1d)


class Erf(OpRun):
    """The evaluator's own rounds to float32."""

    def _run(self, x: np.ndarray) -> tuple[np.ndarray]:
        return (torch.erf(torch.tensor(x)).numpy(),)


class GatherElements(OpRun):
    """The evaluator's own fails on a negative axis."""

    def _run(self, data: np.ndarray, indices: np.ndarray, axis: int) -> tuple[np.ndarray]:
        return (np.take_along_axis(data, indices, axis),)


def _widened(value: np.ndarray) -> np.ndarray:
    return value.astype(np.float64) if value.dtype == np.float32 else value


def run(path: Path, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The outputs of a float32 model without subgraphs, rounded to float32 only at the end."""
    model = onnx.load(path)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in [*model.graph.initializer, *(a.t for a in attributes if a.HasField("t"))]:
        widened = _widened(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(widened, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    evaluator = ReferenceEvaluator(model, new_ops=[Conv, ConvTranspose, Erf, GatherElements])
    outputs = evaluator.run(None, {name: _widened(value) for name, value in inputs.items()})
    pairs = zip(evaluator.output_names, outputs, strict=True)
    return {name: np.asarray(value, np.float32) for name, value in pairs}
