"""Resizing, cropping and normalizing, against Pillow and NumPy."""

import numpy as np
import pytest
from PIL import Image

from tests.support import images
from tests.support.images import ImageError, picture, save

IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
HALVES = (0.5, 0.5)
BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
PHOTO = save(picture(333, 250), "JPEG")


@pytest.mark.parametrize("resample", Image.Resampling, ids=lambda value: value.name)
def test_resampling_equals_pillows(resample):
    random = np.random.default_rng(resample)
    sizes = [(40, 30, 40, 30), (40, 30, 40, 11), (40, 30, 9, 30), (1, 1, 5, 7), (64, 48, 1, 1)]
    sizes += [(60, 90, 20, 30), (20, 30, 50, 75), (3, 900, 7, 4), (900, 3, 4, 7)]
    sizes += random.integers(1, 150, (55, 4)).tolist()
    for index, (width, height, new_width, new_height) in enumerate(sizes):
        orientation = 1 if index < 9 else index % 8 + 1
        file = save(picture(width, height, seed=index), "PNG", orientation, compress_level=0)
        wanted = images.load(file).resize((new_width, new_height), resample)
        actual = images.levels(
            file, do_resize=True, size=[new_height, new_width], resample=int(resample)
        )
        np.testing.assert_array_equal(actual, np.array(wanted), str(sizes[index]))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("crop", [(10, 13), (31, 50), (44, 9), (45, 61)])
def test_center_crop_floors_its_offset_and_pads_with_black(orientation, crop):
    file = save(picture(90, 70), "PNG", orientation)
    left, top = (40 - crop[1]) // 2, (30 - crop[0]) // 2
    resized = images.load(file).resize((40, 30), BILINEAR)
    wanted = resized.crop((left, top, left + crop[1], top + crop[0]))
    actual = images.levels(file, do_resize=True, size=[30, 40], do_center_crop=True, crop_size=crop)
    np.testing.assert_array_equal(actual, np.array(wanted))


def normalized(image, mean, std):
    scaled = (np.array(image) * (1 / 255)).astype(np.float32)
    return ((scaled - np.float32(mean)) / np.float32(std)).transpose(2, 0, 1)[None]


RESNET = {"feature_extractor_type": "ConvNextFeatureExtractor", "crop_pct": 0.875, "size": 224}
RESNET |= {"image_mean": IMAGENET[0], "image_std": IMAGENET[1]}
# The configuration, the model type, and then for 333x250 the resized size, the crop and the rest.
RECIPES = [
    ({"size": 224}, "vit", (224, 224), None, BILINEAR, HALVES),
    ({"size": 96}, "swin", (96, 96), None, BILINEAR, HALVES),
    (RESNET, "", (340, 256), (58, 16, 282, 240), BICUBIC, IMAGENET),
    (RESNET | {"size": 384}, "", (384, 384), None, BICUBIC, IMAGENET),
    ({"size": 800, "max_size": 1333}, "detr", (1065, 800), None, BILINEAR, IMAGENET),
    ({"size": 800, "max_size": 400}, "detr", (400, 300), None, BILINEAR, IMAGENET),
    ({"size": 100}, "yolos", (128, 96), None, BILINEAR, IMAGENET),
    ({"image_processor_type": "DeiTImageProcessorFast"}, "vit", (256, 256), (16, 16, 240, 240))
    + (BICUBIC, HALVES),
    # timm rounds 44.5 down, and 45.5 up.
    ({"crop_pct": 0.95}, "timm", (313, 235), (44, 6, 268, 230), BICUBIC, IMAGENET),
    ({"crop_pct": 0.945}, "timm", (315, 237), (46, 6, 270, 230), BICUBIC, IMAGENET),
    ({"crop_mode": "squash"}, "timm", (256, 256), (16, 16, 240, 240), BICUBIC, IMAGENET),
]


@pytest.mark.parametrize(("config", "model_type", "size", "crop", "resample", "colors"), RECIPES)
def test_recipe(config, model_type, size, crop, resample, colors):
    wanted = normalized(images.load(PHOTO).resize(size, resample).crop(crop), *colors)
    prepared = images.prepare(PHOTO, config, model_type=model_type)
    np.testing.assert_allclose(prepared.pixels, wanted, rtol=0, atol=1e-6, strict=True)
    assert prepared.size == (333, 250)
    dynamic = model_type in ("detr", "yolos")
    assert prepared.declared_shape == ([1, 3, -1, -1] if dynamic else list(wanted.shape))


@pytest.mark.parametrize(
    ("config", "model_type", "message"),
    [
        ({"image_processor_type": "RTDetrImageProcessor"}, "vit", "UNIMPLEMENTED.*RTDetrImage"),
        ({"feature_extractor_type": "WhisperFeatureExtractor"}, "vit", "UNIMPLEMENTED.*Whisper"),
        ({}, "donut", 'UNIMPLEMENTED.*model type "donut"'),
        ({"pad_size": {"height": 9, "width": 9}}, "detr", "UNIMPLEMENTED.*pad_size"),
        ({"size": {"longest_edge": 9}}, "vit", 'UNIMPLEMENTED.*"size".*longest_edge'),
        ({"size": {}}, "vit", 'UNIMPLEMENTED.*"size"'),
        ({"resample": 8}, "vit", 'UNIMPLEMENTED.*"resample" is 8'),
        ({"image_mean": [0.5]}, "vit", 'UNIMPLEMENTED.*"image_mean".*only RGB'),
        ({"image_std": [1, 0, 1]}, "vit", 'INVALID_ARGUMENT.*"image_std" must not be 0'),
        ({"image_mean": "grey"}, "vit", 'INVALID_ARGUMENT.*"image_mean"'),
        ({"size": 0}, "vit", 'INVALID_ARGUMENT.*"size"'),
        ({"size": [1, 2, 3]}, "vit", 'INVALID_ARGUMENT.*"size"'),
        ({"size": [9, 9]}, "resnet", "INVALID_ARGUMENT.*shortest_edge"),
        ({"size": {"shortest_edge": 9}}, "detr", "INVALID_ARGUMENT.*longest_edge"),
        ({"size": 224, "crop_pct": 0}, "resnet", 'INVALID_ARGUMENT.*"crop_pct"'),
        ({"do_center_crop": True}, "vit", 'INVALID_ARGUMENT.*"crop_size"'),
        ({"do_resize": "yes"}, "vit", "INVALID_ARGUMENT.*do_resize"),
        ({"input_size": [1, 28, 28]}, "timm", 'UNIMPLEMENTED.*"input_size".*only RGB'),
        ({"interpolation": "random"}, "timm", 'UNIMPLEMENTED.*"interpolation" "random"'),
        ({"crop_mode": "tile"}, "timm", 'UNIMPLEMENTED.*"crop_mode" "tile"'),
    ],
)
def test_configuration_is_refused_by_name(config, model_type, message):
    with pytest.raises(ImageError, match=message):
        images.check(PHOTO, config, model_type=model_type)
