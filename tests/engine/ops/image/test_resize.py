import numpy as np
import pytest

from tests.support import engine, oracle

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
