"""Decoded pixels, against Pillow's."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support import images
from tests.support.images import picture, png_chunk, png_file, png_pixels, save, webp_chunk

FORMATS = ["JPEG", "PNG", "WEBP"]
SIZES = [(1, 1), (3, 2), (17, 33), (130, 67)]


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr() == ("", "")


def assert_as_pillow(file):
    wanted = images.load(file)
    np.testing.assert_array_equal(images.levels(file), np.array(wanted))
    assert images.prepare(file).size == wanted.size


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_jpeg(mode, progressive, subsampling):
    for size in SIZES:
        options = {"progressive": progressive, "subsampling": subsampling}
        assert_as_pillow(save(picture(*size, mode), "JPEG", **options))


def test_jpeg_variants():
    image = picture(70, 50)
    assert_as_pillow(save(image, "JPEG", keep_rgb=True))
    assert_as_pillow(save(image, "JPEG", restart_marker_blocks=2, icc_profile=bytes(70_000)))
    assert_as_pillow(save(image, "MPO", save_all=True, append_images=[picture(70, 50, seed=1)]))
    plain = save(image, "JPEG")
    assert_as_pillow(plain + b"a motion photo's video")
    assert_as_pillow(plain.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1))
    # Adobe's transform 2 makes the same samples YCCK.
    cmyk = bytearray(save(picture(70, 50, "CMYK"), "JPEG"))
    cmyk[cmyk.index(b"Adobe") + 11] = 2
    assert_as_pillow(bytes(cmyk))


PNG_DEPTHS = {0: [1, 2, 4, 8, 16], 2: [8, 16], 3: [1, 2, 4, 8], 4: [8, 16], 6: [8, 16]}


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize(("color", "depth"), [(c, d) for c in PNG_DEPTHS for d in PNG_DEPTHS[c]])
@pytest.mark.parametrize("interlaced", [False, True])
def test_png(color, depth, interlaced):
    random = np.random.default_rng(0)
    for width, height in SIZES[:3]:
        shape = (height, width, {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[color])
        samples = random.integers(0, 2**depth, shape) >> random.integers(0, depth, shape)
        # The palette lacks its last entry, and gamma must be ignored.
        before = png_chunk(b"gAMA", struct.pack(">I", 20_000))
        before += png_chunk(b"PLTE", random.bytes(3 * (2**depth - 1))) if color == 3 else b""
        clear = {0: bytes(2), 2: bytes(6), 3: b"\x40"}
        for transparency in [b"", *([png_chunk(b"tRNS", clear[color])] if color in clear else [])]:
            chunks = before + transparency + png_pixels(samples, depth, interlaced)
            assert_as_pillow(png_file((width, height), chunks, depth, color, interlaced))


def test_png_that_understates_its_zlib_window():
    row = b"\0" + picture(300, 1).tobytes()
    pixels = png_chunk(b"IDAT", b"\x08\x1d" + zlib.compress(row * 4)[2:])
    assert_as_pillow(png_file((300, 4), pixels))


def test_png_of_over_a_million_columns():
    assert_as_pillow(save(Image.new("L", (1_000_001, 1), 7), "PNG"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("lossless", [False, True])
def test_webp(mode, lossless):
    for size in [*SIZES, (400, 300)]:
        assert_as_pillow(save(picture(*size, mode), "WEBP", lossless=lossless, quality=90))


@pytest.mark.parametrize("colors", [1, 2, 4, 16, 200])
def test_lossless_webp_with_a_palette(colors):
    image = picture(301, 200)
    image.paste(Image.linear_gradient("L").crop((0, 0, 256, 100)))
    assert_as_pillow(save(image.quantize(colors).convert("RGB"), "WEBP", lossless=True))


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("PNG", {}), ("PNG", {"default_image": True}), ("WEBP", {}), ("WEBP", {"lossless": True})],
)
def test_animation_gives_its_first_frame(mode, kind, options):
    first, *rest = (picture(40, 30, mode, seed) for seed in range(3))
    assert_as_pillow(save(first, kind, save_all=True, append_images=rest, **options))


@pytest.mark.parametrize("lossless", [False, True])
def test_webp_frame_smaller_than_its_canvas(lossless):
    def numbers(*values):
        return b"".join(value.to_bytes(3, "little") for value in values)

    pixels = save(picture(11, 8), "WEBP", lossless=lossless)[12:]
    for left, top in [(0, 0), (2, 3), (5, 6)]:
        chunks = webp_chunk(b"VP8X", b"\2\0\0\0" + numbers(20, 19))
        chunks += webp_chunk(b"ANIM", b"\xff" * 4 + bytes(2))
        chunks += webp_chunk(b"ANMF", numbers(left, top, 10, 7, 100) + b"\0" + pixels)
        assert_as_pillow(images.webp_file(chunks))


def xmp(orientation):
    return b'<rdf:Description tiff:OrientationX="1" tiff:Orientation="%d"/>' % orientation


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation(kind, orientation):
    for order in "<>":
        file = save(picture(21, 34), kind, exif=images.exif(orientation, order))
        assert_as_pillow(file)
        assert images.prepare(file).size == ((34, 21) if 5 <= orientation <= 8 else (21, 34))


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
def test_xmp_orientation_counts_only_without_exif(kind):
    for tag, size in [(None, (9, 5)), (3, (5, 9))]:
        file = save(picture(5, 9), kind, tag, xmp=xmp(6))
        assert_as_pillow(file)
        assert images.prepare(file).size == size


PROFILE = b"\nexif\n      44\n" + images.exif(6).hex("\n", 36).encode() + b"\n"
PNG_METADATA = {
    "eXIf": png_chunk(b"eXIf", images.exif(6)[6:]),
    "text": png_chunk(b"tEXt", b"exif\0" + images.exif(6)),
    "profile": png_chunk(b"tEXt", b"Raw profile type exif\0" + PROFILE),
    "zipped profile": png_chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(PROFILE)),
    "xmp": png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0<tiff:Orientation>6<"),
    "zipped xmp": png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(xmp(6))),
}


@pytest.mark.parametrize("form", PNG_METADATA)
def test_png_orientation_before_or_after_the_pixels(form):
    pixels = png_pixels(np.array(picture(5, 9)))
    for chunks in [PNG_METADATA[form] + pixels, pixels + PNG_METADATA[form]]:
        assert_as_pillow(png_file((5, 9), chunks))
        assert images.prepare(png_file((5, 9), chunks)).size == (9, 5)


@pytest.mark.parametrize("kind", FORMATS)
def test_unreadable_exif_leaves_the_image_as_stored(kind):
    whole = images.exif(6)
    wanted = np.array(images.load(save(picture(5, 9), kind)))
    for exif in [*(whole[:end] for end in range(7, 40)), whole[:10] + b"\xff" * 4 + whole[14:]]:
        np.testing.assert_array_equal(images.levels(save(picture(5, 9), kind, exif=exif)), wanted)
