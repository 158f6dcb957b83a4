"""The engine's Decoder, in process. One thread at a time may use one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tests.support import engine


class Cache:
    """One sequence's keys and values."""

    def __init__(self, decoder: "Decoder", handle: Any) -> None:
        self.decoder = decoder
        self.handle = handle

    @property
    def length(self) -> int:
        return int(self.handle.length())

    @property
    def bytes(self) -> int:
        return int(self.handle.bytes())

    def reserve(self, length: int) -> None:
        with engine.run_errors():
            self.handle.reserve(length)

    def truncate(self, length: int) -> None:
        self.handle.truncate(length)

    def fork(self, length: int) -> "Cache":
        with engine.run_errors():
            return Cache(self.decoder, self.handle.fork(length))

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """Takes a step alone, and gives the last token's logits."""
        return self.decoder.step([(self, tokens)])[0]


class Decoder:
    """Raises engine.Refused if the graphs are. `names` has fields of DecoderFiles::Names."""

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
        paths = map(str, (decoder, with_past, encoder))
        options = (dict(names or {}), head_size, max(threads, 1), rewrites)
        self._handle = engine.testing().Decoder.load(*paths, *options)
        verdict, findings = self._handle.report()
        self.report = engine.Report(verdict, findings=engine.read_findings(findings))
        if verdict == "rejected":
            raise engine.Refused(self.report)
        info = self._handle.info()
        self.source = ("none", "tokens", "audio_features")[info[0]]
        self.vocabulary_size, self.max_length, self.weight_bytes = info[1:4]
        self.cache_bytes_per_token, self.flops_per_token, self.obstacle = info[4:]

    def start(self, source: np.ndarray | None = None) -> Cache:
        array = None if source is None else np.ascontiguousarray(source)
        with engine.run_errors():
            return Cache(self, self._handle.start(array))

    def step(
        self,
        sequences: Sequence[tuple[Cache, Sequence[int]]],
        wanted: Sequence[bool] | None = None,
        timeout: float = 0,
        profile: bool = False,
    ) -> np.ndarray:
        """Gives [sequences, vocabulary] logits. Rows that are not `wanted` are left unwritten."""
        logits = np.empty((len(sequences), self.vocabulary_size), np.float32)
        parts = [
            (cache.handle, list(ids), logits[i] if wanted is None or wanted[i] else logits[i, :0])
            for i, (cache, ids) in enumerate(sequences)
        ]
        with engine.run_errors():
            self._steps = self._handle.step(parts, profile, engine.within(timeout))
        return logits

    def profile(self, sequences: Sequence[tuple[Cache, Sequence[int]]]) -> list[engine.Step]:
        """Takes a step, and gives the nodes that it ran."""
        self.step(sequences, profile=True)
        return [engine.Step(*step) for step in self._steps]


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
