"""The steps that random graphs are made of. Each takes a float tensor and gives the next."""

import math
from typing import Any

import numpy as np
import onnx

from tests.differential.builder import Discarded, Graph, grow
from tests.models.zoo import Tensors


def _broadcast_partner(g: Graph, x: str) -> list[int]:
    shape = g.shape(x)
    tail = shape[g.random.randint(0, len(shape)) :]
    return [g.pick(1, 3) if size == 1 else g.pick(1, size) for size in tail]


def _spatial_rank(g: Graph, x: str) -> int:
    shape = g.shape(x)
    if len(shape) < 3 or 0 in shape:
        raise Discarded
    return len(shape) - 2


def _window(g: Graph, x: str) -> dict[str, Any]:
    """Attributes of a sliding window that fits the input, and never covers only padding."""
    rank = _spatial_rank(g, x)
    if g.chance(0.3):  # The square windows that have fast paths.
        size = g.pick(1, 3, 3, 5)
        return {
            "kernel_shape": [size] * rank,
            "strides": [g.pick(1, 1, 2)] * rank,
            "pads": [size // 2] * 2 * rank,
        }
    kernel = [min(size, g.pick(1, 2, 3, 4)) for size in g.shape(x)[2:]]
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": g.picks(rank, 1, 1, 2, 3)}
    if g.chance(0.3):
        # ONNX Runtime shifts the window when a stride beyond the kernel makes the padding negative.
        window["strides"] = list(map(min, window["strides"], kernel))
        return window | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    fits = [2 * k - 1 <= size for k, size in zip(kernel, g.shape(x)[2:], strict=True)]
    window["dilations"] = [g.pick(1, 1, 2) if fit else 1 for fit in fits]
    return window | {"pads": [g.random.randrange(size) for size in kernel * 2]}


def _groups(g: Graph, channels: int) -> int:
    return int(g.pick(1, 1, channels, *(n for n in (2, 3, 4) if channels % n == 0)))


def conv(g: Graph, x: str) -> str:
    window, channels = _window(g, x), g.shape(x)[1]
    groups = _groups(g, channels)
    outputs = groups * (g.pick(1, 1, 2) if groups > 4 else g.pick(1, 3, 8, 17, 32))
    filters = [channels // groups, *window["kernel_shape"]]
    weight = g.operand([outputs, *filters], 2 / math.sqrt(math.prod(filters)))
    return g.add("Conv", x, weight, *g.pick([], [g.operand([outputs])]), group=groups, **window)


def conv_transpose(g: Graph, x: str) -> str:
    window, channels = _window(g, x), g.shape(x)[1]
    groups, each = _groups(g, channels), g.pick(1, 2, 5)
    if "auto_pad" not in window:
        window["output_padding"] = [g.random.randrange(stride) for stride in window["strides"]]
    weight = g.operand([channels, each, *window["kernel_shape"]], 0.4)
    bias = g.pick([], [g.operand([groups * each])])
    return g.add("ConvTranspose", x, weight, *bias, group=groups, **window)


def pool(g: Graph, x: str) -> str:
    window = _window(g, x)
    if "auto_pad" not in window:
        window["ceil_mode"] = g.pick(0, 1)
    op, attributes = g.pick(
        ("MaxPool", {}),
        ("AveragePool", {"count_include_pad": g.pick(0, 1)}),
        ("LpPool", {"p": g.pick(1, 2, 3)}),
    )
    return g.add(op, x, **window, **attributes)


def global_pool(g: Graph, x: str) -> str:
    _spatial_rank(g, x)
    return g.add(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)


def resize(g: Graph, x: str) -> str:
    rank, shape = _spatial_rank(g, x), g.shape(x)
    mode = g.pick("nearest", "linear", "cubic")
    transform = g.pick(
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        attributes["nearest_mode"] = g.pick(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
    else:
        attributes["antialias"] = g.pick(0, 0, 1)
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": g.pick(-0.75, -0.5), "exclude_outside": g.pick(0, 1)}
    leading = shape[:2]
    if g.chance(0.3):
        attributes["axes"], leading = list(range(2, len(shape))), []
    roi = ""
    if transform == "tf_crop_and_resize":
        starts = [0] * len(leading) + g.picks(rank, 0, 0.13, -0.21)
        ends = [1] * len(leading) + g.picks(rank, 0.71, 0.93, 1.17)
        roi = g.constant(starts + ends, np.float32)
        attributes["extrapolation_value"] = 1.5
    if not roi and g.chance():
        scales = g.picks(rank, 0.5, 0.75, 1.5, 2, 3)
        whole = all((size * scale) % 1 == 0 for size, scale in zip(shape[2:], scales, strict=True))
        target = [g.constant([1] * len(leading) + scales, np.float32)]
    else:
        sizes = [g.random.randint(1, 2 * size + 1) for size in shape[2:]]
        policy = "stretch" if leading else g.pick("stretch", "not_larger", "not_smaller")
        attributes["keep_aspect_ratio_policy"], whole = policy, policy == "stretch"
        target = ["", g.constant(leading + sizes)]
        # ONNX Runtime forgets to crop an axis that keeps its size.
        if roi and any(new == old for new, old in zip(sizes, shape[2:], strict=True)):
            raise Discarded
    # ONNX Runtime and ONNX's reference disagree on whether these use the length before rounding.
    if not whole and (roi or transform == "align_corners"):
        raise Discarded
    # These positions land on ties, which the precision of the arithmetic decides.
    if not whole and mode == "nearest" and transform == "half_pixel_symmetric":
        raise Discarded
    return g.add("Resize", x, roi, *target, **attributes)


def channel_norm(g: Graph, x: str) -> str:
    _spatial_rank(g, x)
    channels = g.shape(x)[1:2]
    scale, bias, mean = (g.weight(channels) for _ in range(3))
    if g.chance(0.2):
        return g.add("InstanceNormalization", x, scale, bias, epsilon=0.1)
    return g.add("BatchNormalization", x, scale, bias, mean, g.weight(channels, 0.5, 1))


def activation(g: Graph, x: str) -> str:
    if g.chance(0.15):
        return g.add("Clip", x, g.constant(g.pick(0, -1), "f"), g.constant(g.pick(0.5, 6), "f"))
    if g.chance(0.15):
        return g.add("Mul", x, g.add(g.pick("Sigmoid", "HardSigmoid"), x))
    ops = "Relu Relu LeakyRelu Sigmoid Tanh HardSwish Gelu Elu Erf Abs Neg Softplus Identity"
    return g.add(g.pick(*ops.split()), x)


def binary(g: Graph, x: str) -> str:
    shape = _broadcast_partner(g, x)
    if g.chance(0.15):
        return g.add("Div", x, g.weight(shape, 0.5, 1))
    operands = g.random.sample([x, g.operand(shape)], 2)
    return g.add(g.pick("Add", "Add", "Mul", "Sub", "Max", "Min"), *operands)


def residual(g: Graph, x: str) -> str:
    """Joins two uses of one value, so that neither may overwrite it."""
    branch = g.pick(conv, activation, binary, matmul)(g, x)
    if g.chance(0.3):
        return g.add("Concat", x, branch, axis=g.axis(x))
    return g.add("Add", *g.random.sample([x, branch], 2))


def where(g: Graph, x: str) -> str:
    mask = g.add("Greater", g.input(_broadcast_partner(g, x)), g.weight([]))
    return g.add("Where", mask, x, g.operand(_broadcast_partner(g, x)))


def matmul(g: Graph, x: str) -> str:
    shape = g.shape(x)
    if not shape or 0 in shape:  # ONNX Runtime leaves some products over nothing unwritten.
        raise Discarded
    columns = g.pick(1, 5, 16, 33)
    if len(shape) == 2 and g.chance():
        flip_a, flip_b = g.picks(2, 0, 1)
        weight = g.operand([shape[1 - flip_a], columns][:: -1 if flip_b else 1], 0.5)
        bias = g.operand(g.pick([], [columns], [1, columns], [shape[flip_a], 1]))
        scales = {"alpha": g.pick(1.0, 0.5), "beta": g.pick(1.0, -2.0)}
        return g.add("Gemm", x, weight, bias, transA=flip_a, transB=flip_b, **scales)
    batch = g.pick([], [g.pick(1, size) for size in shape[:-2]])
    return g.add("MatMul", x, g.operand(g.pick(shape[-1:], *[[*batch, shape[-1], columns]] * 4)))


def reduce(g: Graph, x: str) -> str:
    shape = g.shape(x)
    axes = [axis for axis in range(len(shape)) if g.chance(0.4)] or [g.axis(x) % len(shape)]
    ops = ["Sum", "L1", "L2", "SumSquare"]
    if 0 not in shape:
        ops += ["Mean", "Mean", "Max", "Min", "LogSumExp"]
    return g.add("Reduce" + g.pick(*ops), x, g.constant(axes), keepdims=g.pick(0, 1))


def normalize(g: Graph, x: str) -> str:
    axis = g.axis(x)
    if g.chance():
        return g.add(g.pick("Softmax", "LogSoftmax"), x, axis=axis)
    shape = g.shape(x)[axis:]
    return g.add("LayerNormalization", x, g.weight(shape), g.weight(shape), axis=axis, epsilon=0.1)


def transpose(g: Graph, x: str) -> str:
    g.axis(x)
    rank = len(g.shape(x))
    return g.add("Transpose", x, perm=g.random.sample(range(rank), rank))


def reshape(g: Graph, x: str) -> str:
    axis = g.axis(x)
    if g.chance(0.3):
        return g.add("Flatten", x, axis=axis)
    if g.chance(0.3):
        return g.add(g.pick("Squeeze", "Unsqueeze"), x, g.constant([axis]))
    return g.add(
        "Reshape", x, g.constant(g.random.sample(g.shape(x), len(g.shape(x)))), allowzero=1
    )


def cut(g: Graph, x: str) -> str:
    axis = g.axis(x)
    size = g.shape(x)[axis]
    if size > 0 and g.chance(0.4):
        shape = g.pick([], [3], [2, 2], [0])
        indices = np.reshape(g.picks(math.prod(shape), *range(-size, size)), shape)
        return g.add("Gather", x, g.constant(indices), axis=axis)
    start, end = sorted(g.picks(2, *range(size + 2)))
    bounds = g.pick((start, end + 1, axis, g.pick(1, 2)), (end, start - 99, axis, g.pick(-1, -2)))
    return g.add("Slice", x, *(g.constant([value]) for value in bounds))


def extend(g: Graph, x: str) -> str:
    axis, shape = g.axis(x), g.shape(x)
    if g.chance(0.3):
        shape[axis] = g.pick(0, 1, 3, 8)
        return g.add("Concat", *g.random.sample([x, g.operand(shape)], 2), axis=axis)
    if 0 in shape:
        raise Discarded
    if g.chance(0.2):
        return g.add("Tile", x, g.constant(g.picks(len(shape), 1, 1, 2)))
    if g.chance(0.2):
        return g.add("Expand", x, g.constant(_broadcast_partner(g, x)))
    pads = [min(size - 1, g.pick(0, 0, 1, 2)) for size in shape * 2]
    return g.add("Pad", x, g.constant(pads), mode=g.pick("constant", "reflect", "edge", "wrap"))


IMAGE_STEPS = [conv] * 5 + [conv_transpose, pool, pool, global_pool, resize, resize, channel_norm]
IMAGE_STEPS += [activation, activation, binary, residual, residual, cut, extend, transpose, reduce]
TENSOR_STEPS = [activation, binary, binary, residual, where, matmul, matmul, reduce, normalize]
TENSOR_STEPS += [transpose, reshape, cut, extend]


def image_graph(seed: int) -> tuple[onnx.ModelProto, Tensors]:
    g = Graph(seed)
    extents = g.pick(g.picks(1, 1, 9, 40), *[g.picks(2, 1, 4, 7, 12, 19)] * 4, g.picks(3, 2, 3, 6))
    first = g.input([g.pick(1, 1, 2), g.pick(1, 3, 4, 8, 13, 32), *extents])
    return grow(g, first, IMAGE_STEPS), g.inputs


def tensor_graph(seed: int) -> tuple[onnx.ModelProto, Tensors]:
    g = Graph(seed)
    first = g.input(g.picks(g.random.randint(0, 4), 0, 1, 1, 2, 2, 3, 3, 5, 7, 8, 17))
    return grow(g, first, TENSOR_STEPS), g.inputs
