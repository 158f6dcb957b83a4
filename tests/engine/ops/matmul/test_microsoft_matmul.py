"""com.microsoft's variants of MatMul and Gemm, and its linear algebra."""

import itertools

import numpy as np
import pytest

from tests.support import engine, nodes, oracle
from tests.support.one_node import normal

MICROSOFT = {"domain": "com.microsoft"}


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)))
@pytest.mark.parametrize("rank", [3, 4])
def test_every_transpose_of_fused_matmul(flags, rank):
    # Every axis has the same size, so a wrong permutation would fit.
    attributes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    a, b = normal(*[3] * rank), normal(*[3] * rank, seed=1)
    nodes.agrees("FusedMatMul", a, b, alpha=0.5, **attributes, **MICROSOFT)


def test_batch_transposes_of_an_operand_whose_rank_is_unknown_at_load():
    model = engine.text_model(
        """g (float[] a, float[] b) => (float[] y) {
            y = com.microsoft.FusedMatMul <transBatchA = 1, transBatchB = 1, transB = 1> (a, b)
        }"""
    )
    oracle.assert_agrees(model, {"a": normal(4, 2, 3, 5), "b": normal(6, 2, 3, 5)})


def test_transpose_matmul():
    nodes.agrees("TransposeMatMul", normal(2, 4, 3), normal(4, 5), transA=1, alpha=2.0, **MICROSOFT)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *[(name, {}) for name in ["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"]],
        *[(name, {"alpha": 0.3}) for name in ["Elu", "Celu", "LeakyRelu", "ThresholdedRelu"]],
        ("Selu", {"alpha": 1.5, "gamma": 0.7}),
        *[
            (name, {"alpha": 0.3, "beta": 0.6})
            for name in ["HardSigmoid", "ScaledTanh", "ParametricSoftplus"]
        ],
    ],
)
def test_every_activation_of_fused_gemm(activation, parameters):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    attributes |= {"activation": activation, "transB": 1, "alpha": 0.5, "beta": 2.0}
    nodes.agrees("FusedGemm", normal(3, 4), normal(5, 4), normal(5), **attributes, **MICROSOFT)


def test_fused_gemm_stays_one_step():
    inputs, constants = {"a": normal(3, 4)}, {"b": normal(4, 5), "c": normal(5)}
    model = engine.node_model("FusedGemm", inputs, 17, constants, activation="Relu", **MICROSOFT)
    assert len(engine.load(model).profile(inputs)) == 1


def test_an_unknown_activation_is_named():
    nodes.fails('"Wave"', "FusedGemm", normal(3, 4), normal(4, 5), activation="Wave", **MICROSOFT)


def test_int16_operands():
    a, b = (normal(*shape, dtype=np.int16) * np.int16(1500) for shape in [(2, 3, 4), (4, 5)])
    nodes.agrees("MatMulInteger16", a, b, **MICROSOFT)
    large = np.full((1, 1), 65535, np.uint16)
    nodes.gives(np.uint32([[65535**2]]), "MatMulInteger16", large, large, **MICROSOFT)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (2, 3, 20, 20), (0, 3, 3)])
def test_inverse(dtype, shape):
    x = normal(*shape, dtype=dtype)
    if shape[-1] > 1:
        x[..., 0, 0] = 0  # The first pivot must come from another row.
    model, inputs = next(nodes.forms("Inverse", x, **MICROSOFT))
    wanted = np.linalg.inv(x.astype(np.float64)).astype(dtype)
    oracle.assert_same(engine.load(model).run(inputs), [wanted], rtol=1e-3)


def test_a_singular_matrix_has_no_inverse():
    x = np.float32([[[1, 0], [0, 1]], [[1, 2], [2, 4]]])
    nodes.fails("matrix 1 is singular", "Inverse", x, **MICROSOFT)
    nodes.fails("square", "Inverse", normal(2, 3), **MICROSOFT)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(dtype, metric):
    a, b = normal(70, 19, dtype=dtype), normal(130, 19, dtype=dtype)
    nodes.agrees("CDist", a, b, metric=metric, **MICROSOFT)


def test_near_points_far_from_the_origin_keep_their_distance():
    a, b = np.float32([[4096, 4096]]), np.float32([[4096, 4096.5]])
    nodes.gives([[0.5]], "CDist", a, b, metric="euclidean", **MICROSOFT)


def test_distances_need_rows_of_one_type_and_length():
    nodes.fails(r"B must have shape \[\?,3\]", "CDist", normal(2, 3), normal(2, 4), **MICROSOFT)
    nodes.fails("B must be float32", "CDist", normal(2, 3), normal(2, 3, dtype="i1"), **MICROSOFT)
