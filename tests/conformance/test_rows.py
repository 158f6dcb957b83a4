"""Every operator's claim that it keeps rows apart, held against running the rows one by one.

Each axis of each input of ONNX's cases takes its turn as the batch.
"""

import collections
import math
import re

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.conformance.backend_cases import CASES, REFUSED
from tests.support import engine, oracle

# Cases of one operator differ little, and there are hundreds for some.
MOST_CASES = 5
MOST_ELEMENTS = 5000
# These mix rows by nature, have none in ONNX's cases, or make no claim.
UNPROVED = """AffineGrid Bernoulli BlackmanWindow Constant ConstantOfShape DeformConv
    DequantizePacked DynamicQuantizeLinear EyeLike HammingWindow HannWindow If ImageDecoder
    LinearAttention Loop MaxUnpool MelWeightMatrix NegativeLogLikelihoodLoss NonMaxSuppression
    NonZero OptionalGetElement OptionalHasElement Range RoiAlign Scan ScatterND Shape Size
    SoftmaxCrossEntropyLoss StringNormalizer StringSplit Tile Unique""".split()  # noqa: SIM905


def is_small(case):
    shapes = [value.type.tensor_type.shape.dim for value in case.inputs]
    return all(math.prod(size.dim_value for size in shape) <= MOST_ELEMENTS for shape in shapes)


def single_node_cases():
    by_operator = collections.defaultdict(list)
    for case in CASES:
        if (
            len(case.graph.node) == 1
            and case.fits_protocol
            and case.name not in REFUSED
            and is_small(case)
        ):
            by_operator[case.graph.node[0].op_type].append(case)
    return {name: cases[:: -(-len(cases) // MOST_CASES)] for name, cases in by_operator.items()}


BY_OPERATOR = single_node_cases()


def choices_of_rows(inputs):
    """For each choice, the axis of the rows in those inputs that have any."""
    choices = []
    for name, array in inputs.items():
        for axis, size in enumerate(array.shape):
            if size < 2:
                continue
            front = {
                key: axis for key, value in inputs.items() if value.shape[axis:][:1] == (size,)
            }
            back = {
                key: own
                for key, value in inputs.items()
                if (own := axis - array.ndim + value.ndim) >= 0 and value.shape[own] == size
            }
            choices += [rows for rows in ({name: axis}, front, back) if rows not in choices]
    return choices


def batches(inputs):
    """Inputs and their row axes. Where the case is a batch of one, it gets a second row."""
    yield from ((inputs, rows) for rows in choices_of_rows(inputs))
    single = [name for name, x in inputs.items() if x.ndim > 1 and len(x) == 1]
    for names in {tuple(single[:1]), tuple(single)} - {()}:
        doubled = {name: np.concatenate([inputs[name], np.flip(inputs[name])]) for name in names}
        yield inputs | doubled, dict.fromkeys(names, 0)


def with_rows_first(case, inputs, rows):
    """The case as a model whose inputs have their rows first. Other inputs become constants."""
    model = onnx.load(case.path)
    graph = model.graph
    model.ir_version = max(model.ir_version, 4)
    del graph.input[:]
    for name, array in inputs.items():
        if name not in rows:
            graph.initializer.append(numpy_helper.from_array(array, name))
            continue
        sizes = [size for axis, size in enumerate(array.shape) if axis != rows[name]]
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(f"{name}'", dtype, ["N", *sizes]))
        order = list(range(1, array.ndim))
        order.insert(rows[name], 0)
        graph.node.insert(0, helper.make_node("Transpose", [f"{name}'"], [name], perm=order))
    if not any(opset.domain == "" for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    return model


def load_if_proved(model, output, rank):
    """The model with this one output, turned so that its rows come first."""
    graph = model.graph
    del graph.output[:]
    graph.output.add().name = output
    loaded = engine.Model(model, 1, True, {})
    if found := re.search(r"rows on axis (\d+), not", loaded.report.batching_obstacle):
        order = sorted(range(rank), key=lambda axis: axis != int(found[1]))
        graph.node.append(helper.make_node("Transpose", [output], [f"{output}'"], perm=order))
        graph.output[0].name = f"{output}'"
        loaded = engine.Model(model, 1, True, {})
    return loaded if loaded.report.rows_independent else None


def count_proofs(case):
    given, outputs = case.data_sets()[0]
    proofs = 0
    for inputs, rows in batches(given):
        model = with_rows_first(case, inputs, rows)
        batch = {f"{name}'": np.moveaxis(inputs[name], axis, 0) for name, axis in rows.items()}
        for output, value in zip(case.graph.output, outputs, strict=True):
            if (loaded := load_if_proved(model, output.name, value.ndim)) is None:
                continue
            print(case.name, rows, output.name)
            count = len(next(iter(batch.values())))
            (joined,) = loaded.run(batch)
            for row in {0, count - 1}:
                (alone,) = loaded.run({name: x[row : row + 1] for name, x in batch.items()})
                tolerance = 2e-2 if "16" in value.dtype.name else 1e-4
                oracle.assert_same(np.split(joined, count)[row], alone, tolerance, tolerance)
            proofs += 1
    return proofs


@pytest.mark.parametrize("op_type", sorted(BY_OPERATOR))
def test_proved_rows_do_not_depend_on_their_batch(op_type):
    proofs = sum(map(count_proofs, BY_OPERATOR[op_type]))
    assert proofs > 0 or op_type in UNPROVED
