import itertools

import numpy as np
import pytest

from tests.support import engine
from tests.support.one_node import check_node, normal, run_node
from tests.support.oracle import assert_same

SHAPES = [
    ((7,), (7,)),
    ((7,), (2, 7, 19)),
    ((2, 3, 7), (7,)),
    ((2, 13, 33), (33, 50)),
    ((5, 7), (1, 1, 7, 3)),
    ((3, 1, 5, 7), (4, 7, 9)),
    ((2, 90, 70), (2, 70, 110)),
    ((3, 0), (0, 4)),
    ((0, 3), (3, 4)),
]


@pytest.mark.parametrize(("left", "right"), SHAPES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.uint64])
def test_matmul_is_that_of_numpy(left, right, dtype):
    a, b = normal(*left, dtype=dtype), normal(*right, dtype=dtype, seed=1)
    assert_same(run_node("MatMul", a, b), a @ b, atol=1e-4)
    assert_same(run_node("MatMul", a, constants={"b": b}), a @ b, atol=1e-4)


@pytest.mark.parametrize("bias_shape", [(), (19,), (5, 1), (5, 19)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_gemm_transposes_scales_and_adds(bias_shape, dtype):
    a, b, c = (normal(*shape, dtype=dtype) for shape in [(5, 7), (7, 19), bias_shape])
    for trans_a, trans_b, beta in itertools.product((0, 1), (0, 1), (1, -2)):
        constants = {"b": b.T if trans_b else b, "c": c}
        options = {"transA": trans_a, "transB": trans_b, "alpha": 3.0, "beta": float(beta)}
        got = run_node("Gemm", a.T if trans_a else a, constants=constants, **options)
        assert_same(got, 3 * a @ b + beta * c, atol=1e-4)


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(engine.Refused, match="A have 3 elements, but the columns of B have 4"):
        run_node("MatMul", normal(2, 3), normal(4, 5))
    with pytest.raises(engine.Refused, match=r"C must broadcast to \[1,5\]"):
        run_node("Gemm", normal(1, 4), normal(4, 5), normal(2, 5))


def test_microsoft_products():
    microsoft = {"domain": "com.microsoft", "transA": 1, "transB": 1, "alpha": 0.5}
    check_node("FusedMatMul", normal(6, 7, 5), normal(6, 9, 7), **microsoft)
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3}
    check_node("FusedGemm", normal(7, 5), normal(9, 7), normal(9), **leaky, **microsoft)


def test_determinants_pivot():
    x = np.float32([[[0, 2], [3, 0]], [[1, 2], [2, 4]], [[0, 0], [0, 1]]])
    assert run_node("Det", x).tolist() == [-6, 0, 0]
    assert_same(run_node("Det", normal(9, 9)), np.linalg.det(normal(9, 9)))


@pytest.mark.parametrize(
    ("node", "independent"),
    [
        ("y = MatMul(x, w)", True),
        ("y = Gemm <transB = 1> (x, w)", True),
        ("y = Gemm <transB = 1> (x, x)", False),
        ("y = Gemm <transA = 1> (x, x)", False),
        ('y = Einsum <equation = "bi,ij->bj"> (x, w)', True),
        ('y = Einsum <equation = "bi,ci->bc"> (x, x)', False),
        ("y = Softmax <axis = 1> (x)", True),
        ("y = Softmax <axis = 0> (x)", False),
        ("y = LayerNormalization(x, row)", True),
        ("y = LayerNormalization <axis = 0> (x, row)", False),
        ("y = ReduceMax <axes = [1]> (x)", True),
        ("y = LpNormalization <axis = 0> (x)", False),
    ],
)
def test_only_operators_that_keep_rows_apart_are_batched(node, independent):
    constants = {"w": normal(3, 3), "row": normal(3)}
    model = engine.text_model(f"g (float[N,3] x) => (float[?,?] y) {{ {node} }}", 17, constants)
    assert engine.load(model).report.rows_independent == independent


def test_gemm_takes_an_a_of_any_rank_from_opset_29():
    a, b, c = normal(2, 4, 3), normal(5, 4), normal(3, 1)
    check_node("Gemm", a, b, c, opset=29, against="reference", transA=1, transB=1, beta=0.5)
    with pytest.raises((engine.Refused, engine.RunError), match="B must be a matrix"):
        run_node("Gemm", a, normal(2, 3, 4), opset=29)
    with pytest.raises((engine.Refused, engine.RunError), match="A and B must be matrices"):
        run_node("Gemm", a, normal(3, 4), opset=28)


@pytest.mark.parametrize("sizes", [(3, 70, 300, 90), (12, 40, 200, 130), (200, 5, 64, 33)])
def test_a_stack_of_matmuls_is_exact_on_many_threads(sizes):
    count, rows, k, columns = sizes
    random = np.random.default_rng(count)
    a = random.integers(-3, 4, (count, rows, k)).astype(np.float32)
    b = random.integers(-3, 4, (count, k, columns)).astype(np.float32)
    model = engine.node_model("MatMul", {"a": a, "b": b})
    for threads in (3, 64):
        np.testing.assert_array_equal(engine.load(model, threads).run({"a": a, "b": b})[0], a @ b)


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_float64_product_of_several_blocks_keeps_its_precision(trans_a, trans_b):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(197, 150)), rng.normal(size=(150, 300))
    operands = a.T if trans_a else a, b.T if trans_b else b
    got = run_node("Gemm", *operands, transA=trans_a, transB=trans_b)
    np.testing.assert_allclose(got, a @ b, rtol=0, atol=1e-12)


@pytest.mark.parametrize("rows", [1, 10, 100])
@pytest.mark.parametrize("largest", [200, 2000])
def test_integers_stay_exact_with_16_bit_weights_and_skipped_zeros(rows, largest):
    # bfloat16 holds the integers up to 256, and float16 those up to 2048.
    rng = np.random.default_rng(0)
    a = np.maximum(rng.integers(-12, 8, (rows, 300)), 0)
    b = rng.integers(-largest, largest, (300, 270))
    got = run_node("MatMul", np.float32(a), constants={"b": np.float32(b)})
    np.testing.assert_array_equal(got, a @ b)
