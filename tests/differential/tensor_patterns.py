"""The patterns of the rules for activations, normalizations, matmuls and attention.

Each varies what its rule must allow for, and has near misses through Builder.miss, number and same.
"""

import math

import numpy as np

from tests.differential import steps
from tests.differential.builder import (
    Builder,
    Shape,
    Value,
    broadcast,
    each,
    fixed,
    least,
    product,
    require,
)


def times(g: Builder, x: Value, factor: float) -> Value:
    if g.chance():
        return g.binary("Mul", x, g.number(factor))
    return g.binary("Div", x, g.number(1 / factor))


def scaled_product(g: Builder, a: Value, b: Value, factor: float) -> Value:
    """a * b * factor, in any order."""
    if g.chance(0.4):
        return times(g, g.binary("Mul", a, b), factor)
    a, b = g.random.sample([a, b], 2)
    return g.binary("Mul", times(g, a, factor), b)


def squared(g: Builder, x: Value) -> Value:
    return g.binary("Pow", x, g.number(2)) if g.chance() else g.binary("Mul", x, g.same(x))


def no_ops(g: Builder, x: Value) -> Value:
    """Nodes that change nothing, and nodes that repeat each other."""
    match g.random.randrange(6):
        case 0:
            x = times(g, x, 1)
        case 1:
            wider = steps.cast(g, x, np.float64) if g.miss() else x
            x = steps.cast(g, wider, x.dtype)
        case 2:
            x = g.add(g.pick("Reshape", "Expand"), x, steps.shape_of(g, g.same(x)))
        case 3:
            x = steps.transpose(g, steps.transpose(g, x))
        case 4:
            other = g.add("Elu", g.same(x), alpha=2.0 if g.miss() else 1.0)
            x = g.binary("Add", g.add("Elu", x, alpha=1.0), other)
        case _:
            require(x.rank >= 2)
            flat = steps.reshape_to(g, x, [product(x.shape[:-2]), *x.shape[-2:]])
            shape = x.shape if g.miss() else [*x.shape[:-2], *x.shape[:-3:-1]]
            x = steps.reshape_to(g, steps.swap_last_two(g, flat), shape)
    return g.add("Neg", x)


def integers(g: Builder, x: Value) -> Value:
    """Patterns in integer arithmetic, where the rules for floats would be wrong."""
    require(x.rank >= 1)
    dtype = g.pick(np.int32, np.int64)

    def small(shape: Shape, low: int = -4) -> Value:
        return g.constant(g.numbers.integers(low, 5, [fixed(dim) for dim in shape]), dtype)

    y = g.drawn(x.shape, dtype, lambda shape: g.numbers.integers(-9, 10, shape))
    y = steps.multiply(g, y, small([x.shape[-1], g.pick(1, 4)]))
    for op in g.picks(g.pick(1, 2, 3), "Add", "Mul", "Div", "Max"):
        y = g.binary(op, y, small(g.pick([], y.shape[-1:]), low=1))
    if y.rank > 1 and least(y.shape[-2]) > 0 and g.chance():
        y = steps.gather(g, y, g.pick(0, -1), -2)
    return steps.cast(g, y, g.float)


def gelu(g: Builder, x: Value) -> Value:
    gate = g.binary("Add", g.add("Erf", times(g, x, 1 / math.sqrt(2))), g.number(1))
    return scaled_product(g, g.same(x), gate, 0.5)


def gelu_tanh(g: Builder, x: Value) -> Value:
    slope, cubic = math.sqrt(2 / math.pi), 0.044715
    if g.chance(0.3):
        inner = g.binary("Add", g.number(1), scaled_product(g, x, g.same(x), cubic))
        argument = scaled_product(g, x, inner, slope)
    elif g.chance():
        cube = times(g, g.binary("Pow", x, g.number(3)), cubic)
        argument = times(g, g.binary("Add", g.same(x), cube), slope)
    else:
        argument = times(g, g.binary("Add", x, scaled_product(g, x, squared(g, x), cubic)), slope)
    return scaled_product(g, x, g.binary("Add", g.add("Tanh", argument), g.number(1)), 0.5)


def swish(g: Builder, x: Value) -> Value:
    if g.chance():
        inner = x if g.chance() else g.binary("Mul", x, g.number(g.pick(1.702, -0.5, 0)))
        return g.binary("Mul", g.same(x), g.add("Sigmoid", inner))
    if g.chance():
        gate = g.add("HardSigmoid", x, alpha=0.2 if g.miss() else 1 / 6, beta=0.5)
        return g.binary("Mul", g.same(x), gate)
    relu6 = steps.clip(g, g.binary("Add", x, g.number(3)), 0, 5 if g.miss() else 6)
    return scaled_product(g, g.same(x), relu6, 1 / 6)


def log_softmax(g: Builder, x: Value) -> Value:
    require(x.rank)
    axis = g.axis(x)

    def reduced(op: str, value: Value) -> Value:
        axes = [g.axis(value) if g.miss() else axis]
        return steps.reduce_over(g, op, value, axes, int(not g.miss()))

    shifted = g.binary("Sub", x, reduced("ReduceMax", g.same(x)))
    total = reduced("ReduceSum", g.add("Exp", g.same(shifted)))
    return g.binary("Sub", shifted, g.add("Log", total))


def layer_norm(g: Builder, x: Value) -> Value:
    """Layer or RMS normalization, written with ReduceMean."""
    require(x.rank)
    count = min(x.rank, g.pick(1, 1, 2))

    def mean(value: Value) -> Value:
        axes = [g.axis(value)] if g.miss() else list(range(-count, 0))
        positive = [axis % value.rank for axis in axes]
        return steps.reduce_over(g, "ReduceMean", value, g.pick(axes, positive), int(not g.miss()))

    row = x.shape[-count:]
    if g.chance():
        x = g.binary("Sub", x, mean(g.same(x)))
    epsilon = g.pick(1e-5, 0.1) if g.float != np.float16 else 0.1
    variance = g.binary("Add", mean(squared(g, x)), g.number(epsilon))
    match g.random.randrange(4):
        case 0:
            y = g.binary("Div", x, g.add("Sqrt", variance))
        case 1:
            y = g.binary("Mul", x, g.add("Reciprocal", g.add("Sqrt", variance)))
        case 2:
            y = g.binary("Mul", x, g.binary("Div", g.number(1), g.add("Sqrt", variance)))
        case _:
            y = g.binary("Mul", x, g.binary("Pow", variance, g.number(-0.5)))
    for op in g.pick([], ["Mul"], ["Add"], ["Mul", "Add"], ["Mul", "Add"], ["Add", "Mul"]):
        y = g.binary(op, y, g.operand(g.partner(y) if g.miss() else g.pick(row, [1, *row])))
    return y


def optimizer_fusions(g: Builder, x: Value) -> Value:
    """The operators that ONNX Runtime's optimizer writes, which a rule splits up."""
    require(x.rank == 3)
    x = steps.multiply(g, x, g.weight([x.shape[-1], 8], 0.5))
    if g.chance():
        return g.add("com.microsoft." + g.pick("BiasGelu", "FastGelu"), x, g.operand([8]))
    skip = g.operand(g.pick(x.shape, x.shape, x.shape[1:]))
    kind, most = g.pick(("", 3), ("Simplified", 2))
    inputs = [x, skip, *(g.operand([8]) for _ in range(g.random.randint(1, most)))]
    return g.add(f"com.microsoft.Skip{kind}LayerNormalization", *inputs, epsilon=0.01)


def rotary(g: Builder, x: Value) -> Value:
    """x * cos + rotate_half(x) * sin, as transformers writes it."""
    require(x.rank >= 2)
    half = g.pick(1, 4, 19)
    x = steps.multiply(g, x, g.weight([x.shape[-1], 2 * half], 0.5))

    def part(start: int) -> Value:
        start = 1 if g.miss() else start
        bounds = [start - g.pick(0, 2 * half), start + half, g.pick(-1, x.rank - 1)]
        operands = [g.constant([bound]) for bound in bounds]
        return g.add("Slice", g.same(x), *operands, shape=[*x.shape[:-1], half])

    def table() -> Value:
        return g.operand([*g.partner(x)[:-1], 1 if g.miss() else 2 * half])

    turned = g.add("Concat", g.add("Neg", part(half)), part(0), shape=x.shape, axis=-1)
    return g.binary("Add", g.binary("Mul", x, table()), g.binary("Mul", turned, table()))


def n_bits_epilogue(g: Builder, x: Value) -> Value:
    """MatMulNBits, whose 2-bit weights take another kernel, and what may be fused into it."""
    require(x.rank >= 2 and least(x.shape[-1]) > 0)
    k, n, bits = fixed(x.shape[-1]), g.pick(1, 8, 35), g.pick(2, 4, 8)
    blocks = -(-k // 16)
    codes = g.constant(g.numbers.integers(0, 256, [n, blocks, 2 * bits]), np.uint8)
    scales = g.scale(g.numbers.uniform(-1, 1, [n, blocks]) / 2**bits)
    sizes = {"K": k, "N": n, "bits": bits, "block_size": 16}
    y = g.add("com.microsoft.MatMulNBits", x, codes, scales, shape=[*x.shape[:-1], n], **sizes)
    for _ in range(g.pick(0, 1, 2)):
        y = g.binary("Add", y, g.operand(g.pick([n], y.shape, g.partner(y))))
    return g.add(g.pick("Relu", "Sigmoid", "Neg"), y)


def projected_attention(g: Builder, x: Value) -> Value:
    """com.microsoft's Attention. Its projection is split off, unless the values are wider."""
    batch, tokens = g.dim(1, 2, may_be_empty=False), g.dim(1, 5, 19, may_be_empty=False)
    x = g.input([batch, tokens, 8], 1)
    widths = [8, 8, 12 if g.miss() else 8]
    inputs = [x, g.weight([8, sum(widths)], 0.5), g.operand([sum(widths)])]
    if g.chance():
        # The first key is always visible.
        inputs.append(
            g.drawn(
                [batch, tokens],
                np.int32,
                lambda sizes: (g.numbers.random(sizes) < 0.7) | (np.arange(sizes[1]) == 0),
            )
        )
    return g.add(
        "com.microsoft.Attention",
        *inputs,
        shape=[batch, tokens, widths[2]],
        num_heads=g.pick(1, 2),
        qkv_hidden_sizes=widths,
        scale=g.pick(0.0, 0.3),
        unidirectional=g.pick(0, 0, 1),
    )


def epilogue(g: Builder, y: Value, channel_axis: int, earlier: Value) -> Value:
    """Scales, biases, residuals and activations, in any order, after a matmul or convolution."""
    for _ in range(g.pick(1, 1, 2, 3, 4)):
        channels = y.shape[channel_axis:][:1] + [1] * len(y.shape[channel_axis:][1:])
        shape = g.partner(y) if g.miss() else g.pick([], [1] * y.rank, channels, channels)
        match g.random.randrange(8):
            case 0 | 1:
                op = g.pick("Add", "Add", "Mul", "Sub")
                y = g.binary(op, *g.random.sample([y, g.operand(shape)], 2))
            case 2:
                y = g.binary(g.pick("Mul", "Div"), y, g.weight(shape, 0.5, g.pick(1, -1)))
            case 3 if y.rank >= 2:
                y = steps.batch_norm(g, y)
            case 4 | 5:
                fits = earlier.shape == y.shape and g.chance(0.7)
                term = earlier if fits else g.operand(g.pick(y.shape, y.shape, g.partner(y)))
                y = g.binary(g.pick("Add", "Add", "Sum"), y, term)
            case _:
                y = steps.activation(g, y)
    return y


def matmul_epilogue(g: Builder, x: Value) -> Value:
    return epilogue(g, steps.matmul(g, x), -1, x)


def fused_matmul(g: Builder, x: Value) -> Value:
    """Matmuls into which ONNX Runtime's optimizer has already fused something."""
    require(x.rank >= 2)
    flip_a, flip_b, columns = g.pick(0, 0, 1), g.pick(0, 1), g.pick(1, 5, 16)
    rows, depth = x.shape[-2:][:: -1 if flip_a else 1]
    b = g.operand([depth, columns][:: -1 if flip_b else 1], 0.5)
    attributes = {"transA": flip_a, "transB": flip_b, "alpha": g.pick(1.0, -0.5)}
    shape = [*x.shape[:-2], rows, columns]
    if x.rank == 2 and g.chance():
        attributes["activation"] = g.pick("Relu", "Tanh")
        y = g.add("com.microsoft.FusedGemm", x, b, g.operand([columns]), shape=shape, **attributes)
    else:
        y = g.add("com.microsoft.FusedMatMul", x, b, shape=shape, **attributes)
    return epilogue(g, y, -1, x)


def gemm_batch_norm(g: Builder, x: Value) -> Value:
    return epilogue(g, steps.batch_norm(g, steps.gemm(g, x)), -1, x)


def matmul_layouts(g: Builder, x: Value) -> Value:
    """A transposed B, or reshapes around a Gemm."""
    require(x.rank >= 2)
    depth, columns = x.shape[-1], g.pick(1, 5, 16)
    if g.chance():
        b = g.pick(x, g.input([*x.shape[g.pick(0, -2) : -2], columns, depth]))
        return epilogue(g, steps.multiply(g, x, steps.swap_last_two(g, b)), -1, x)
    flat = steps.reshape_to(g, x, [product(x.shape[:-1]), depth])
    bias = g.operand(g.pick([columns], [], [flat.shape[0], 1] if g.miss() else [1, columns]))
    y = g.add("Gemm", flat, g.operand([depth, columns]), bias, shape=[flat.shape[0], columns])
    leading = x.shape[-2::-1] if g.miss() else x.shape[:-1]
    return epilogue(g, steps.reshape_to(g, y, [*leading, columns]), -1, x)


def token_gather(g: Builder, x: Value) -> Value:
    """One token of the result of nodes that work token by token."""
    require(x.rank >= 2)
    y = steps.multiply(g, x, g.operand([x.shape[-1]] * 2, 0.5))
    for step in g.picks(
        g.pick(0, 1, 3), steps.binary, steps.activation, steps.normalize, layer_norm
    ):
        y = step(g, y)
    if g.chance():
        y = g.binary("Add", y, x)
    axis = g.axis(y) if g.miss() else g.pick(-2, y.rank - 2, 0)
    index = 1 if g.miss() else g.pick(0, -1)
    require(least(y.shape[axis]) > max(index, 0))
    return steps.gather(g, y, g.pick(index, [index], [[index]]), axis)


def _mask(g: Builder, scores: Value) -> Value:
    """Hides some keys, and sometimes all the keys of a query."""
    shape = g.partner(scores) if g.chance(0.3) else scores.shape[-g.pick(1, 2) :]
    lowest = float(np.finfo(g.float).min)
    fill = g.pick(-np.inf, -np.inf, lowest, lowest, max(-1e30, lowest), -1e4)
    if g.float == np.float16:  # A finite fill would round the scores away in only some runtimes.
        fill = -np.inf

    def visible(sizes: list[int]) -> np.ndarray:
        seen = np.array(g.numbers.random(sizes) < 0.6)
        if seen.size and g.chance(0.3):
            seen[tuple(g.random.randrange(size) for size in sizes[:-1])] = False
        return seen

    if g.chance(0.4):
        # Adding -1e4 leaves a score three decimals, so a softmax would magnify its last rounding.
        fill = -30.0 if fill == -1e4 else fill
        return g.binary(
            "Add", scores, g.drawn(shape, g.float, lambda s: np.where(visible(s), 0, fill))
        )
    branches = [scores, g.constant(0 if g.miss() else fill, g.float)]
    if g.chance():
        condition = g.drawn(shape, bool, visible)
    else:
        condition, branches = g.drawn(shape, bool, lambda s: ~visible(s)), branches[::-1]
    return g.add("Where", condition, *branches, shape=broadcast(shape, scores.shape), dtype=g.float)


def attention(g: Builder, x: Value) -> Value:
    """`x` holds the queries: [batch, heads, tokens, size], or without the heads."""
    require(x.rank in (3, 4))
    by_token = x.rank == 4 and g.chance()
    q = steps.permute(g, x, [0, 2, 1, 3]) if by_token else x
    stack = [each(lambda n: g.pick(1, n), dim) if g.chance(0.15) else dim for dim in q.shape[:-2]]
    keys = g.dim(1, 2, 5, 19, 70)

    def operand(size: int | tuple[int, ...]) -> Value:
        if not by_token:
            return g.input([*stack, keys, size], 1)
        return steps.permute(g, g.input([stack[0], keys, stack[1], size], 1), [0, 2, 1, 3])

    k, v = steps.swap_last_two(g, operand(q.shape[-1])), operand(g.pick(q.shape[-1], 3, 16))
    if g.chance(0.3):
        q, k = times(g, q, 0.6), times(g, k, g.pick(0.6, -0.6))
    scores = steps.multiply(g, q, k)
    if g.chance():
        scores = times(g, scores, 0.35)
    for _ in range(g.pick(0, 1, 1, 1, 2)):
        scores = _mask(g, scores)
    if g.miss():
        scores = times(g, scores, 0.5)
    weights = g.add("Softmax", scores, axis=-2 if g.miss() else g.pick(-1, scores.rank - 1))
    if g.chance(0.3):
        zero = g.constant(0.5 if g.miss() else 0, g.float)
        weights = g.add("Where", g.add("IsNaN", weights, dtype=bool), zero, weights, dtype=g.float)
    y = steps.multiply(g, weights, v)
    if by_token and y.rank == 4:
        return steps.permute(g, y, [0, 2, 1, 3])
    return steps.transpose(g, y) if g.chance(0.3) else y
