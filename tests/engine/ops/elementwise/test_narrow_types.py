"""Halves and integers, on which the oracles differ from each other or from the specification."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import oracle
from tests.support.nodes import agrees, forms, gives


def test_rms_normalization_squares_in_float32():
    # The reference squares in float16, overflows, and gives zeros.
    x, scale = np.float16([[300, -200, 0.01, 7]]), np.float16([1, 2, 3, 4])
    wide = x.astype(np.float64)
    gives(
        np.float16(wide / np.sqrt(np.mean(wide**2)) * scale), "RMSNormalization", x, scale, opset=23
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Softplus", "Selu", "ReduceProd"])
def test_a_half_is_rounded_once(op_type, dtype):
    x = np.array([[-1.3, 0.4, 2.7, 1.1], [0.9, -0.2, 3.1, -2.2]]).astype(dtype)
    (exact,) = oracle.expected(*next(forms(op_type, x.astype(np.float64))), "reference")
    gives(exact.astype(dtype), op_type, x, opset=22)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_an_integer_gemm_is_rounded_once(dtype):
    a, b, c = (np.array(values, dtype) for values in ([[3]], [[1, 5]], [1, 2]))
    gives(np.array([[2, 8]], dtype), "Gemm", a, b, c, alpha=0.5, beta=0.5)
    agrees("Gemm", a, b, c, alpha=0.25, beta=0.75, by="reference")


def test_an_unsigned_index_equal_to_the_depth_is_off():
    # The reference wraps it around to 0.
    gives([[0.0, 1.0], [0.0, 0.0]], "OneHot", np.uint8([1, 2]), 2, [0.0, 1.0])
