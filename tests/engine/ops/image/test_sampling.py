"""Channel normalizations, and the operators that read images between their pixels."""

import numpy as np
import pytest

from tests.support import engine, oracle

RANDOM = np.random.default_rng(0)


def uniform(low, high, *shape):
    return RANDOM.uniform(low, high, shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(4, 5), (2, 5, 19), (2, 5, 3, 4)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_batch_normalization(shape, dtype):
    inputs = {"x": uniform(-1, 1, *shape).astype(dtype)}
    statistics = {name: uniform(0.5, 2, 5).astype(dtype) for name in "sbmv"}
    oracle.assert_agrees(engine.node_model("BatchNormalization", inputs, 15, statistics), inputs)


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_lrn(beta):
    inputs = {"x": uniform(-2, 2, 2, 7, 3, 4)}
    oracle.assert_agrees(engine.node_model("LRN", inputs, size=5, alpha=0.5, beta=beta), inputs)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample(mode, padding, align):
    inputs = {"x": uniform(-1, 1, 2, 3, 5, 6), "grid": uniform(-2.5, 2.5, 2, 4, 7, 2)}
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": align}
    model = engine.node_model("GridSample", inputs, 20, **attributes)
    oracle.assert_agrees(model, inputs)
    inputs["grid"].flat[:4] = [np.nan, np.inf, -np.inf, 1e30]
    assert np.isfinite(engine.load(model).run(inputs)[0]).all()


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("options", [{}, {"sampling_ratio": 2}, {"mode": "max"}])
def test_roi_align(opset, options):
    rois = np.float32([[0, 0, 15, 17], [3.3, 2.1, 4, 9], [-6, -5, 30, 8]])
    inputs = {"x": uniform(-1, 1, 2, 3, 9, 8), "rois": rois, "images": np.int64([1, 0, 1])}
    model = engine.node_model(
        "RoiAlign", inputs, opset, output_height=2, output_width=3, spatial_scale=0.5, **options
    )
    oracle.assert_agrees(model, inputs)
    with pytest.raises(engine.RunError, match="region 1 is in image 2"):
        engine.load(model).run({**inputs, "images": np.int64([0, 2, 0])})
    with pytest.raises(engine.RunError, match="coordinate nan"):
        engine.load(model).run({**inputs, "rois": np.full_like(rois, np.nan)})


def test_max_roi_pool():
    rois = np.float32([[1, 0, 0, 15, 17], [0, 3.3, 2.1, 4, 9], [1, -6, -5, 40, 8]])
    inputs = {"x": uniform(-1, 1, 2, 3, 9, 8), "rois": rois}
    model = engine.node_model("MaxRoiPool", inputs, pooled_shape=[2, 3], spatial_scale=0.5)
    oracle.assert_agrees(model, inputs)


def test_deform_conv_with_groups_and_a_mask():
    inputs = {
        "x": uniform(-1, 1, 2, 4, 9, 9),
        "w": uniform(-1, 1, 6, 2, 2, 2),
        "offset": uniform(-2, 2, 2, 16, 9, 8),
        "b": uniform(-1, 1, 6),
        "mask": uniform(0, 1, 2, 8, 9, 8),
    }
    model = engine.node_model("DeformConv", inputs, 19, group=2, offset_group=2, pads=[1, 0, 0, 0])
    oracle.assert_agrees(model, inputs)


def test_col2im_sums_overlapping_windows():
    inputs = {"x": uniform(-1, 1, 2, 12, 12)}
    shapes = {"image": np.int64([5, 6]), "block": np.int64([2, 3])}
    model = engine.node_model("Col2Im", inputs, 18, shapes, strides=[2, 1], pads=[1, 0, 1, 0])
    oracle.assert_agrees(model, inputs)
