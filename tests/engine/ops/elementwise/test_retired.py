"""Experimental operators of opsets 1 to 9, which old models still hold."""

import numpy as np
import pytest

from tests.support import engine, nodes, oracle
from tests.support.one_node import normal

X = normal(2, 3, 6, 7)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Affine", [X], {"alpha": 0.5, "beta": -2.0}),
        ("Affine", [X], {}),
        ("Scale", [X], {"scale": 3.0}),
        ("ImageScaler", [X], {"scale": 0.25, "bias": [1.0, -2.0, 3.0]}),
        ("ScaledTanh", [X], {"alpha": 1.7, "beta": 0.6}),
        ("ParametricSoftplus", [X * 50], {"alpha": 0.2, "beta": 5.0}),
        ("ThresholdedRelu", [X], {}),
        ("ThresholdedRelu", [X], {"alpha": 0.3}),
        ("MeanVarianceNormalization", [X], {}),
        ("MeanVarianceNormalization", [X], {"across_channels": 1}),
        ("MeanVarianceNormalization", [X], {"normalize_variance": 0}),
        ("Crop", [X], {"border": [1, 2, 3, 0]}),
        ("Crop", [X], {"border": [1, 2, 0, 0], "scale": [3, 5]}),
        ("DynamicSlice", [X, [1, -4], [2, 99], [0, 3]], {}),
        ("DynamicSlice", [X, np.int32([0, 1]), np.int32([1, -1])], {}),
        ("LayerNormalization", [X, normal(7)], {}),
    ],
)
def test_runs_as_in_onnx_runtime_with_no_warning(op_type, operands, attributes):
    for model, inputs in nodes.forms(op_type, *operands, opset=8, **attributes):
        oracle.assert_agrees(model, inputs)
        assert "operator-of-other-opset" not in engine.check(model).codes


def test_float16_is_computed_in_float32():
    x = X.astype(np.float16)
    wanted = (x.astype(np.float32) * 4 + 2).astype(np.float16)
    nodes.gives(wanted, "Affine", x, alpha=4.0, beta=2.0, opset=8)


def test_the_bias_needs_a_value_for_each_channel():
    nodes.fails(r"\[\?,2,\?,\?\]", "ImageScaler", X, bias=[1.0, 2.0], opset=8)
    graph = "g (float[N,C,H,W] x) => (float[] y) { y = ImageScaler <bias = [1.0, 2.0]> (x) }"
    model = engine.load(engine.text_model(graph, 8))
    oracle.assert_same(model.run({"x": X[:, :2].copy()}), [X[:, :2] + np.float32([[[1]], [[2]]])])
    with pytest.raises(engine.RunError):
        model.run({"x": X[:, :1].copy()})


@pytest.mark.parametrize(
    ("words", "attributes"),
    [
        ("height of at least 7", {"border": [0, 4, 0, 3]}),
        ("width of at least 8", {"border": [3, 0, 0, 0], "scale": [1, 5]}),
        ("border must be", {"border": [0, -1, 0, 0]}),
        ("border must be", {}),
    ],
)
def test_a_crop_must_lie_inside_the_image(words, attributes):
    nodes.fails(words, "Crop", X, opset=8, **attributes)


def test_requests_can_be_batched():
    graph = """g (float[N,2,6,7] x) => (float[] y) {
        scaled = ImageScaler <scale = 2.0, bias = [1.0, 2.0]> (x)
        cropped = Crop <border = [1, 1, 1, 1]> (scaled)
        y = Affine <alpha = 2.0> (cropped)
    }"""
    assert engine.load(engine.text_model(graph, 8)).report.rows_independent
