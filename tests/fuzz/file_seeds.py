"""Seeds for the fuzzers whose input is one file: csv_fuzzer, image_fuzzer and audio_fuzzer."""

import codecs
from collections.abc import Iterator
from typing import Any

from tests.support import audio
from tests.support.images import picture, save

TABLES = [
    "a,b\n1,2\n3.5,-4e2\n",
    "b,a,extra\n,nan,x\ninf,0,y",
    'a,b,c,d\n-128,"say ""hi"",\nthen go",true,1\n127,café,0,\n',
    "a;b\n1,5;2,25\n",
    "a\tb\n1\t 2 \n",
    "x\n18446744073709551615\n0\n",
    'a\n""\n你好\n',
    "a,a,b\n1,2,text\n",
    "1,2,3,4\n5,6,7,8\n",
]
IMAGES: list[tuple[str, str, dict[str, Any]]] = [
    *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
    ("JPEG", "RGB", {"progressive": True}),
    ("JPEG", "RGB", {"subsampling": 0, "restart_marker_blocks": 1}),
    *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
    ("WEBP", "RGB", {}),
    ("WEBP", "RGBA", {}),
    ("WEBP", "RGBA", {"lossless": True}),
]


def tables() -> Iterator[bytes]:
    for table in TABLES:
        saved = table.replace("\n", "\r\n")
        yield table.encode()
        yield codecs.BOM_UTF8 + saved.encode()
        yield codecs.BOM_UTF16_LE + saved.encode("utf-16-le")
        yield codecs.BOM_UTF16_BE + saved.encode("utf-16-be")


def images() -> Iterator[bytes]:
    for index, (kind, mode, options) in enumerate(IMAGES):
        yield save(picture(19, 11, mode), kind, None, **options)
        yield save(picture(3, 26, mode), kind, 2 + index % 7, **options)
    frames = {"save_all": True, "append_images": [picture(8, 8, seed=1)]}
    yield save(picture(8, 8), "WEBP", None, **frames)
    yield save(picture(8, 8), "PNG", None, **frames)


def sounds() -> Iterator[bytes]:
    for kind in audio.KINDS:
        yield audio.save(audio.sound(0.05, 16000), 16000, kind)
        yield audio.save(audio.sound(0.05, 8000, channels=2), 8000, kind)
    # It fills several of the fuzzer's windows.
    yield audio.save(0 * audio.sound(5, 1000), 1000, "flac")
