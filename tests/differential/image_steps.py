"""Steps of one operator on images: [N, C, spatial...]."""

import math
from typing import Any

import numpy as np

from tests.differential import steps
from tests.differential.builder import Builder, Shape, Value, each, fixed, least, require

Window = dict[str, Any]


def spatial_rank(x: Value) -> int:
    require(3 <= x.rank <= 5 and all(least(dim) > 0 for dim in x.shape[1:]))
    return x.rank - 2


def square_window(x: Value, size: int, stride: int = 1) -> Window:
    """One of the windows that have fast paths."""
    rank = spatial_rank(x)
    return {
        "kernel_shape": [size] * rank,
        "strides": [stride] * rank,
        "pads": [size // 2] * 2 * rank,
    }


def random_window(g: Builder, x: Value) -> Window:
    """A sliding window that fits the input, and never covers only padding."""
    rank, extents = spatial_rank(x), [least(dim) for dim in x.shape[2:]]
    if g.chance(0.4):
        return square_window(x, g.pick(1, 3, 3, 5), g.pick(1, 1, 2))
    kernel = [min(size, g.pick(1, 2, 3, 4)) for size in extents]
    window: Window = {"kernel_shape": kernel, "strides": g.picks(rank, 1, 1, 2, 3)}
    if g.chance(0.3):
        # ONNX Runtime shifts the window when a stride beyond the kernel makes the padding negative.
        window["strides"] = list(map(min, window["strides"], kernel))
        return window | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    fits = [2 * k - 1 <= size for k, size in zip(kernel, extents, strict=True)]
    window["dilations"] = [g.pick(1, 1, 2) if fit else 1 for fit in fits]
    return window | {"pads": [g.random.randrange(size) for size in kernel * 2]}


def slide(x: Value, window: Window, transposed: bool = False) -> Shape:
    """The spatial dimensions of the output."""
    rank = x.rank - 2
    pads = window.get("pads", [0] * 2 * rank)

    def output(axis: int, size: int) -> int:
        stride, padding = window["strides"][axis], pads[axis] + pads[axis + rank]
        span = (window["kernel_shape"][axis] - 1) * window.get("dilations", [1] * rank)[axis] + 1
        if window.get("auto_pad", "").startswith("SAME"):
            return int(size * stride if transposed else -(-size // stride))
        if transposed:
            extra = window.get("output_padding", [0] * rank)[axis]
            return int((size - 1) * stride + span - padding + extra)
        steps = (size + padding - span) // stride
        # In ceil mode there is one more window, if it starts inside the image.
        partial = (size + padding - span) % stride and (steps + 1) * stride < size + pads[axis]
        return int(steps + 1 + bool(partial and window.get("ceil_mode")))

    shape = [each(output, axis, dim) for axis, dim in enumerate(x.shape[2:])]
    require(all(least(dim) > 0 for dim in shape))
    return shape


def random_groups(g: Builder, x: Value) -> int:
    spatial_rank(x)
    channels = fixed(x.shape[1])
    return int(g.pick(1, 1, 1, channels, *(n for n in (2, 3, 4) if channels % n == 0)))


def convolve(g: Builder, x: Value, outputs: int, groups: int, window: Window) -> Value:
    filters = [fixed(x.shape[1]) // groups, *window["kernel_shape"]]
    weight = g.operand([outputs, *filters], 2 / math.sqrt(math.prod(filters)))
    bias = g.operand([outputs]) if g.chance() else None
    shape = [x.shape[0], outputs, *slide(x, window)]
    return g.add("Conv", x, weight, bias, shape=shape, group=groups, **window)


def conv(g: Builder, x: Value) -> Value:
    groups = random_groups(g, x)
    outputs = groups * (g.pick(1, 1, 2) if groups > 4 else g.pick(1, 3, 8, 17, 32))
    return convolve(g, x, g.pick(outputs, fixed(x.shape[1])), groups, random_window(g, x))


def conv_transpose(g: Builder, x: Value) -> Value:
    window, groups, outputs = random_window(g, x), random_groups(g, x), g.pick(1, 2, 5)
    if "auto_pad" not in window:
        window["output_padding"] = [g.random.randrange(stride) for stride in window["strides"]]
    weight = g.operand([x.shape[1], outputs, *window["kernel_shape"]], 0.4)
    bias = g.operand([groups * outputs]) if g.chance() else None
    shape = [x.shape[0], groups * outputs, *slide(x, window, transposed=True)]
    return g.add("ConvTranspose", x, weight, bias, shape=shape, group=groups, **window)


def pool(g: Builder, x: Value, op: str = "") -> Value:
    window = random_window(g, x)
    op = op or g.pick("MaxPool", "AveragePool", "LpPool")
    require(op == "MaxPool" or g.opset >= 19)
    if "auto_pad" not in window:
        window["ceil_mode"] = g.pick(0, 1)
    attributes = {
        "AveragePool": {"count_include_pad": g.pick(0, 1)},
        "LpPool": {"p": g.pick(1, 2, 3) if g.float != np.float16 else 1},
    }.get(op, {})
    return g.add(op, x, shape=[*x.shape[:2], *slide(x, window)], **window, **attributes)


def global_pool(g: Builder, x: Value) -> Value:
    shape = [*x.shape[:2], *[1] * spatial_rank(x)]
    return g.add(g.pick("GlobalAveragePool", "GlobalMaxPool"), x, shape=shape)


def _resize_attributes(g: Builder) -> dict[str, Any]:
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
    return attributes


def resize(g: Builder, x: Value) -> Value:
    require(g.opset >= 19)
    rank, old, attributes = spatial_rank(x), x.shape[2:], _resize_attributes(g)
    transform = attributes["coordinate_transformation_mode"]
    leading = x.shape[:2]
    if g.chance(0.3):
        attributes["axes"], leading = list(range(2, x.rank)), []
    roi = None
    if transform == "tf_crop_and_resize":
        # Rounder numbers would put some positions on ties between two pixels.
        starts = [0] * len(leading) + g.picks(rank, 0, 0.131719, -0.211307)
        ends = [1] * len(leading) + g.picks(rank, 0.712903, 0.931141, 1.173119)
        roi = g.constant(starts + ends, np.float32)
        attributes["extrapolation_value"] = 1.5
    target: list[Value | None]
    if not roi and g.chance():
        scales = g.picks(rank, 0.5, 0.75, 1.5, 2, 3)
        quarters = [each(int.__mul__, dim, int(4 * s)) for dim, s in zip(old, scales, strict=True)]
        new = [each(lambda size: size // 4, dim) for dim in quarters]
        whole = all(each(lambda size: size % 4, dim) == 0 for dim in quarters)
        target = [g.constant([1] * len(leading) + scales, np.float32)]
    else:
        wanted = [g.random.randint(1, 2 * least(dim) + 1) for dim in old]
        policy = "stretch" if leading else g.pick("stretch", "not_larger", "not_smaller")
        attributes["keep_aspect_ratio_policy"], whole = policy, policy == "stretch"
        target, new = [None, g.constant([*map(fixed, leading), *wanted])], list(wanted)
        if not whole:
            ratios = [size / fixed(dim) for size, dim in zip(wanted, old, strict=True)]
            ratio = min(ratios) if policy == "not_larger" else max(ratios)
            # The precision of the arithmetic decides how a half is rounded.
            require(all(abs(ratio * fixed(dim) % 1 - 0.5) > 1e-3 for dim in old))
            new = [round(ratio * fixed(dim)) for dim in old]
        # ONNX Runtime forgets to crop an axis that keeps its size.
        require(not roi or all(each(int.__eq__, *pair) == 0 for pair in zip(new, old, strict=True)))
    # ONNX Runtime and ONNX's reference disagree on whether these use the length before rounding.
    require(whole or not (roi or transform == "align_corners"))
    # These positions land on ties, which the precision of the arithmetic decides.
    require(whole or attributes["mode"] != "nearest" or transform != "half_pixel_symmetric")
    require(all(least(dim) > 0 for dim in new))
    return g.add("Resize", x, roi, *target, shape=[*x.shape[:2], *new], **attributes)


def channel_norm(g: Builder, x: Value) -> Value:
    spatial_rank(x)
    if g.chance(0.15) and x.rank == 4:
        return g.add("LRN", x, size=3, alpha=0.5)
    if g.chance(0.2):
        scale, bias = g.weight(x.shape[1:2]), g.weight(x.shape[1:2])
        return g.add("InstanceNormalization", x, scale, bias, epsilon=0.1)
    return steps.batch_norm(g, x)


def residual(g: Builder, x: Value) -> Value:
    return steps.rejoin(g, x, g.pick(conv, conv, steps.activation, steps.binary)(g, x))


IMAGE_STEPS = [*[conv] * 5, conv_transpose, pool, pool, global_pool, resize, resize, channel_norm]
IMAGE_STEPS += [residual, residual, steps.activation, steps.activation, steps.binary, steps.cut]
IMAGE_STEPS += [steps.extend, steps.transpose, steps.reduce, steps.where, steps.normalize]
