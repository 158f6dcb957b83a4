import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import normal

X = {"x": np.random.default_rng(0).normal(size=(2, 3, 7, 6)).astype(np.float32)}
EMPTY = np.float32([])
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_scales(mode, coordinates):
    constants = {"roi": EMPTY, "scales": np.float32([1, 1, 1.7, 0.6])}
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    oracle.assert_agrees(engine.node_model("Resize", X, 19, constants, **attributes), X)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("coordinates", ["align_corners", "asymmetric", "tf_half_pixel_for_nn"])
def test_sizes_that_come_with_the_request(rounding, coordinates):
    inputs = {**X, "roi": EMPTY, "scales": EMPTY, "sizes": np.int64([2, 6, 13, 3])}
    attributes = {"nearest_mode": rounding, "coordinate_transformation_mode": coordinates}
    oracle.assert_agrees(engine.node_model("Resize", inputs, 11, **attributes), inputs)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude_outside", [0, 1])
@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_antialias_on_chosen_axes(mode, exclude_outside, policy):
    model = engine.node_model(
        "Resize",
        X,
        18,
        {"roi": None, "scales": None, "sizes": np.int64([4, 2])},
        mode=mode,
        antialias=1,
        axes=[3, 2],
        exclude_outside=exclude_outside,
        keep_aspect_ratio_policy=policy,
    )
    oracle.assert_agrees(model, X, oracle="reference")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_fills_what_lies_outside(mode):
    inputs = {**X, "roi": np.float32([0, 0, -0.3, 0.2, 1, 1, 0.9, 1.4])}
    model = engine.node_model(
        "Resize",
        inputs,
        13,
        {"scales": None, "sizes": np.int64([2, 3, 5, 4])},
        mode=mode,
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0,
    )
    oracle.assert_agrees(model, inputs)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_versions(mode):
    scales = np.float32([1, 1, 2, 1.5])
    shrinking = {"scales": np.float32([1, 1, 0.6, 2])}
    oracle.assert_agrees(engine.node_model("Upsample", X, 7, scales=scales.tolist(), mode=mode), X)
    oracle.assert_agrees(engine.node_model("Upsample", X, 9, {"scales": scales}, mode=mode), X)
    oracle.assert_agrees(engine.node_model("Resize", X, 10, shrinking, mode=mode), X)


@pytest.mark.parametrize("values", [["a", "bc"], [True, False], [1 << 60, 3]])
def test_nearest_copies_any_type(values):
    inputs = {"x": np.array(values)}
    model = engine.node_model("Resize", inputs, 13, {"roi": None, "scales": np.float32([2])})
    assert engine.load(model).run(inputs)[0].tolist() == np.repeat(values, 2).tolist()


@pytest.mark.parametrize(
    ("scales", "sizes", "message"),
    [
        ([1, 1, np.nan, 2], None, "positive and finite"),
        ([1, 1, 0, 2], None, "positive and finite"),
        ([1, 1, 1e30, 2], None, "too large"),
        ([2, 2], None, "scales needs 4 values"),
        ([1, 1, 2, 2], [2, 3, 4, 4], "only one of"),
        ([], [2, 3, -1, 4], "cannot be resized to -1"),
    ],
)
def test_refusals_name_their_cause(scales, sizes, message):
    constants = {"roi": None, "scales": np.float32(scales), "sizes": sizes and np.int64(sizes)}
    with pytest.raises(engine.Refused, match=message):
        engine.load(engine.node_model("Resize", X, 13, constants))


def test_enlarging_with_aligned_corners_ends_on_the_last_pixel():
    constants = {"roi": None, "scales": np.float32([1, 1, 1.5, 1.3])}
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    oracle.assert_agrees(engine.node_model("Resize", X, 13, constants, **attributes), X)


@pytest.mark.parametrize("coordinates", [*COORDINATES, "align_corners", "tf_crop_and_resize"])
@pytest.mark.parametrize(("mode", "antialias"), [("nearest", 0), ("linear", 0), ("cubic", 1)])
@pytest.mark.parametrize("scales", [(0.61, 0.57), (0.21, 1.31), (1.05, 0.95)])
@pytest.mark.parametrize("channels", [1, 16])  # 16 run channels-last.
def test_scales_that_give_no_whole_length(coordinates, mode, antialias, scales, channels):
    inputs = {"x": normal(1, channels, 7, 9)}
    constants = {"roi": np.float32([0, 0, 0.1, 0.2, 1, 1, 0.93, 0.87])}
    constants["scales"] = np.float32([1, 1, *scales])
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    model = engine.node_model("Resize", inputs, 19, constants, antialias=antialias, **attributes)
    oracle.assert_agrees(model, inputs, oracle="reference")


@pytest.mark.parametrize(
    "dtype", ["float64", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
)
def test_every_number_type_is_interpolated(dtype):
    # An offset that float32 could not hold beside the pixels' differences.
    offset = 1000 if "16" in dtype else 2**30
    inputs = {"x": (offset + np.array([[[0, 1], [8, 9]], [[16, 17], [24, 25]]])).astype(dtype)}
    constants = {"roi": None, "scales": None, "sizes": np.int64([3, 3, 2])}
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    model = engine.node_model("Resize", inputs, 19, constants, **attributes)
    wanted = offset + np.add.outer(np.add.outer([0, 8, 16], [0, 4, 8]), [0, 1])
    np.testing.assert_array_equal(
        engine.load(model).run(inputs)[0], wanted.astype(dtype), strict=True
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10), ("Resize", 19)])
def test_scales_of_another_float_type_run_with_a_warning(dtype, op_type, opset):
    constants = {"roi": None} if opset > 10 else {}
    constants["scales"] = np.array([1, 1, 2, 1]).astype(dtype)
    model = engine.load(engine.node_model(op_type, X, opset, constants))
    assert model.report.findings[0].code == "input-float-width"
    np.testing.assert_array_equal(model.run(X)[0], X["x"].repeat(2, axis=2))
