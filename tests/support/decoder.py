"""The engine's Decoder, in process. One thread at a time may use one."""

import ctypes
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from tests.support import engine
from tests.support.engine import _raise_failure, _records, _text

NAMES = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "logits",
    "past_key",
    "past_value",
    "present_key",
    "present_value",
)


class _Part(ctypes.Structure):
    _fields_ = (
        ("cache", ctypes.c_void_p),
        ("tokens", ctypes.c_void_p),
        ("token_count", ctypes.c_int64),
        ("logits", ctypes.c_void_p),
        ("logit_count", ctypes.c_int64),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = engine._library()
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    signatures: dict[str, list[Any]] = {
        "DecoderOpen": [pointer, pointer, number, number, number],
        "DecoderClose": [None, pointer],
        "DecoderReport": [pointer, pointer],
        "DecoderStart": [pointer, pointer, number, number, pointer, pointer, pointer],
        "DecoderStep": [pointer, pointer, pointer, number, ctypes.c_double, number],
        "DecoderProfile": [pointer, pointer],
        "CacheClose": [None, pointer],
        "CacheLength": [number, pointer],
        "CacheBytes": [number, pointer],
        "CacheReserve": [pointer, pointer, number],
        "CacheTruncate": [None, pointer, number],
        "CacheFork": [pointer, pointer, number, pointer],
    }
    for name, (result, *arguments) in signatures.items():
        getattr(library, name).restype = result
        getattr(library, name).argtypes = arguments
    return library


class Cache:
    """One sequence's keys and values."""

    def __init__(self, decoder: "Decoder") -> None:
        self.decoder = decoder
        self.handle = ctypes.c_void_p()

    def __del__(self) -> None:
        self.decoder.library.CacheClose(self.handle)

    @property
    def length(self) -> int:
        return int(_library().CacheLength(self.handle))

    @property
    def bytes(self) -> int:
        return int(_library().CacheBytes(self.handle))

    def reserve(self, length: int) -> None:
        _raise_failure(_library().CacheReserve(self.handle, length))

    def truncate(self, length: int) -> None:
        _library().CacheTruncate(self.handle, length)

    def fork(self, length: int) -> "Cache":
        fork = Cache(self.decoder)
        _raise_failure(_library().CacheFork(self.handle, length, ctypes.byref(fork.handle)))
        return fork

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """Takes a step alone, and gives the last token's logits."""
        return self.decoder.step([(self, tokens)])[0]


class Decoder:
    """Raises engine.Refused if the graphs are."""

    def __init__(
        self,
        decoder: str | Path,
        with_past: str | Path = "",
        encoder: str | Path = "",
        *,
        names: Mapping[str, str] | None = None,
        head_size: int = 0,
        threads: int = 1,
        rewrites: bool = True,
    ) -> None:
        self.library = _library()
        texts = [decoder, with_past, encoder, *((names or {}).get(name, "") for name in NAMES)]
        array = (ctypes.c_char_p * len(texts))(*map(os.fsencode, texts))
        self._session = self.library.DecoderOpen(array, head_size, threads, rewrites)
        info, *findings = (
            [_text(item) for item in record]
            for record in _records(self.library.DecoderReport(self._session))
        )
        self.report = engine.Report(info[0], findings=[engine.Finding(*f) for f in findings])
        if self.report.verdict == "rejected":
            raise engine.Refused(self.report)
        self.source = ("none", "tokens", "audio_features")[int(info[1])]
        self.vocabulary_size, self.max_length, self.weight_bytes = map(int, info[2:5])
        self.cache_bytes_per_token, self.flops_per_token = int(info[5]), float(info[6])
        self.obstacle = info[7]

    def __del__(self) -> None:
        self.library.DecoderClose(self._session)

    def start(self, source: np.ndarray | None = None) -> Cache:
        cache = Cache(self)
        array = np.ascontiguousarray(0 if source is None else source)
        dtype = 0 if source is None else helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        arguments = (dtype, array.ndim, shape, array.ctypes.data, ctypes.byref(cache.handle))
        _raise_failure(self.library.DecoderStart(self._session, *arguments))
        return cache

    def step(
        self,
        sequences: Sequence[tuple[Cache, Sequence[int]]],
        wanted: Sequence[bool] | None = None,
        timeout: float = 0,
        profile: bool = False,
    ) -> np.ndarray:
        """Gives [sequences, vocabulary] logits. Rows that are not `wanted` are left unwritten."""
        logits = np.empty((len(sequences), self.vocabulary_size), np.float32)
        tokens = [(ctypes.c_int32 * len(ids))(*ids) for _, ids in sequences]
        parts = (_Part * len(sequences))()
        first_row = logits.ctypes.data
        for i, (cache, ids) in enumerate(sequences):
            count = self.vocabulary_size if wanted is None or wanted[i] else 0
            row = first_row + i * logits.strides[0]
            parts[i] = _Part(cache.handle, ctypes.addressof(tokens[i]), len(ids), row, count)
        _raise_failure(self.library.DecoderStep(self._session, parts, len(parts), timeout, profile))
        return logits

    def profile(self, sequences: Sequence[tuple[Cache, Sequence[int]]]) -> list[engine.Step]:
        """Takes a step, and gives the nodes that it ran."""
        self.step(sequences, profile=True)
        return [
            engine.Step(_text(op), _text(place), _text(output), float(seconds), float(flops), [])
            for op, place, output, seconds, flops in _records(
                self.library.DecoderProfile(self._session)
            )
        ]


def load_folder(folder: str | Path, *, merged: bool = True, **options: Any) -> Decoder:
    """The graphs of a folder as Optimum or GenAI's builder writes it."""

    def existing(name: str) -> str:
        path = Path(folder, name)
        return str(path) if path.exists() else ""

    one = existing("model.onnx") or (existing("decoder_model_merged.onnx") if merged else "")
    pair = (
        (one, "") if one else map(existing, ["decoder_model.onnx", "decoder_with_past_model.onnx"])
    )
    decoder, with_past = pair
    return Decoder(decoder, with_past, existing("encoder_model.onnx"), **options)
