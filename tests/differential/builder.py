"""Builds a random graph together with its inputs for several runs.

The builder tracks shapes itself, since asking a runtime about each node would cost far more than
the whole comparison. A dimension is either one size, or a tuple with a size for each run.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tests.differential.case import WEIGHT_PREFIX, Case, make_tensor

RUNS = 3
MAX_ELEMENTS = 60_000
SPECIAL_VALUES = (np.nan, np.inf, -np.inf, np.inf, -np.inf, 0.0)

Dim = int | tuple[int, ...]
Shape = list[Dim]
# Draws the data of an input, given its shape in one run.
Draw = Callable[[list[int]], np.ndarray]


class Discarded(Exception):
    """The step does not fit the value, or its right result would be in doubt."""


def require(condition: object) -> None:
    if not condition:
        raise Discarded


def sizes(dim: Dim) -> tuple[int, ...]:
    """The size in each run."""
    return dim if isinstance(dim, tuple) else (dim,) * RUNS


def each(function: Callable[..., int], *dims: Dim) -> Dim:
    """Applies `function` to the sizes, run by run."""
    results = tuple(map(function, *map(sizes, dims)))
    return results[0] if len(set(results)) == 1 else results


def least(dim: Dim) -> int:
    return min(sizes(dim))


def fixed(dim: Dim) -> int:
    """The size of a dimension that must not change between runs."""
    if isinstance(dim, tuple):
        raise Discarded
    return dim


def product(shape: Sequence[Dim]) -> Dim:
    return each(lambda *numbers: math.prod(numbers), 1, *shape)


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    def join(a: int, b: int) -> int:
        require(a == b or 1 in (a, b))
        return b if a == 1 else a

    result: Shape = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] != shape[axis] and shape[axis] != 1:
                result[axis] = each(join, result[axis], shape[axis])
    return result


@dataclass
class Value:
    name: str
    shape: Shape
    dtype: Any

    @property
    def rank(self) -> int:
        return len(self.shape)


class Builder:
    def __init__(self, seed: str, float_type: Any) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(self.random.getrandbits(64))
        self.float: Any = float_type
        self.opset: int = self.pick(17, 21, 21)
        # Each graph has only some of these traits, so that most patterns still match.
        self.miss_rate: float = self.pick(0, 0, 0.12)
        self._dynamic_rate: float = self.pick(0, 0.4, 0.8)
        self._empty_rate: float = self.pick(0, 0, 0, 0.2)
        self._input_rate: float = self.pick(0, 0.3)
        self._special_weight_rate = 0.2 if self.chance(0.1) else 0
        self._special_input_rates = [0, self.pick(0, 0.8), self.pick(0, 0.5)]

        self.nodes: list[tuple[str, list[str], list[Value], dict[str, Any]]] = []
        self._constants: dict[str, np.ndarray] = {}
        self._inputs: dict[str, tuple[Value, Draw]] = {}
        self._count = 0

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def picks(self, count: int, *choices: Any) -> list[Any]:
        return self.random.choices(choices, k=count)

    def chance(self, probability: float = 0.5) -> bool:
        return self.random.random() < probability

    def miss(self) -> bool:
        """Whether to make this part of a pattern a near miss."""
        return self.chance(self.miss_rate)

    def axis(self, x: Value) -> int:
        require(x.rank)
        return self.random.randrange(-x.rank, x.rank)

    def dim(self, *choices: int, may_be_empty: bool = True) -> Dim:
        """A dimension that may change between runs, and may be 0."""
        if may_be_empty and self.chance(self._empty_rate):
            choices = (*choices, *[0] * len(choices))
        if not self.chance(self._dynamic_rate):
            return int(self.pick(*choices))
        return each(lambda _: self.pick(*choices), 0)

    def partner(self, x: Value) -> Shape:
        """A shape that broadcasts with `x`. It may enlarge `x`, or be 1 in only some runs."""
        if self.chance(0.25):
            return list(x.shape)
        shape = [
            self.pick(1, 3) if dim == 1 else self.pick(1, dim)
            for dim in x.shape[self.random.randint(0, x.rank) :]
        ]
        if self.chance(0.3 * self._dynamic_rate):
            shape = [each(lambda size: self.pick(1, size), dim) for dim in shape]
        return [2, *shape] if len(shape) == x.rank < 5 and self.chance(0.1) else shape

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def constant(self, data: Any, dtype: Any = np.int64, prefix: str = "c") -> Value:
        array = np.asarray(data, dtype)
        value = Value(self._name(prefix), list(array.shape), dtype)
        self._constants[value.name] = array
        return value

    def number(self, value: float) -> Value:
        """A float constant of a pattern. A near miss has another value, or extra axes."""
        if not self.miss():
            return self.constant(value, self.float)
        if self.chance():
            return self.constant(np.full([1] * self.pick(1, 2, 5), value), self.float)
        return self.constant(value * self.pick(1.000005, 1.05, -1), self.float)

    def scale(self, data: Any) -> Value:
        """A float constant that may be perturbed like a weight, but is always finite."""
        return self.constant(data, self.float, WEIGHT_PREFIX)

    def weight(self, shape: Sequence[Dim], scale: float = 1, offset: float = 0) -> Value:
        data = self.numbers.uniform(offset - scale, offset + scale, [fixed(dim) for dim in shape])
        if self.chance(self._special_weight_rate):
            self._add_special_values(data)
        return self.scale(data)

    def input(self, shape: Sequence[Dim], scale: float = 2) -> Value:
        return self.drawn(
            shape, self.float, lambda sizes: self.numbers.uniform(-scale, scale, sizes)
        )

    def drawn(self, shape: Sequence[Dim], dtype: Any, draw: Draw) -> Value:
        require(max(sizes(product(shape))) <= MAX_ELEMENTS)
        value = Value(self._name("x"), list(shape), dtype)
        self._inputs[value.name] = (value, draw)
        return value

    def operand(self, shape: Sequence[Dim], scale: float = 1) -> Value:
        """A weight or an input."""
        if any(isinstance(dim, tuple) for dim in shape) or self.chance(self._input_rate):
            return self.input(shape, scale)
        return self.weight(shape, scale)

    def same(self, x: Value) -> Value:
        """`x` where a pattern reads it once more. A near miss reads another value."""
        return self.input(x.shape) if self.miss() else x

    def add(
        self,
        op: str,
        *inputs: Value | None,
        shape: Sequence[Dim] | None = None,
        dtype: Any = None,
        **attributes: Any,
    ) -> Value:
        """Adds a node. By default its output is like input 0. `op` may start with a domain."""
        first = next(value for value in inputs if value)
        result = (first.shape if shape is None else shape, dtype or first.dtype)
        return self.add_many(op, inputs, [result], **attributes)[0]

    def add_many(
        self,
        op: str,
        inputs: Sequence[Value | None],
        results: Sequence[tuple[Sequence[Dim], Any]],
        **attributes: Any,
    ) -> list[Value]:
        outputs = [Value(self._name("v"), list(shape), dtype) for shape, dtype in results]
        require(max(sizes(product(outputs[0].shape))) <= MAX_ELEMENTS)
        self.nodes.append(
            (op, [value.name if value else "" for value in inputs], outputs, attributes)
        )
        return outputs

    def binary(self, op: str, a: Value, b: Value) -> Value:
        """An operator with broadcasting. Those that commute get their operands in either order."""
        if op in ("Add", "Sum", "Mul", "Max", "Min") and self.chance():
            a, b = b, a
        return self.add(op, a, b, shape=broadcast(a.shape, b.shape))

    def _add_special_values(self, data: np.ndarray) -> None:
        """Overwrites an element or two, or a whole row."""
        if data.size == 0:
            return
        for _ in range(self.pick(1, 1, 2)):
            index = tuple(self.random.randrange(size) for size in data.shape)
            data[index[:-1] if self.chance(0.15) else index] = self.pick(*SPECIAL_VALUES)

    def _feed(self, run: int, used: set[str]) -> dict[str, np.ndarray]:
        feed = {}
        for name, (value, draw) in self._inputs.items():
            if name not in used:
                continue
            data = np.array(draw([sizes(dim)[run] for dim in value.shape]), value.dtype)
            if data.dtype.kind == "f" and self.chance(self._special_input_rates[run]):
                self._add_special_values(data)
            feed[name] = data
        return feed

    def finish(self, last: Value) -> Case:
        """Some intermediate values become outputs too, which a fusion must not lose."""
        model = onnx.ModelProto(ir_version=10)
        model.opset_import.add(version=self.opset)
        model.opset_import.add(domain="com.microsoft", version=1)
        graph = model.graph
        graph.name = "random"
        exposed_rate = self.pick(0, 0, 0.15)
        used = set()
        for op, inputs, outputs, attributes in self.nodes:
            domain, _, op_type = op.rpartition(".")
            node = graph.node.add(op_type=op_type, domain=domain, input=inputs)
            node.output.extend(value.name for value in outputs)
            node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
            used.update(inputs)
            for value in outputs:
                if value is last or self.chance(exposed_rate):
                    _declare(graph.output.add(), value.name, value.dtype, None)

        runs = [self._feed(run, used) for run in range(RUNS)]
        undeclared_rate = self.pick(0, 0, 0.3, 1)
        for name in runs[0]:
            value = self._inputs[name][0]
            shape = [
                None if isinstance(dim, tuple) or self.chance(undeclared_rate) else dim
                for dim in value.shape
            ]
            _declare(graph.input.add(), name, value.dtype, None if self.chance(0.02) else shape)

        overridable_rate = 0.4 if self.chance(0.05) else 0
        for name, data in self._constants.items():
            if name not in used:
                continue
            graph.initializer.append(make_tensor(name, data))
            if name.startswith(WEIGHT_PREFIX) and self.chance(overridable_rate):
                _declare(graph.input.add(), name, data.dtype, data.shape)
                runs[1][name] = np.asarray(data * 0.75, data.dtype)
        return Case(model, runs, threads=2 if self.chance(0.1) else 1)


def _declare(
    info: onnx.ValueInfoProto, name: str, dtype: Any, shape: Sequence[int | None] | None
) -> None:
    info.name = name
    tensor = info.type.tensor_type
    tensor.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    if shape is not None:
        tensor.shape.SetInParent()
        for size in shape:
            tensor.shape.dim.add(dim_value=size or None)


# Takes a float tensor, adds some nodes, and gives the next float tensor.
Step = Callable[[Builder, Value], Value]
