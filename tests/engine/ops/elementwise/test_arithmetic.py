import numpy as np
import pytest

from tests.support import engine
from tests.support.one_node import check_node, normal, run_node
from tests.support.oracle import assert_same

SHAPES = [
    ((), ()),
    ((19,), ()),
    ((1,), (3, 17)),
    ((4, 1, 9), (5, 1)),
    ((2, 1, 3, 1, 2), (4, 1, 5, 1)),
    ((0, 3), (1, 3)),
    ((37, 3, 701), (37, 1, 701)),
    ((70001,), (70001,)),
]
FORMULAS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
}


@pytest.mark.parametrize(("left", "right"), SHAPES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint32, np.int64])
def test_operands_broadcast_in_either_order(left, right, dtype):
    a, b = normal(*left, dtype=dtype), normal(*right, dtype=dtype, seed=1)
    for name, formula in FORMULAS.items():
        assert_same(run_node(name, a, b), formula(a, b))
        assert_same(run_node(name, b, a), formula(b, a))


def test_shapes_that_do_not_broadcast_are_refused():
    with pytest.raises(engine.Refused, match=r"\[2,3\] and \[4\] cannot be broadcast"):
        run_node("Add", normal(2, 3), normal(4))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_overflow_wraps(dtype):
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, minus_one = np.array([lowest, highest], dtype), np.array(-1, dtype)
    assert run_node("Div", a, minus_one).tolist() == [lowest, -highest]
    assert run_node("Mod", a, minus_one).tolist() == [0, 0]
    assert run_node("Add", a, minus_one).tolist() == [highest, highest - 1]
    assert run_node("Abs", a).tolist() == [lowest, highest]


@pytest.mark.parametrize("name", ["Div", "Mod"])
def test_integer_division_by_zero_fails_the_run(name):
    with pytest.raises(engine.RunError, match="element 1 of the divisor is 0"):
        run_node(name, np.array([4, 4]), np.array([2, 0]))


def test_division_truncates_and_mod_follows_its_attribute():
    a, b = np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])
    assert run_node("Div", a, b).tolist() == [3, -3, -3, 3]
    assert run_node("Mod", a, b).tolist() == [1, 1, -1, -1]
    assert run_node("Mod", a, b, fmod=1).tolist() == [1, -1, 1, -1]


@pytest.mark.parametrize("name", ["Min", "Max"])
def test_extremes_keep_nan(name):
    a, b = np.float32([np.nan, 1] * 9), np.float32([1, np.nan] * 9)
    assert np.isnan(run_node(name, a, b)).all()


@pytest.mark.parametrize("name", ["Sum", "Mean", "Max"])
def test_a_later_operand_can_enlarge_the_result(name):
    check_node(name, normal(3), normal(1), normal(2, 1, 3), normal(4, 1))
    check_node(name, normal(3))


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -1, 1.7, [[1], [2.5]]])
def test_float_powers(exponent):
    check_node("Pow", np.abs(normal(2, 21)), np.array(exponent, np.float32))


def test_integer_powers_are_exact():
    assert run_node("Pow", np.array([3, -1, 2]), np.array([39, 5, -1])).tolist() == [3**39, -1, 0]


def test_shifts_past_the_width_give_zero():
    a, places = np.uint8([129, 129, 129]), np.uint8([1, 8, 200])
    assert run_node("BitShift", a, places, direction="LEFT").tolist() == [2, 0, 0]
    assert run_node("BitShift", a, places, direction="RIGHT").tolist() == [64, 0, 0]


def test_old_opsets_line_operands_up_at_an_axis():
    a, b = normal(2, 3, 3), normal(3)
    assert_same(run_node("Sub", a, b, opset=6, broadcast=1, axis=1), a - b[:, None])
    assert_same(run_node("Sub", a, b, opset=6, broadcast=1), a - b)
    assert_same(run_node("Less", a, b, opset=6, broadcast=1, axis=1), a < b[:, None])
    assert_same(run_node("PRelu", a, b, opset=6), np.where(a < 0, a * b[:, None], a))
    assert_same(run_node("PRelu", a, b), np.where(a < 0, a * b, a))


def test_pytorch_expand_targets_keep_their_symbols():
    model = engine.text_model(
        """g (float[N,3] x, float[1,3] row) => (float[?,?] y) {
            shape = Shape(x)
            minus_ones = Mul(ones, minus_one)
            is_free = Equal(shape, minus_ones)
            target = Where(is_free, ones, shape)
            rows = Expand(row, target)
            y = Add(x, rows)
        }""",
        initializers={"ones": np.array([1, 1]), "minus_one": np.array(-1)},
    )
    assert engine.check(model).outputs[0].type.endswith(",3]")
    x, row = normal(4, 3), normal(1, 3)
    assert_same(engine.load(model).run({"x": x, "row": row})[0], x + row)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint32", "uint64"])
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_shifts_of_any_amount(dtype, direction):
    limits = np.iinfo(dtype)
    x = np.array([[limits.min], [limits.max], [5]], dtype)
    amounts = np.array([0, 1, limits.bits - 1, limits.bits, 64, limits.max, limits.min], dtype)
    check_node("BitShift", x, amounts, opset=28, against="reference", direction=direction)


@pytest.mark.parametrize("op_type", ["SwiGLU", "GeGLU"])
def test_gated_activations_do_not_broadcast(op_type):
    with pytest.raises(engine.Refused, match=r"input B must have shape \[2,3\], but has \[3\]"):
        run_node(op_type, normal(2, 3), opset=29, constants={"b": normal(3)})
