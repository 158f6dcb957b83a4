"""com.microsoft's forerunners of standard operators, and UnfoldTensor."""

import numpy as np
import pytest

from tests.support import nodes
from tests.support.nodes import counting

MICROSOFT = {"domain": "com.microsoft"}
X = counting(2, 3, 7)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Trilu", [X], {}),
        ("Trilu", [X, -1], {"upper": 0}),
        ("Range", [[2], [7]], {}),
        ("Range", [np.int16(9), np.int16(2), np.int16([-3])], {}),
        ("Range", [0.5, 2.0, 0.25], {}),
        ("Pad", [X, [[0, 1, 2, 0, 0, -1]], [9.0]], {}),
        ("Pad", [X, [0, 1, 2, 0, 0, 1]], {"mode": "reflect"}),
        ("Unique", [[2.0, 1.0, 1.0, 3.0, 4.0, 3.0]], {"outputs": 3}),
        ("ExpandDims", [X, np.int32(1)], {}),
        ("ExpandDims", [counting(2, dtype=str), np.int32(-1)], {}),
        ("GatherND", [X, np.int32([[1, 2], [0, 1]])], {}),
        ("GatherND", [X, [[[1]], [[0]]]], {}),
        ("UnfoldTensor", [X], {"size": 3, "step": 2}),
        ("UnfoldTensor", [X], {"size": 2, "dim": 1}),
        ("UnfoldTensor", [X], {"size": 7, "step": 9}),
    ],
)
def test_agrees_with_onnx_runtime(op_type, operands, attributes):
    nodes.agrees(op_type, *operands, **attributes, **MICROSOFT)


@pytest.mark.parametrize(
    ("words", "op_type", "operands", "attributes"),
    [
        ("must be int64", "Trilu", [X, 1.0], {}),
        ("must be int32 or int64", "GatherND", [X, [[1.0]]], {}),
        ("only 7 elements", "UnfoldTensor", [X], {"size": 8}),
        ('"subject".*mode', "Pad", [X, [0] * 6], {"mode": "mirror"}),
        ("lower", "Trilu", [X], {"lower": 1}),
    ],
)
def test_faults_are_reported_at_the_node(words, op_type, operands, attributes):
    nodes.fails(words, op_type, *operands, **attributes, **MICROSOFT)
