"""com.microsoft's operators on images, and its variants of Conv and the pools."""

import numpy as np
import pytest

from tests.support import nodes, oracle
from tests.support.one_node import normal

MICROSOFT = {"domain": "com.microsoft"}
X = normal(2, 3, 6, 7)
BOXES = np.float32(
    [
        [0, 0, 1, 1],
        [0.1, 0.22, 0.8, 0.63],
        [0.9, 1, 0.2, 0],
        [-0.3, 0.4, 1.2, 1.4],
        [np.nan, 0, 1, 1],
    ]
)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("attributes", [{}, {"padding_mode": "border", "align_corners": 1}])
def test_grid_sample(mode, attributes):
    nodes.agrees("GridSample", X, normal(2, 4, 5, 2), mode=mode, **attributes, **MICROSOFT)


def test_a_grid_must_hold_floats():
    nodes.fails("the grid must be", "GridSample", X, normal(2, 4, 5, 2, dtype="i1"), **MICROSOFT)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [[4, 8], [1, 1]])
def test_crop_and_resize(mode, size):
    operands = [X, BOXES, np.int32([1, 0, 1, 0, 0]), np.int32(size)]
    nodes.agrees("CropAndResize", *operands, mode=mode, extrapolation_value=-7.0, **MICROSOFT)


@pytest.mark.parametrize("image", [-1, 2])
def test_a_box_must_name_an_image(image):
    operands = [X, BOXES[:1], np.int32([image]), np.int32([2, 2])]
    nodes.fails(r"outside \[0, 2\)", "CropAndResize", *operands, **MICROSOFT)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_pools_in_channels_last(dtype):
    x = normal(2, 6, 7, 5, dtype=dtype)
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], **MICROSOFT}
    nodes.agrees("NhwcMaxPool", x, ceil_mode=1, **window)
    operands = [x, 0.5, dtype(1), 0.1237, dtype(3)]
    nodes.agrees("QLinearAveragePool", *operands, channels_last=1, count_include_pad=1, **window)
    nodes.agrees("QLinearGlobalAveragePool", *operands, channels_last=1, **MICROSOFT)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *[(name, []) for name in ["Relu", "Tanh", "Sigmoid", "HardSwish"]],
        ("LeakyRelu", [0.3]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.6]),
    ],
)
def test_every_activation_of_fused_conv(activation, parameters):
    given = {"activation_params": parameters} if parameters else {}
    nodes.agrees("FusedConv", X, normal(4, 3, 3, 3), activation=activation, **given, **MICROSOFT)


@pytest.mark.parametrize("with_residual", [False, True])
def test_fused_conv_in_channels_last(with_residual):
    w, bias, residual = normal(4, 3, 3, 3), normal(4), normal(2, 4, 6, 7)
    options = {"pads": [1] * 4, "activation": "Clip", "activation_params": [-1.0, 2.0], **MICROSOFT}
    first = next(nodes.forms("FusedConv", X, w, bias, *[residual][:with_residual], **options))
    x, z, y = (np.moveaxis(v, 1, -1).copy() for v in [X, residual, *oracle.expected(*first)])
    nodes.gives(y, "NhwcFusedConv", x, w, bias, *[z][:with_residual], **options)


@pytest.mark.parametrize("attributes", [{}, {"strides": [2, 3], "output_padding": [1, 0]}])
def test_conv_transpose_with_pads_as_an_input(attributes):
    operands = [X, normal(3, 2, 3, 3), [1, 0, 2, 1], normal(2)]
    nodes.agrees("ConvTransposeWithDynamicPads", *operands, **attributes, **MICROSOFT)
