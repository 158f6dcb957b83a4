"""The image processors, in process, and the files that their tests need."""

import io
import json
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tests.support import engine

# With this, a processor's output is the image's own levels.
RAW = {"do_resize": False, "do_rescale": False, "do_normalize": False}


class ImageError(Exception):
    """Its text is the status code's name and then the message."""


@dataclass
class Prepared:
    pixels: np.ndarray
    size: tuple[int, int]  # The upright original's width and height.
    declared_shape: list[int]


def _call(
    file: bytes,
    config: Mapping[str, Any],
    model_type: str = "vit",
    max_pixels: int = 64_000_000,
    memory: int = 1 << 31,
    seconds: float = 600,
    header_only: bool = False,
) -> list[Prepared]:
    limits = (max_pixels, memory, seconds, header_only)
    error, kept, images = engine.media().prepare_image(
        json.dumps(config), model_type, file, *limits
    )
    assert kept == 0, "memory stayed counted against the budget"
    if error:
        raise ImageError(error)
    return [
        Prepared(np.frombuffer(pixels, np.float32).reshape(shape), size, declared)
        for pixels, shape, size, declared in images
    ]


def prepare(file: bytes, config: Mapping[str, Any] = RAW, **options: Any) -> Prepared:
    """The `model_type` "timm" makes `config` a pretrained_cfg."""
    return _call(file, config, **options)[0]


def check(file: bytes, config: Mapping[str, Any] = RAW, **options: Any) -> None:
    _call(file, config, header_only=True, **options)


def levels(file: bytes, **config: Any) -> np.ndarray:
    """The image as [H,W,3], neither rescaled nor normalized."""
    return prepare(file, RAW | config).pixels[0].transpose(1, 2, 0)


def load(file: bytes) -> Image.Image:
    """What transformers' pipelines make of a file."""
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def picture(width: int, height: int, mode: str = "RGB", seed: int = 0) -> Image.Image:
    """Smooth areas, noise and saturated edges."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (height // 9 + 2, width // 9 + 2, 4), np.uint8)
    smooth = np.array(Image.fromarray(coarse).resize((width, height)), np.int16)
    noisy = smooth * 1.5 - 64 + random.integers(-20, 20, smooth.shape)
    bands = noisy.clip(0, 255).astype(np.uint8).tobytes()
    if mode in ("RGBA", "CMYK"):
        return Image.frombytes(mode, (width, height), bands)
    return Image.frombytes("RGBA", (width, height), bands).convert(mode)


def save(image: Image.Image, kind: str, orientation: int | None = None, **options: Any) -> bytes:
    if orientation is not None:
        options["exif"] = exif(orientation)
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def exif(orientation: int, order: str = ">") -> bytes:
    head = b"Exif\0\0" + (b"MM" if order == ">" else b"II")
    width = struct.pack(order + "HHII", 0x100, 4, 1, 5)
    turn = struct.pack(order + "HHIHH", 0x112, 3, 1, orientation, 0)
    return head + struct.pack(order + "HIH", 42, 8, 2) + width + turn + bytes(4)


def png_chunk(kind: bytes, content: bytes = b"") -> bytes:
    checksum = struct.pack(">I", zlib.crc32(kind + content))
    return struct.pack(">I", len(content)) + kind + content + checksum


def png_file(
    size: tuple[int, int], chunks: bytes, depth: int = 8, color: int = 2, interlaced: bool = False
) -> bytes:
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, color, 0, 0, interlaced))
    return b"\x89PNG\r\n\x1a\n" + header + chunks + png_chunk(b"IEND")


def png_pixels(samples: np.ndarray, depth: int = 8, interlaced: bool = False) -> bytes:
    """The IDAT chunk of [H,W,C] samples. Pillow cannot write most depths, nor interlacing."""
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    rows = []
    for top, left, down, across in [*adam7, (1, 0, 2, 1)] if interlaced else [(0, 0, 1, 1)]:
        for row in samples[top::down, left::across]:
            bits = row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1
            rows.append(b"\0" + np.packbits(bits).tobytes() if row.size else b"")
    return png_chunk(b"IDAT", zlib.compress(b"".join(rows)))


def webp_chunk(kind: bytes, content: bytes) -> bytes:
    return kind + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)


def webp_file(chunks: bytes) -> bytes:
    return webp_chunk(b"RIFF", b"WEBP" + chunks)
