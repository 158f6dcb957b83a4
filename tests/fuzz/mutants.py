"""Seeded mutants of ONNX's backend cases and of our own: each a model and inputs for it."""

import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from tests.conformance.backend_cases import CASES, Case

SMALL = [-3, -2, -1, 0, 1, 1, 2, 2, 3, 4, 5, 7]
WILD = [2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**31), -(2**63), 1000, -1000]
FLOATS = [0.0, -1.0, 0.3, 0.5, 1.0, 1.5, 2.0, 3.0]
WILD_FLOATS = [1e-30, 1e9, 3e38, -3e38, float("inf"), float("-inf"), float("nan")]
TYPES = ["f2", "f4", "f8", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "?"]


@functools.cache
def _seeds() -> list[list[Case]]:
    """Grouped by operator, so that one with a hundred cases is drawn no more than the others."""
    own = (Path(__file__).parents[1] / "cases").glob("*/test_data_set_0")
    groups: dict[str, list[Case]] = {}
    for case in [*CASES, *(Case(folder.parent) for folder in sorted(own))]:
        if case.path.stat().st_size < 20_000 and "external" not in case.name and case.graph.node:
            groups.setdefault(case.graph.node[-1].op_type, []).append(case)
    return list(groups.values())


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


@dataclass
class Mutant:
    """`wild` allows extreme numbers. Without it, more mutants are still valid."""

    seed: int
    wild: bool = True
    steps: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)
        self.case = self.random.choice(self.random.choice(_seeds()))
        self.model = onnx.load(self.case.path)
        self.inputs = self.case.data_sets()[0][0]
        mutations: list[Callable[[], None]] = [
            *[self.change_attribute, self.change_size, self.change_values] * 3,
            *[self.add_attribute, self.change_one_shape] * 2,
            self.change_type,
            self.change_operands,
            self.change_opset,
        ]
        for mutation in self.random.choices(mutations, k=self.random.randint(1, 3)):
            mutation()
            self.steps.append(mutation.__name__)
        self._declare_inputs()

    def __str__(self) -> str:
        return f"mutant {self.seed} of {self.case.name} ({', '.join(self.steps)})"

    def _int(self) -> int:
        return self.random.choice(WILD if self.wild and self.random.random() < 0.35 else SMALL)

    def _float(self) -> float:
        wild = self.wild and self.random.random() < 0.4
        return self.random.choice(WILD_FLOATS if wild else FLOATS)

    def _arrays(self) -> list[str]:
        return [name for name, value in self.inputs.items() if isinstance(value, np.ndarray)]

    def _node(self) -> onnx.NodeProto:
        return self.random.choice(list(_nodes(self.model.graph)))

    def _resize(self, name: str, shape: list[int]) -> None:
        array = self.inputs[name]
        if array.size > 0 and np.prod(shape) < 200_000:
            self.inputs[name] = np.resize(array, shape)

    def _disturb(self, attribute: AttributeProto) -> None:
        if attribute.type == AttributeProto.INT:
            attribute.i = self._int()
        elif attribute.type == AttributeProto.FLOAT:
            attribute.f = self._float()
        elif attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
            is_ints = attribute.type == AttributeProto.INTS
            values = attribute.ints if is_ints else attribute.floats
            draw = self._int if is_ints else self._float
            if not values or self.random.random() < 0.15:
                values.extend(draw() for _ in range(self.random.choice([1, 2, 2, 4])))
            elif self.random.random() < 0.15:
                values.pop()
            else:
                values[self.random.randrange(len(values))] = draw()
        elif attribute.strings:
            attribute.strings.pop()

    def change_attribute(self) -> None:
        attributes = self._node().attribute
        if not attributes:
            return
        index = self.random.randrange(len(attributes))
        if self.random.random() < 0.15:
            del attributes[index]
        else:
            self._disturb(attributes[index])

    def add_attribute(self) -> None:
        """One that the schema has, with the value that another case gives it or a new one."""
        node = self._node()
        if not onnx.defs.has(node.op_type, node.domain):
            return
        formals: dict[str, Any] = onnx.defs.get_schema(node.op_type, node.domain).attributes
        if not formals:
            return
        name = self.random.choice(sorted(formals))
        attribute = AttributeProto(name=name, type=formals[name].type.name)
        self._disturb(attribute)
        siblings = next((g for g in _seeds() if g[0].graph.node[-1].op_type == node.op_type), [])
        known = [a for case in siblings for a in case.graph.node[-1].attribute if a.name == name]
        if known and (attribute.type == AttributeProto.STRING or self.random.random() < 0.5):
            attribute = self.random.choice(known)
        others = [other for other in node.attribute if other.name != name]
        node.ClearField("attribute")
        node.attribute.extend([*others, attribute])

    def change_size(self) -> None:
        """Everywhere at once, so that shapes which fitted still do."""
        sizes = [size for name in self._arrays() for size in self.inputs[name].shape]
        if not sizes:
            return
        old, new = self.random.choice(sizes), self.random.choice([0, 1, 2, 3, 5, 9, 17, 33])
        for name in self._arrays():
            shape = self.inputs[name].shape
            if self.inputs[name].dtype != np.int64 or len(shape) != 1 or self.random.random() < 0.3:
                self._resize(name, [new if size == old else size for size in shape])

    def change_one_shape(self) -> None:
        for name in self.random.sample(self._arrays(), min(1, len(self._arrays()))):
            shape = list(self.inputs[name].shape)
            axis = self.random.randint(0, len(shape))
            replacement = self.random.choice([[], [0], [1], [1], [2], [7], [1, 1], [2, 3]])
            shape[axis : axis + 1] = replacement
            self._resize(name, shape)

    def change_values(self) -> None:
        names = [name for name in self._arrays() if self.inputs[name].dtype.kind in "iuf"]
        for name in self.random.sample(names, min(1, len(names))):
            array = self.inputs[name].copy()
            for _ in range(self.random.randint(1, 3) if array.size else 0):
                value = self._float() if array.dtype.kind == "f" else self._int()
                with np.errstate(all="ignore"):
                    array.flat[self.random.randrange(array.size)] = np.array(value).astype(
                        array.dtype
                    )
            self.inputs[name] = array

    def change_type(self) -> None:
        types = [self.inputs[name].dtype for name in self._arrays()]
        old, new = self.random.choice([*types, None]), self.random.choice(TYPES)
        for name in self._arrays():
            if self.inputs[name].dtype == old and self.inputs[name].dtype.kind in "biuf":
                with np.errstate(all="ignore"):
                    self.inputs[name] = self.inputs[name].astype(new)

    def change_operands(self) -> None:
        node = self._node()
        names = node.input if self.random.random() < 0.7 else node.output
        position = self.random.randint(0, len(names))
        name = self.random.choice(["", *node.input]) if names is node.input else f"new{position}"
        if position < len(names) and names is node.input:
            names[position] = name
        else:
            names.append(name)
            if names is node.output:
                self.model.graph.output.add(name=name)

    def change_opset(self) -> None:
        self.model.opset_import[0].version = self.random.randint(1, 29)

    def _declare_inputs(self) -> None:
        """Each array becomes a constant, or an input with fixed sizes, free sizes or no rank."""
        graph = self.model.graph
        self.model.ir_version = max(4, self.model.ir_version)
        graph.ClearField("value_info")
        for output in graph.output:
            output.ClearField("type")
        for value in list(graph.input):
            if value.name not in self._arrays():
                continue
            tensor = numpy_helper.from_array(self.inputs[value.name], value.name)
            if self.random.random() < (0.15 if value is graph.input[0] else 0.5):
                graph.initializer.append(tensor)
                graph.input.remove(value)
                del self.inputs[value.name]
                continue
            free = [self.random.choice([size, None]) for size in tensor.dims]
            shape = self.random.choice([tensor.dims, free, free, None])
            value.type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, shape))
