import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.support.nodes import agrees, counting, fails, gives


@pytest.mark.parametrize("shape", [[], [0, 2], [3, 700]])
def test_constant_of_shape(shape):
    agrees("ConstantOfShape", shape)
    agrees("ConstantOfShape", shape, value=numpy_helper.from_array(np.int64([-7])))


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.float32, np.float64])
def test_range(dtype):
    for numbers in [(0, 600, 1), (10, 3, -3), (5, 5, 2), (5, 4, 2), (1, 9, -1)]:
        agrees("Range", *map(dtype, numbers))


def test_range_is_exact_at_the_ends_of_int64():
    gives([-(2**63), -1, 2**63 - 2], "Range", -(2**63), 2**63 - 1, 2**63 - 1)


def test_eye_like():
    for k in [-1, 0, 2, 99]:
        agrees("EyeLike", counting(3, 4), k=k, dtype=TensorProto.INT64)


def test_one_hot():
    for axis in [0, 1, -1]:
        agrees("OneHot", [[0, -1, 7], [2, -9, 1]], 3, [0.5, 2.0], axis=axis)
    gives([["off", "on"]], "OneHot", [1.9], 2.0, ["off", "on"])
    gives([[0, 0]], "OneHot", [-1], 2, [0, 1], opset=9)


def test_faults_are_named():
    fails("negative", "ConstantOfShape", [2, -1])
    fails("memory", "ConstantOfShape", [2**40])
    fails("must not be 0", "Range", 0, 5, 0)
    fails("NaN", "Range", 0.0, np.nan, 1.0)
    fails("too large", "Range", 0.0, np.inf, 1.0)
    fails("off value and the on value", "OneHot", [0], 2, [1.0])
    fails("depth must not be negative", "OneHot", [0], -2, [0, 1])
