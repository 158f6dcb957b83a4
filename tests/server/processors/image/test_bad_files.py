"""Files that are refused, and the limits on pixels, memory and time."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support import images
from tests.support.images import RAW, ImageError, picture, png_chunk, png_file, save, webp_chunk

SMALL = RAW | {"do_resize": True, "size": 8}
VARIANTS = {
    "baseline": ("JPEG", "JPEG", {}),
    "progressive": ("JPEG", "JPEG", {"progressive": True}),
    "png": ("PNG", "PNG", {}),
    "lossy": ("WebP", "WEBP", {}),
    "lossless": ("WebP", "WEBP", {"lossless": True}),
}


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr() == ("", "")


def sample(variant, image=None):
    _, kind, options = VARIANTS[variant]
    return save(image or picture(24, 20), kind, 1, **options)


def refused(message, file, config=RAW, **options):
    with pytest.raises(ImageError, match=message):
        images.prepare(file, config, **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_cut_file(variant):
    file = sample(variant)
    # As in Pillow, the end marker alone may be missing.
    for end in range(4, len(file) - {"baseline": 2, "png": 12}.get(variant, 0)):
        refused(f"INVALID_ARGUMENT: the {VARIANTS[variant][0]} file is cut short", file[:end])


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_changed_byte_gives_an_image_or_a_cause(variant):
    file = sample(variant)
    causes = []
    for at in range(len(file)):
        changed = file[:at] + bytes([file[at] ^ (1 << at % 8)]) + file[at + 1 :]
        try:
            images.prepare(changed, SMALL, max_pixels=100_000)
        except ImageError as error:
            causes.append(str(error))
    assert all(cause.startswith("INVALID_ARGUMENT: ") for cause in causes)
    assert any(f"{VARIANTS[variant][0]} file is damaged" in cause for cause in causes)


def test_missing_pixels_are_not_made_up():
    jpeg = save(picture(64, 64), "JPEG")
    refused("JPEG file is damaged: .*premature end", jpeg[:-400] + b"\xff\xd9")
    half = images.png_pixels(np.array(picture(8, 4)))
    refused("PNG file is damaged: Not enough image data", png_file((8, 8), half))
    for lossless in (False, True):
        webp = save(picture(64, 64), "WEBP", lossless=lossless)
        refused("WebP file is damaged", images.webp_file(webp_chunk(webp[12:16], webp[20:-400])))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("GIF", "GIF"), ("BMP", "BMP"), ("TIFF", "TIFF"), ("PPM", "PNM"), ("PDF", "PDF")]
    + [("JPEG2000", "JPEG 2000"), ("AVIF", "AVIF"), ("ICO", "ICO")],
)
def test_other_formats_are_named(kind, name):
    refused(f"INVALID_ARGUMENT: the image is in {name} format", save(picture(16, 16), kind))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "is empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC format"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\n<svg width="1"/>', "SVG format"),
        (b"<!DOCTYPE html>\n<HTML><svg/>", "HTML format"),
        (b"https://example.invalid/cat.jpg\n", "is a URL"),
        (b"data:image/png;base64,iVBORw0KGgo", "is a data: URL"),
        (b"\x89PNG\x1aIHDR", "line breaks were dropped.*--data-binary"),
        (b'--x\r\nContent-Disposition: form-data; name="file"\r\n', "multipart form"),
        (b"/home/me/cat.jpg", 'path or text "/home/me/cat.jpg"'),
        (b"BMW at the seaside.jpg", "path or text"),
        (b"C:\\photos\\cat", "path or text"),
        (bytes(range(3, 99)), "not a JPEG, PNG or WebP file: it starts with"),
    ],
)
def test_what_is_not_an_image_is_named(file, message):
    refused(f"INVALID_ARGUMENT: .*{message}", file)


@pytest.mark.parametrize("variant", VARIANTS)
def test_base64_is_named(variant):
    refused("is base64 text", base64.b64encode(sample(variant)))


def test_twelve_bit_jpeg_is_named():
    refused("12-bit samples", sample("baseline").replace(b"\xc0\0\x11\x08", b"\xc1\0\x11\x0c"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_pixel_limit_is_exact(variant):
    images.prepare(sample(variant), max_pixels=480)
    for call in (images.check, images.prepare):
        with pytest.raises(ImageError, match=r"has 24x20 pixels.* 479 \(--max-image-pixels\)"):
            call(sample(variant), max_pixels=479)


def test_pixel_limit_comes_before_any_allocation():
    jpeg = sample("progressive").replace(struct.pack(">HH", 20, 24), b"\xfd\xe8" * 2, 1)
    webp = images.webp_file(webp_chunk(b"VP8L", b"\x2f\xff\xff\xff\x0f" + bytes(20)))
    for file in (jpeg, webp, png_file((2**31 - 1, 2**31 - 1), b"")):
        refused("--max-image-pixels", file, memory=0)


def test_resized_size_is_limited_too():
    strip = save(Image.new("L", (5000, 1)), "PNG")
    with pytest.raises(ImageError, match="resized to 1120000x224 pixels.*--max-image-pixels"):
        images.check(strip, {}, model_type="clip")
    refused("too narrow: its 5000x1 pixels", strip, {}, model_type="detr")


@pytest.mark.parametrize(
    ("variant", "bytes_per_pixel"),
    [("baseline", 3), ("progressive", 6), ("png", 3), ("lossy", 3), ("lossless", 7)],
)
def test_memory_of_the_libraries_counts(variant, bytes_per_pixel):
    file = sample(variant, Image.new("RGB", (1000, 1000)))
    refused("RESOURCE_EXHAUSTED", file, SMALL, memory=bytes_per_pixel * 10**6)
    images.prepare(file, SMALL, memory=(bytes_per_pixel + 2) * 10**6)


def lossless_webp_with_groups(count):
    """4x4 black pixels. Its entropy image names the last of `count` groups of prefix codes."""

    def code(symbol):
        return [(1, 1), (0, 1), (1, 1), (symbol, 8)]

    red, green = divmod(count - 1, 256)
    fields = [(0x2F, 8), (3, 14), (3, 14), (0, 4), (0, 1), (0, 1), (1, 1), (0, 3), (0, 1)]
    fields += code(green) + code(red) + code(0) * (3 + 5 * count)
    bits = [value >> i & 1 for value, width in fields for i in range(width)]
    stream = np.packbits(bits, bitorder="little").tobytes()
    return images.webp_file(webp_chunk(b"VP8L", stream))


def test_tables_of_a_lossless_webp_count():
    few, many = lossless_webp_with_groups(3), lossless_webp_with_groups(900)
    assert images.load(many).size == (4, 4)
    assert not images.prepare(few, memory=10**6).pixels.any()
    refused("RESOURCE_EXHAUSTED", many, memory=10**6)
    assert not images.prepare(many, memory=20 * 10**6).pixels.any()


def with_scans(image, count):
    file = save(image, "JPEG", progressive=True)
    last = file[file.rindex(b"\xff\xda") : -2]
    return file[:-2] + last * (count - file.count(b"\xff\xda")) + b"\xff\xd9"


def test_number_of_scans_is_limited():
    images.prepare(with_scans(Image.new("L", (16, 16)), 256))
    refused("more than 256 scans", with_scans(Image.new("L", (16, 16)), 257))


@pytest.mark.parametrize("variant", VARIANTS)
def test_deadline(variant):
    refused("DEADLINE_EXCEEDED", sample(variant), seconds=0)


def test_deadline_is_checked_between_scans():
    """Without that, this would end in the error for too many scans."""
    refused("DEADLINE_EXCEEDED", with_scans(Image.new("L", (3000, 3000)), 300), seconds=0.02)


def test_compressed_text_is_not_inflated():
    bomb = zlib.compress(b" " * 20_000_000)
    pixels = images.png_pixels(np.array(picture(5, 9)))
    wanted = images.levels(png_file((5, 9), pixels))
    ignored = png_chunk(b"zTXt", b"Comment\0\0" + bomb) + png_chunk(b"iCCP", b"ICC\0\0" + bomb)
    read = png_chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + bomb)
    for chunks, memory in [(ignored * 50, 200_000), (read * 50, 1_100_000)]:
        prepared = images.prepare(png_file((5, 9), chunks + pixels), memory=memory)
        np.testing.assert_array_equal(prepared.pixels[0].transpose(1, 2, 0), wanted)
