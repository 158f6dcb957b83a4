import numpy as np
import pytest

from tests.support import engine, oracle

RANDOM = np.random.default_rng(0)

WINDOWS = [
    ((2, 3, 11), {"kernel_shape": [3], "strides": [2], "pads": [1, 2]}),
    ((1, 2, 8, 9), {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1, "pads": [1] * 4}),
    ((1, 2, 8, 9), {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 0, 0, 2]}),
    ((1, 2, 8, 9), {"kernel_shape": [3, 4], "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 10, 11, 4), {"kernel_shape": [9, 9, 2], "strides": [1, 2, 1]}),
]


def assert_agrees_in_both_float_types(op_type, x, **options):
    model = engine.node_model(op_type, {"x": x}, 19, **options)
    oracle.assert_agrees(model, {"x": x})
    values, *indices = oracle.expected(model, {"x": x})
    doubles = {"x": np.float64(x)}
    got = engine.load(engine.node_model(op_type, doubles, 19, **options)).run(doubles)
    oracle.assert_same(got, [np.float64(values), *indices])


@pytest.mark.parametrize(("shape", "window"), WINDOWS)
@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_windows(op_type, options, shape, window):
    x = RANDOM.normal(size=shape).astype(np.float32)
    assert_agrees_in_both_float_types(op_type, x, **window, **options)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float64])
def test_max_pool_types(dtype):
    inputs = {"x": RANDOM.integers(-128, 128, (1, 3, 6, 7)).astype(dtype)}
    model = engine.node_model("MaxPool", inputs, kernel_shape=[2, 2], pads=[1] * 4)
    oracle.assert_agrees(model, inputs)


@pytest.mark.parametrize("op_type", ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 50), (1, 4, 70, 9), (2, 2, 3, 4, 5)])
def test_global_pools(op_type, shape):
    assert_agrees_in_both_float_types(op_type, RANDOM.normal(size=shape).astype(np.float32))


def test_local_response_normalization():
    x = RANDOM.normal(size=(2, 7, 3, 3)).astype(np.float32)
    assert_agrees_in_both_float_types("LRN", x, size=3, alpha=0.5, beta=0.6)


def test_max_unpool_checks_its_indices():
    x = np.float32([[[5, 6]]])
    inputs = {"x": x, "i": np.int64([[[1, 2]]])}
    model = engine.load(engine.node_model("MaxUnpool", inputs, kernel_shape=[2], strides=[2]))
    assert model.run(inputs)[0].tolist() == [[[0, 5, 6, 0]]]
    with pytest.raises(engine.RunError, match=r"index 4 is outside \[0, 4\)"):
        model.run({"x": x, "i": np.int64([[[1, 4]]])})


def test_an_empty_image_is_pooled_at_once_however_long_its_other_axis():
    inputs = {"x": np.empty((1, 1, 2**40, 0), np.float32)}
    window = {"kernel_shape": [2**40, 1], "pads": [0, 1, 0, 0], "count_include_pad": 1}
    model = engine.load(engine.node_model("AveragePool", inputs, **window))
    assert model.run(inputs)[0].tolist() == [[[[0]]]]


@pytest.mark.parametrize("size", [3, 5])
def test_max_unpool_undoes_a_pool_of_an_odd_size(size):
    # Pooling a 3 with padding, or a 5 without, gives 2x2; the window alone implies 4x4.
    inputs = {"x": np.float32([[[[5, 6], [7, 8]]]]), "i": np.int64([[[[0, 2], [size + 1, 8]]]])}
    inputs["shape"] = np.int64([1, 1, size, size])
    model = engine.node_model("MaxUnpool", inputs, 22, kernel_shape=[2, 2], strides=[2, 2])
    oracle.assert_agrees(model, inputs, "reference")
