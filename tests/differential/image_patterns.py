"""The patterns of the rules for convolutions and the channels-last layout."""

from tests.differential import image_steps, steps
from tests.differential.builder import Builder, Value, each, fixed, least, product, require
from tests.differential.image_steps import convolve, square_window
from tests.differential.tensor_patterns import epilogue


def conv_epilogue(g: Builder, x: Value) -> Value:
    step = g.pick(image_steps.conv, image_steps.conv, image_steps.conv, image_steps.conv_transpose)
    return epilogue(g, step(g, x), 1, x)


def fused_conv(g: Builder, x: Value) -> Value:
    """A convolution into which ONNX Runtime's optimizer has already fused something."""
    window, channels = square_window(x, g.pick(1, 3)), fixed(x.shape[1])
    groups = image_steps.random_groups(g, x)
    weight = g.operand([channels, channels // groups, *window["kernel_shape"]], 0.3)
    inputs = [x, weight, g.operand([channels]), g.pick(None, x)]
    window |= g.pick({}, {"activation": "Relu"}, {"activation": "Tanh"})
    return epilogue(g, g.add("com.microsoft.FusedConv", *inputs, group=groups, **window), 1, x)


def padded_conv(g: Builder, x: Value) -> Value:
    rank = image_steps.spatial_rank(x)
    x = convolve(g, x, g.pick(2, 8), 1, square_window(x, 1)) if g.chance(0.7) else x
    if g.chance(0.2):  # The image may be empty until it is padded.
        source = g.input([x.shape[0], *(g.dim(1, 4) for _ in range(rank)), x.shape[1]])
        x = steps.permute(g, source, [0, rank + 1, *range(1, rank + 1)])
    pads = [n for _ in range(2) for n in (0, int(g.miss()), *g.picks(rank, 0, 1, 2))]
    if g.miss():
        pads[-1] = -1
    value = g.pick(1.0, -float("inf")) if g.miss() else g.pick(None, 0.0)
    padded = steps.pad(g, x, pads, "edge" if g.miss() and min(pads) >= 0 else "constant", value)
    return image_steps.pool(g, padded) if g.chance(0.15) else image_steps.conv(g, padded)


def separable_conv(g: Builder, x: Value) -> Value:
    """An inverted residual block, or a part of one."""
    require(x.rank == 4)

    def pointwise(value: Value, outputs: int) -> Value:
        window = square_window(value, 3 if g.miss() else 1, 2 if g.miss() else 1)
        return convolve(g, value, outputs, 1, window)

    y = steps.activation(g, pointwise(x, g.pick(4, 16, 27))) if g.chance(0.7) else x
    channels = fixed(y.shape[1])
    y = convolve(g, y, channels * (1 + g.miss()), channels, image_steps.random_window(g, y))
    y = epilogue(g, y, 1, x) if g.chance() else y
    return epilogue(g, pointwise(y, fixed(x.shape[1])), 1, x) if g.chance(0.7) else y


def winograd_conv(g: Builder, x: Value) -> Value:
    """A 3x3 convolution with enough channels for Winograd's algorithm."""
    require(x.rank == 4)
    stride = g.pick(1, 1, 1, 1, 2)
    channels = 96 if stride == 2 else g.pick(3, 8, 16, 21, 32, 32)
    x = (
        convolve(g, x, channels, 1, square_window(x, 1))
        if stride == 2
        else g.input([x.shape[0], channels, *x.shape[2:]])
    )
    window = square_window(x, 3, stride) | {"pads": g.pick([1] * 4, g.picks(4, 0, 1, 2))}
    if g.miss():
        window["dilations"] = [2, 1]
    y = convolve(g, x, max(channels, 16), g.pick(1, 1, 2, 4) if channels == 32 else 1, window)
    return epilogue(g, y, 1, x) if g.chance() else y


def between_convs(g: Builder, x: Value) -> Value:
    """Operators through which the layout is carried, and some that stop it."""
    if g.chance(0.2):  # A model that was converted from a channels-last framework.
        source = g.input([x.shape[0], *x.shape[2:], *x.shape[1:2]])
        x = steps.permute(g, source, [0, x.rank - 1, *range(1, x.rank - 1)])
    y = convolve(g, x, g.pick(1, 3, 8, 17), 1, square_window(x, 1))
    if g.chance(0.1):
        return g.add("Expand", g.weight([]), steps.shape_of(g, y), shape=y.shape)
    return image_steps.conv(g, y) if g.chance(0.1) else g.pick(*image_steps.IMAGE_STEPS[5:])(g, y)


def narrow_groups(g: Builder, x: Value) -> Value:
    """A 3x3 convolution with several groups in a SIMD vector."""
    require(x.rank == 4)
    width, groups = g.pick(2, 4, 8), g.pick(8, 9)
    x = convolve(g, x, width * groups, 1, square_window(x, 1))
    window = square_window(x, 3, g.pick(1, 2))
    return epilogue(g, convolve(g, x, groups * (width + g.miss()), groups, window), 1, x)


def conv_prologue(g: Builder, x: Value) -> Value:
    """What DenseNet and squeeze-and-excite put before a 1x1 convolution."""
    require(x.rank == 4)
    y = convolve(g, x, g.pick(2, 7, 20), 1, square_window(x, 1))
    if g.chance():
        y = steps.concat(g, [y, g.pick(x, y), *[x] * g.pick(0, 1)], 1)
    if g.chance(0.4):
        y = steps.batch_norm(g, y)
    elif g.chance(0.7):
        pooled = steps.reduce_over(g, "ReduceMean", y, [2] if g.miss() else [2, 3])
        y = g.binary("Mul", y, g.add("Sigmoid", pooled))
    y = steps.activation(g, y) if g.chance() else y
    y = convolve(g, y, fixed(x.shape[1]), 1, square_window(y, 1, 1 + g.miss()))
    return epilogue(g, y, 1, x) if g.chance() else y


def group_norm(g: Builder, x: Value) -> Value:
    """As PyTorch exports it."""
    require(least(x.shape[0]) > 0)
    channels, groups = g.pick((8, 1), (12, 3), (22, 2), (4, 4))
    y = convolve(g, x, channels, 1, square_window(x, 1)) if g.chance(0.8) else x
    groups = groups if y is not x else 1
    first = 1 if g.miss() else 0
    shape = [first or y.shape[0], groups]
    rest = each(int.__floordiv__, product(y.shape[1 - first :]), groups)
    grouped = g.add("Reshape", y, g.constant([first, groups, -1]), shape=[*shape, rest])
    terms = g.weight([groups]), g.weight([groups])
    normed = g.add("InstanceNormalization", grouped, *terms, epsilon=0.1)
    return epilogue(g, g.add("Reshape", normed, steps.shape_of(g, y), shape=y.shape), 1, y)


def channel_shuffle(g: Builder, x: Value) -> Value:
    require(x.rank == 4)
    groups, members = g.pick((2, 9), (3, 4), (5, 2))
    y = convolve(g, x, groups * members, 1, square_window(x, 1))
    parts = [groups, members, *map(fixed, y.shape[2:])]
    split = g.add("Reshape", y, g.constant([0, *parts]), shape=[y.shape[0], *parts])
    swapped = steps.permute(g, split, [0, 2, 1, 4, 3] if g.miss() else [0, 2, 1, 3, 4])
    return g.add("Reshape", swapped, g.constant([0, groups * members, *parts[2:]]), shape=y.shape)
