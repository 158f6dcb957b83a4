import io

import numpy as np
import pytest
from PIL import Image

from tests.support.images import picture, save
from tests.support.nodes import agrees, fails, gives

PIXEL_FORMATS = ["RGB", "BGR", "Grayscale"]


def stream(file):
    return np.frombuffer(file, np.uint8)


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "LA"), ("WEBP", "RGBA")],
)
def test_agrees_with_the_reference(kind, mode, pixel_format):
    file = save(picture(31, 18, mode), kind)
    agrees("ImageDecoder", stream(file), by="reference", pixel_format=pixel_format)


def test_orientation_is_not_applied():
    file = save(picture(31, 18), "JPEG", 6)
    gives(np.array(Image.open(io.BytesIO(file))), "ImageDecoder", stream(file))


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
def test_invalid_stream_gives_an_empty_image(pixel_format):
    empty = np.empty((0, 0, 1 if pixel_format == "Grayscale" else 3), np.uint8)
    for file in (b"", b"not an image", save(picture(31, 18), "PNG")[:200]):
        gives(empty, "ImageDecoder", stream(file), pixel_format=pixel_format)


def test_refusals():
    file = stream(save(picture(4, 4), "BMP"))
    fails("BMP format", "ImageDecoder", file)
    fails("encoded_stream", "ImageDecoder", file[None])
    fails("pixel_format", "ImageDecoder", file, pixel_format="HSV")
