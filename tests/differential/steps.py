"""Steps of one or two operators that work on tensors of any rank."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from tests.differential.builder import (
    Builder,
    Dim,
    Value,
    broadcast,
    each,
    fixed,
    least,
    product,
    require,
)


def clip(g: Builder, x: Value, low: float | None, high: float | None) -> Value:
    return g.add("Clip", x, *(b if b is None else g.constant(b, x.dtype) for b in (low, high)))


def cast(g: Builder, x: Value, dtype: Any) -> Value:
    return g.add("Cast", x, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def permute(g: Builder, x: Value, perm: Sequence[int]) -> Value:
    return g.add("Transpose", x, perm=list(perm), shape=[x.shape[axis] for axis in perm])


def swap_last_two(g: Builder, x: Value) -> Value:
    require(x.rank >= 2)
    return permute(g, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def reshape_to(g: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """One dimension may be dynamic."""
    target = [-1 if isinstance(dim, tuple) else dim for dim in shape]
    require(-1 not in target or (target.count(-1) == 1 and 0 not in target))
    return g.add("Reshape", x, g.constant(target), shape=shape, allowzero=int(0 in target))


def shape_of(g: Builder, x: Value) -> Value:
    return g.add("Shape", x, shape=[x.rank], dtype=np.int64)


def multiply(g: Builder, a: Value, b: Value) -> Value:
    """MatMul of two values whose K is the same."""
    columns = b.shape[-1:] if b.rank > 1 else []
    shape = [*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns]
    return g.add("MatMul", a, b, shape=shape)


def reduce_over(g: Builder, op: str, x: Value, axes: Sequence[int], keep: int = 1) -> Value:
    reduced = {axis % x.rank for axis in axes}
    shape = [
        1 if i in reduced else dim for i, dim in enumerate(x.shape) if keep or i not in reduced
    ]
    if g.opset < 18 and op != "ReduceSum":
        return g.add(op, x, shape=shape, axes=list(axes), keepdims=keep)
    return g.add(op, x, g.constant(axes), shape=shape, keepdims=keep)


def activation(g: Builder, x: Value) -> Value:
    if g.chance(0.2):
        return clip(g, x, g.pick(0, 0, -1, 1, None), g.pick(0.5, 6, np.inf, None))
    if g.chance(0.1):
        return g.binary("Mul", x, g.add(g.pick("Sigmoid", "HardSigmoid"), x))
    if g.chance(0.1):
        return g.add("PRelu", x, g.weight(g.pick([], [1] * x.rank, x.shape[-1:])))
    ops = "Relu Relu Relu LeakyRelu Sigmoid Tanh HardSwish Gelu Elu Erf Abs Neg Softplus Identity"
    op = g.pick(*ops.split())
    require(op != "Gelu" or g.opset >= 20)
    return g.add(op, x, **({"approximate": g.pick("none", "tanh")} if op == "Gelu" else {}))


def binary(g: Builder, x: Value) -> Value:
    if g.chance(0.15):
        return g.binary("Div", x, g.weight(g.partner(x), 0.5, 1))
    operands = g.random.sample([x, g.operand(g.partner(x))], 2)
    return g.binary(g.pick("Add", "Add", "Mul", "Sub", "Max", "Min"), *operands)


def concat(g: Builder, parts: Sequence[Value], axis: int) -> Value:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        require(part.rank == len(shape))
        require(all(part.shape[i] == shape[i] for i in range(part.rank) if i != axis % part.rank))
        shape[axis] = each(int.__add__, shape[axis], part.shape[axis])
    return g.add("Concat", *parts, shape=shape, axis=axis)


def rejoin(g: Builder, x: Value, branch: Value) -> Value:
    """Joins two uses of one value, so that neither may overwrite it."""
    return concat(g, [x, branch], g.axis(x)) if g.chance(0.3) else g.binary("Add", x, branch)


def residual(g: Builder, x: Value) -> Value:
    return rejoin(g, x, g.pick(activation, binary, matmul)(g, x))


def where(g: Builder, x: Value) -> Value:
    mask = g.add("Greater", g.input(g.partner(x)), g.weight([]), dtype=bool)
    other = g.operand(g.partner(x))
    shape = broadcast(mask.shape, x.shape, other.shape)
    return g.add("Where", mask, x, other, shape=shape, dtype=x.dtype)


def gemm(g: Builder, x: Value) -> Value:
    require(x.rank == 2)
    flip_a, flip_b = g.pick(0, 0, 1), g.pick(0, 1)
    rows, columns = x.shape[flip_a], g.pick(1, 5, 16, 33)
    weight = g.operand([x.shape[1 - flip_a], columns][:: -1 if flip_b else 1], 0.5)
    bias = g.operand(g.pick([], [columns], [1, columns], [rows, 1])) if g.chance(0.7) else None
    scales = {"alpha": g.pick(1.0, 0.5), "beta": g.pick(1.0, 1.0, -2.0, 0.0)}
    shape = [rows, columns]
    return g.add("Gemm", x, weight, bias, shape=shape, transA=flip_a, transB=flip_b, **scales)


def matmul(g: Builder, x: Value) -> Value:
    require(x.rank)
    if x.rank == 2 and g.chance():
        return gemm(g, x)
    batch = g.pick([], [], [g.pick(1, dim) for dim in x.shape[:-2]])
    matrix = [*batch, x.shape[-1], g.pick(1, 5, 16, 33, x.shape[-1], x.shape[-1])]
    return multiply(g, x, g.operand(x.shape[-1:] if g.chance(0.15) else matrix, 0.5))


def reduce(g: Builder, x: Value) -> Value:
    axes = [axis for axis in range(x.rank) if g.chance(0.4)] or [g.axis(x)]
    op = g.pick("Sum", "L1", "L2", "SumSquare", "Mean", "Mean", "Max", "Min", "LogSumExp")
    # Long sums overflow float16, at a node that depends on where a runtime rounds.
    require(g.float != np.float16 or op in ("Mean", "Max", "Min"))
    return reduce_over(g, "Reduce" + op, x, axes, g.pick(0, 1))


def normalize(g: Builder, x: Value) -> Value:
    axis = g.axis(x)
    if g.chance():
        return g.add(g.pick("Softmax", "LogSoftmax"), x, axis=axis)
    shape = x.shape[axis:]
    return g.add("LayerNormalization", x, g.weight(shape), g.weight(shape), axis=axis, epsilon=0.1)


def batch_norm(g: Builder, x: Value) -> Value:
    require(x.rank >= 2)
    scale, bias, mean = (g.operand(x.shape[1:2]) for _ in range(3))
    inputs = [x, scale, bias, mean, g.weight(x.shape[1:2], 0.5, 1)]
    if g.miss() and least(product(x.shape)) > 0:
        results = [(value.shape, x.dtype) for value in (x, mean, mean)]
        return g.add_many("BatchNormalization", inputs, results, training_mode=1, epsilon=0.1)[0]
    return g.add("BatchNormalization", *inputs)


def transpose(g: Builder, x: Value) -> Value:
    require(x.rank)
    if g.chance(0.1):
        return g.add("Transpose", x, shape=x.shape[::-1])
    return permute(g, x, g.random.sample(range(x.rank), x.rank))


def reshape(g: Builder, x: Value) -> Value:
    axis, shape = g.axis(x), list(x.shape)
    if g.chance(0.3):
        return g.add("Flatten", x, axis=axis, shape=[product(shape[:axis]), product(shape[axis:])])
    if g.chance(0.2) and x.rank < 5:
        shape.insert(axis % (x.rank + 1), 1)
        return g.add("Unsqueeze", x, g.constant([axis]), shape=shape)
    if shape[axis] == 1 and g.chance():
        del shape[axis]
        return g.add("Squeeze", x, g.constant([axis]), shape=shape)
    return reshape_to(g, x, g.random.sample(shape, x.rank))


def gather(g: Builder, x: Value, indices: Any, axis: int) -> Value:
    at = axis % x.rank
    shape = [*x.shape[:at], *np.shape(indices), *x.shape[at + 1 :]]
    return g.add("Gather", x, g.constant(indices), shape=shape, axis=axis)


def cut(g: Builder, x: Value) -> Value:
    axis, shape = g.axis(x), list(x.shape)
    size = least(shape[axis])
    if size > 0 and g.chance(0.3):
        picked = g.pick([], [3], [2, 2], [0])
        return gather(
            g, x, np.reshape(g.picks(math.prod(picked), *range(-size, size)), picked), axis
        )
    if g.chance(0.25):
        first = g.random.randint(0, fixed(shape[axis]))
        lengths, before, after = [first, size - first], shape[:axis], shape[axis:][1:]
        results = [([*before, length, *after], x.dtype) for length in lengths]
        parts = g.add_many("Split", [x, g.constant(lengths)], results, axis=axis)
        return concat(g, parts[::-1], axis) if g.chance() else parts[g.pick(0, 1)]
    low, high = sorted(g.picks(2, *range(size + 2)))
    start, end, step = g.pick((low, high + 1, g.pick(1, 2)), (high, low - 999, g.pick(-1, -2)))
    shape[axis] = each(lambda length: len(range(length)[start:end:step]), shape[axis])
    return g.add("Slice", x, *(g.constant([n]) for n in (start, end, axis, step)), shape=shape)


def pad(g: Builder, x: Value, pads: list[int], mode: str, value: float | None = None) -> Value:
    added = map(int.__add__, pads[: x.rank], pads[x.rank :])
    shape = [each(int.__add__, dim, more) for dim, more in zip(x.shape, added, strict=True)]
    require(all(least(dim) >= 0 for dim in shape))
    fill = None if value is None else g.constant(value, x.dtype)
    return g.add("Pad", x, g.constant(pads), fill, shape=shape, mode=mode)


def extend(g: Builder, x: Value) -> Value:
    axis, shape = g.axis(x), list(x.shape)
    if g.chance(0.3):
        shape[axis] = g.pick(0, 1, 3, 8)
        return concat(g, g.random.sample([x, g.operand(shape)], 2), axis)
    if g.chance(0.2):
        repeats = g.picks(x.rank, 1, 1, 2)
        shape = [each(int.__mul__, *pair) for pair in zip(shape, repeats, strict=True)]
        return g.add("Tile", x, g.constant(repeats), shape=shape)
    if g.chance(0.2):
        target = [fixed(dim) for dim in g.partner(x)]
        return g.add("Expand", x, g.constant(target), shape=broadcast(shape, target))
    require(least(product(shape)) > 0)
    pads = [min(least(dim) - 1, g.pick(0, 0, 1, 2)) for dim in shape * 2]
    return pad(g, x, pads, g.pick("constant", "reflect", "edge", *["wrap"] * (g.opset >= 19)))


TENSOR_STEPS = [activation, binary, binary, residual, where, matmul, matmul, reduce, normalize]
TENSOR_STEPS += [transpose, reshape, cut, extend]
