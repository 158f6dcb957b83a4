import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto as T
from onnx.helper import np_dtype_to_tensor_dtype as number_of

from tests.support import engine
from tests.support.nodes import agrees, fails, gives

PLAIN = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def cast(x, dtype, **attributes):
    to = number_of(np.dtype(dtype))
    return engine.load(engine.node_model("Cast", {"x": x}, 28, to=to, **attributes)).run({"x": x})[
        0
    ]


def test_every_pair_of_plain_types():
    for source, target in itertools.product(PLAIN, PLAIN):
        x = (np.arange(600) % 127 + 0.5).astype(source)
        np.testing.assert_array_equal(cast(x, target), x.astype(target), strict=True)


def test_integers_lose_their_high_bits():
    x = np.array([200, -1, 2**40 + 5, -(2**63), 9, -3])
    for target in [*PLAIN[:9], "int4", "uint4", "int2", "uint2"]:
        np.testing.assert_array_equal(cast(x, target), x.astype(target))


def test_floats_beyond_an_integer_type_are_defined():
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1.9], np.float32)
    assert cast(x, "int32").tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -1]
    assert cast(x, "int64").tolist() == [0, 2**63 - 1, -(2**63), 2**63 - 1, -1]
    assert cast(x, "uint8").tolist() == [0, 255, 0, 255, 255]
    assert cast(x, "bool").all()


@pytest.mark.parametrize(
    "name", [*FLOAT8, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "bfloat16"]
)
def test_every_float16_rounds_as_in_ml_dtypes(name):
    x = np.arange(65536, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[~np.isnan(x)]
    narrow = cast(x, name, saturate=0)
    np.testing.assert_array_equal(cast(narrow, "float32"), x.astype(name).astype(np.float32))
    if name in FLOAT8:
        most = float(ml_dtypes.finfo(name).max)
        assert cast(x, name).tobytes() == x.clip(-most, most).astype(name).tobytes()


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [("up", [1, 2, 2, 0.25]), ("down", [1, 1, 1, 0.125]), ("nearest", [1, 1, 2, 0.25])],
)
def test_powers_of_two(mode, wanted):
    x = np.array([1, 1.25, 1.5, 0.2], np.float32)
    assert cast(cast(x, "float8_e8m0fnu", round_mode=mode), "float32").tolist() == wanted


def test_numbers_as_text():
    agrees("Cast", [1.0, 0.1, -2.5e20, np.nan, np.inf, -np.inf], to=T.STRING)
    agrees("Cast", [-(2**63), 0, 2**63 - 1], to=T.STRING)
    agrees("Cast", [True, False], to=T.STRING)


def test_text_as_numbers():
    agrees("Cast", ["1e-5", "+INF", "-inf", "NaN", " 3", "1E8"], to=T.FLOAT)
    gives([2**62 + 1, 100, -7], "Cast", [str(2**62 + 1), "100.5", "-7"], to=T.INT64)
    fails('element 1 must be a number.*"two"', "Cast", ["1", "two"], to=T.FLOAT)


def test_first_opset_names_the_type():
    gives([1, 2], "Cast", [1.5, 2.5], opset=1, to="INT64")


def test_cast_like_reads_only_a_type():
    gives([1, 2], "CastLike", [1.5, 2.5], np.zeros((0, 3), np.int64))


def test_a_constant_is_cast_like_an_input_at_load():
    graph = "g (float[N] x) => (float[N] y) { two = CastLike(number, x)  y = Div(x, two) }"
    model = engine.load(engine.text_model(graph, 17, {"number": 2}))
    assert "CastLike" not in [step.op_type for step in model.profile({"x": np.float32([3])})]
    assert model.run({"x": np.float32([3])})[0] == [1.5]
    assert model.report.rows_independent


def test_bit_cast():
    gives(np.int32([0x3F800000]), "BitCast", [1.0], opset=26, to=T.INT32)
    gives(np.array([-1, 7], "int4"), "BitCast", np.array([15, 7], "uint4"), opset=26, to=T.INT4)
    fails("same width", "BitCast", [1.0], opset=26, to=T.INT64)
