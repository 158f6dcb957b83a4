"""Exporting and seeding PyTorch modules."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tests.models.zoo import Tensors

# For each input or output, the names of its free dimensions by position.
FreeAxes = dict[str, dict[int, str]]

torch.manual_seed(0)
torch.set_grad_enabled(False)


class Adapter(nn.Module):
    """Gives `inner` the flat signature of tensors that an exporter needs."""

    def __init__(self, inner: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.inner = inner
        self.call = call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.inner, *inputs)


def export(
    module: nn.Module,
    path: Path,
    sample: Tensors,
    outputs: list[str],
    free_axes: FreeAxes,
    exporter: str = "script",
    **options: Any,
) -> None:
    """Exports with the TorchScript exporter at opset 17, or with dynamo's defaults."""
    if exporter == "dynamo":
        shapes = tuple(free_axes.get(name) for name in sample)
        options["dynamic_shapes"] = (shapes,) if isinstance(module, Adapter) else shapes
    else:
        options = {"opset_version": 17, "dynamic_axes": free_axes} | options
    torch.onnx.export(
        module.eval(),
        tuple(torch.from_numpy(value) for value in sample.values()),
        path,
        input_names=list(sample),
        output_names=outputs,
        dynamo=exporter == "dynamo",
        verbose=False,
        **options,
    )


def free_batch(*names: str) -> FreeAxes:
    return {name: {0: "batch"} for name in names}


def seed_like_trained(module: nn.Module, *calibration: torch.Tensor) -> nn.Module:
    """Makes every parameter matter, and the outputs depend on the input.

    Fresh modules have zero biases, residual branches scaled to nothing, and BatchNorm statistics
    under which the signal dies out. Any of these would hide a wrong kernel.
    """
    for parameter in module.parameters():
        if parameter.ndim == 1 and parameter.min() == parameter.max():
            if parameter[0] == 1:
                parameter.uniform_(0.7, 1.1)
            else:
                parameter.normal_(0, 0.1)
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    module.eval()
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    if norms:
        module(*calibration)
    return module.eval()
