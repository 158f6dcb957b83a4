"""Which axis a scale or zero point belongs to. Matrices are square, so that a mix-up would fit."""

import numpy as np
import pytest

from tests.support import engine, nodes, oracle
from tests.support.one_node import normal

MICROSOFT = {"domain": "com.microsoft"}
A, B = normal(2, 4, 4, dtype=np.uint8), normal(4, 4, dtype=np.int8)
SCALE_SHAPES = [(), (1,), (4,), (1, 4), (4, 1), (2, 4, 1), (2, 1, 1)]


def scale(shape, seed=0):
    return np.asarray(abs(normal(*shape, seed=seed)) / 8 + 0.01, np.float32)


@pytest.mark.parametrize("a_shape", SCALE_SHAPES)
@pytest.mark.parametrize("b_shape", SCALE_SHAPES)
def test_the_scales_of_matmul_integer_to_float_broadcast_against_the_result(a_shape, b_shape):
    operands = [A, B, scale(a_shape), scale(b_shape, 1), np.uint8(3), normal(4, dtype=np.int8)]
    nodes.agrees("MatMulIntegerToFloat", *operands, **MICROSOFT)


@pytest.mark.parametrize("a_shape", [(4,), (4, 1)])
def test_the_bias_is_added_after_both_scales(a_shape):
    a_scale, b_scale, bias = scale(a_shape), scale((4,), 1), normal(4)
    wanted = (A.astype(int) @ B * a_scale * b_scale + bias).astype(np.float32)
    operands = [A, B, a_scale, b_scale, None, None, bias]
    nodes.gives(wanted, "MatMulIntegerToFloat", *operands, **MICROSOFT)


def test_a_vector_of_first_zero_points_is_ambiguous():
    operands = [A, B, scale(()), scale(()), normal(4, dtype=np.uint8)]
    nodes.fails("a_zero_point must be one value", "MatMulIntegerToFloat", *operands, **MICROSOFT)


@pytest.mark.parametrize("shape", [(), (4,), (4, 1)])
def test_scales_whose_shapes_come_with_the_request(shape):
    model = engine.text_model(
        """g (uint8[] a, float[] s, uint8[] z) => (float[] y) {
            y = com.microsoft.MatMulIntegerToFloat(a, b, s, t, z)
        }""",
        initializers={"b": B, "t": scale(())},
    )
    oracle.assert_agrees(model, {"a": A, "s": scale(shape), "z": np.uint8(2)})


@pytest.mark.parametrize("shape", SCALE_SHAPES)
def test_the_scale_of_dynamic_quantize_matmul_broadcasts_against_the_result(shape):
    nodes.agrees("DynamicQuantizeMatMul", normal(2, 4, 4), B, scale(shape), **MICROSOFT)


@pytest.mark.parametrize("c_shape", [(), (4,), (1, 4), (4, 1), (4, 4)])
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("output", [[], [np.float32(0.13), np.uint8(100)]])
def test_qgemm_scales_columns_and_broadcasts_c(c_shape, transposed, output):
    a = [A[0], scale(()), np.uint8(3)]
    b = [B, scale((4,), 1), normal(4, dtype=np.int8)]
    c = normal(*c_shape, dtype=np.int32) * np.int32(20)
    options = {"transA": transposed, "transB": transposed, "alpha": 0.5, **MICROSOFT}
    nodes.agrees("QGemm", *a, *b, c, *output, **options)


def test_in_the_standard_operators_a_vector_is_for_the_rows_of_a_and_the_columns_of_b():
    a_zero, b_zero = normal(4, dtype=np.uint8), normal(4, dtype=np.int8, seed=1)
    sums = (A[0].astype(np.int32) - a_zero[:, None]) @ (B.astype(np.int32) - b_zero)
    nodes.gives(sums, "MatMulInteger", A[0], B, a_zero, b_zero)
    a_scale, b_scale = scale((4,)), scale((4,), 1)
    wanted = np.clip(np.rint(sums * a_scale[:, None] * b_scale / 0.07) + 100, 0, 255)
    operands = [A[0], a_scale, a_zero, B, b_scale, b_zero, np.float32(0.07), np.uint8(100)]
    nodes.gives(wanted.astype(np.uint8), "QLinearMatMul", *operands)


def test_convolution_scales_are_for_the_output_channels():
    x, w = normal(4, 4, 4, 4, dtype=np.uint8), normal(4, 4, 1, 1, dtype=np.int8)
    y = [np.float32(0.07), np.uint8(100)]
    nodes.agrees("QLinearConv", x, scale(()), np.uint8(3), w, scale((4,)), np.int8(0), *y)
    nodes.fails(
        "must be one value",
        "QLinearConv",
        x,
        scale((4,)),
        np.uint8(3),
        w,
        scale(()),
        np.int8(0),
        *y,
    )
    nodes.fails("must be one value", "ConvInteger", x, w, normal(4, dtype=np.uint8))


def test_the_qlinear_operators_take_one_scale():
    operands = [A, scale((4,)), None, scale(()), np.uint8(0)]
    nodes.fails("must hold one element", "QLinearSigmoid", *operands, **MICROSOFT)
