"""The patterns of the quantization rules: QDQ, dynamic quantization and QLinear operators."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tests.differential import image_steps, steps
from tests.differential.builder import Builder, Shape, Value, broadcast, fixed, require
from tests.differential.tensor_patterns import epilogue


@dataclass
class Quantizer:
    scale: Value
    zero: Value

    @staticmethod
    def draw(g: Builder, dtype: Any = None) -> "Quantizer":
        dtype = dtype or g.pick(np.uint8, np.int8)
        zero = g.pick(0, 128, g.random.randrange(256)) + np.iinfo(dtype).min
        return Quantizer(g.scale(g.random.uniform(0.01, 0.05)), g.constant(zero, dtype))

    def quantize(self, g: Builder, x: Value) -> Value:
        return g.add("QuantizeLinear", x, self.scale, self.zero, dtype=self.zero.dtype)

    def dequantize(self, g: Builder, x: Value) -> Value:
        return g.add("DequantizeLinear", x, self.scale, self.zero, dtype=g.float)

    def round(self, g: Builder, x: Value) -> Value:
        return self.dequantize(g, self.quantize(g, x))


@dataclass
class Layer:
    """A convolution or a matmul, whichever suits the input."""

    weights: Value
    # Those of a convolution. None for a matmul.
    attributes: dict[str, Any] | None
    shape: Shape

    @staticmethod
    def draw(g: Builder, x: Value) -> "Layer":
        require(x.rank)
        attributes = None
        if x.rank == 4 or (x.rank == 3 and g.chance(0.3)):
            groups, channels = image_steps.random_groups(g, x), fixed(x.shape[1])
            window = g.pick(image_steps.random_window(g, x), image_steps.square_window(x, 3))
            outputs = g.pick(channels, groups * g.pick(1, 3))
            sizes = [outputs, channels // groups, *window["kernel_shape"]]
            attributes = window | {"group": groups}
            shape = [x.shape[0], outputs, *image_steps.slide(x, window)]
        else:
            sizes = [fixed(x.shape[-1]), g.pick(1, 5, 33, x.shape[-1])]
            shape = [*x.shape[:-1], sizes[1]]
        # With seven bits, ONNX Runtime's products cannot saturate.
        return Layer(g.constant(g.numbers.integers(-63, 64, sizes), np.int8), attributes, shape)

    @property
    def channel_axis(self) -> int:
        return 1 if self.attributes else -1

    @property
    def channels(self) -> int:
        return fixed(self.shape[self.channel_axis])

    def scales(self, g: Builder, shape: list[int]) -> Value:
        return g.scale(g.numbers.uniform(0.001, 0.005, g.pick([], shape)))

    def add(self, g: Builder, op: str, *inputs: Value | None, dtype: Any = None) -> Value:
        """`op` has {} where the name says Conv or MatMul."""
        op = op.format("Conv" if self.attributes else "MatMul")
        return g.add(op, *inputs, shape=self.shape, dtype=dtype, **(self.attributes or {}))


def _qdq_layer(g: Builder, x: Value) -> tuple[Value, int]:
    layer = Layer.draw(g, x)
    axis = int((layer.attributes is None) != g.miss())
    scales = layer.scales(g, [fixed(layer.weights.shape[axis])])
    offsets = g.numbers.integers(-3, 4, [fixed(dim) for dim in scales.shape])
    zeros = g.constant(offsets * g.pick(0, 1), np.int8)
    weights = g.add("DequantizeLinear", layer.weights, scales, zeros, dtype=g.float, axis=axis)
    bias = g.operand([layer.channels]) if g.chance() else None
    if layer.attributes:
        return layer.add(g, "Conv", x, weights, bias), 1
    if x.rank == 2 and g.chance():
        return g.add("Gemm", x, weights, bias, shape=layer.shape, alpha=g.pick(1.0, -0.5)), -1
    y = layer.add(g, "MatMul", x, weights)
    return g.binary("Add", y, bias) if bias else y, -1


def qdq_epilogue(g: Builder, x: Value) -> Value:
    x = x if g.chance(0.15) else Quantizer.draw(g).round(g, x)
    y, channel_axis = _qdq_layer(g, x)
    y = epilogue(g, y, channel_axis, x) if g.chance(0.7) else y
    return Quantizer.draw(g).round(g, y) if g.chance() else y


def qdq_residual(g: Builder, x: Value) -> Value:
    x = Quantizer.draw(g).round(g, x)
    y = Quantizer.draw(g).round(g, _qdq_layer(g, x)[0])
    other = g.input(g.partner(y) if g.miss() else y.shape)
    y = g.binary("Add", y, x if x.shape == y.shape else Quantizer.draw(g).round(g, other))
    return Quantizer.draw(g).round(g, steps.activation(g, y) if g.chance() else y)


def wide_conv(g: Builder, x: Value) -> Value:
    """A 3x3 convolution with enough channels for Winograd's algorithm, or for skipping zeros."""
    require(x.rank == 4)
    channels, outputs = g.pick(32, 45), g.pick(64, 128)
    x = g.input([1, channels, *g.picks(2, 12, 15, 16)])
    x = Quantizer.draw(g).round(g, g.add("Relu", x) if g.chance() else x)
    window = image_steps.square_window(x, 3, g.pick(1, 1, 1, 2))
    if g.miss():
        window["dilations"] = [2, 1]
    weights = g.constant(g.numbers.integers(-63, 64, [outputs, channels, 3, 3]), np.int8)
    layer = Layer(weights, window, [1, outputs, *image_steps.slide(x, window)])
    weights = g.add("DequantizeLinear", weights, layer.scales(g, [outputs]), dtype=g.float, axis=0)
    y = layer.add(g, "Conv", x, weights)
    return epilogue(g, y, 1, x) if g.chance() else y


def qdq_movement(g: Builder, x: Value) -> Value:
    """Operators that only move values, between equal quantizers."""
    quantizer = Quantizer.draw(g)
    y = quantizer.round(g, x)
    if x.rank >= 3 and g.chance(0.4):
        y = image_steps.pool(g, y, "MaxPool")
    elif g.chance(0.8):
        y = g.pick(steps.transpose, steps.reshape, steps.cut)(g, y)
    return (Quantizer.draw(g) if g.miss() else quantizer).round(g, y)


def dynamic_quantization(g: Builder, x: Value) -> Value:
    layer = Layer.draw(g, x)
    if not layer.attributes and g.chance(0.3):
        scales = layer.scales(g, [layer.channels])
        y = layer.add(g, "com.microsoft.DynamicQuantizeMatMul", x, layer.weights, scales)
        return epilogue(g, y, -1, x)
    results = [(x.shape, np.uint8), ([], g.float), ([], np.uint8)]
    quantized, scale, zero = g.add_many("DynamicQuantizeLinear", [x], results)
    sums = layer.add(g, "{}Integer", quantized, layer.weights, zero, dtype=np.int32)
    columns = [layer.channels] + [1] * len(layer.shape[layer.channel_axis :][1:])
    scales = layer.scales(g, [fixed(dim) for dim in g.partner(sums)] if g.miss() else columns)
    y = g.binary("Mul", steps.cast(g, sums, g.float), g.binary("Mul", scale, scales))
    return epilogue(g, y, layer.channel_axis, x)


def qlinear_operators(g: Builder, x: Value) -> Value:
    before, after = Quantizer.draw(g, np.uint8), Quantizer.draw(g, np.uint8)
    y = before.quantize(g, x)
    if g.chance(0.7):
        layer, middle = Layer.draw(g, x), Quantizer.draw(g, np.uint8)
        weights = [layer.weights, layer.scales(g, []), g.constant(0, np.int8)]
        y = layer.add(
            g, "QLinear{}", y, before.scale, before.zero, *weights, middle.scale, middle.zero
        )
        before = middle
    op = g.pick("Add", "Add", "Mul", "Sigmoid", "LeakyRelu")
    inputs, shape = [y, before.scale, before.zero], y.shape
    if op in ("Add", "Mul"):
        other = Quantizer.draw(g, np.uint8)
        term = other.quantize(g, g.operand(g.pick(y.shape, g.partner(y))))
        inputs, shape = [*inputs, term, other.scale, other.zero], broadcast(shape, term.shape)
    y = g.add(f"com.microsoft.QLinear{op}", *inputs, after.scale, after.zero, shape=shape)
    return after.dequantize(g, y)
