"""Whisper's way of transcribing, in NumPy, on a tiny model's graphs in ONNX Runtime."""

import io
import wave
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tests.support import audio
from tests.support.tiny_generators.oracle import Oracle, likeliest


@dataclass
class Clip:
    file: bytes
    samples: np.ndarray


def wav(levels: np.ndarray) -> bytes:
    """From 16-bit samples at 16 kHz."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, audio.RATE, 0, "NONE", ""))
        writer.writeframes(levels.tobytes())
    return file.getvalue()


def clip(seconds: float, seed: int = 0) -> Clip:
    levels = np.round(audio.sound(seconds, seed=seed)[:, 0] * 32768).astype("<i2")
    return Clip(wav(levels), levels / 32768)


def form(file: bytes | None, **fields: object) -> tuple[bytes, dict[str, str]]:
    """The body and headers of a request for /v1/audio/transcriptions."""
    parts = [(f'name="{name}"', str(value).encode()) for name, value in fields.items()]
    parts += [] if file is None else [('name="file"; filename="a.wav"', file)]
    body = b"".join(
        f"--edge\r\nContent-Disposition: form-data; {names}\r\n\r\n".encode() + content + b"\r\n"
        for names, content in parts
    )
    return body + b"--edge--\r\n", {"Content-Type": "multipart/form-data; boundary=edge"}


@dataclass
class Transcript:
    # A code, such as "en".
    language: str
    segments: list[dict[str, Any]]
    # The first frame of each window.
    windows: list[int]

    @property
    def text(self) -> str:
        return "".join(segment["text"] for segment in self.segments).lstrip()


class SpeechOracle(Oracle):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.start_token: int = self.config["decoder_start_token_id"]
        self.zero: int = self.config["no_timestamps_token_id"] + 1

    def transcribe(
        self, samples: np.ndarray, language: str = "", prompt: str = "", timestamps: bool = False
    ) -> Transcript:
        features = audio.log_mel(samples)
        frames, duration = len(samples) // audio.HOP, len(samples) / audio.RATE
        timestamps = timestamps or frames > audio.WINDOW
        start = [self.start_token]
        if self.config["is_multilingual"]:
            language = language or self._detect(audio.window(features, 0))
            start += [self.config["lang_to_id"][f"<|{language}|>"]]
            start += [self.config["task_to_id"]["transcribe"]]
        if prompt:
            recent = self.tokenizer.encode(f" {prompt}").ids[1 - self.config["max_length"] // 2 :]
            start = [self.config["prev_sot_token_id"], *recent, *start]
        start += [] if timestamps else [self.zero - 1]

        result, first = Transcript(language or "en", [], []), 0
        while first == 0 or first < frames:
            result.windows.append(first)
            tokens = self._write(start, audio.window(features, first), timestamps)
            whole = [(0, audio.WINDOW, tokens)], audio.WINDOW
            parts, advance = self._split(tokens) if timestamps else whole
            for *times, ids in parts:
                begin, end = (min((first + time) / 100, duration) for time in times)
                if text := self.tokenizer.decode([i for i in ids if i < self.end_token]):
                    segment = {"start": begin, "end": end, "text": text, "tokens": ids}
                    result.segments.append({"id": len(result.segments)} | segment)
            first += advance
        return result

    def _detect(self, window: np.ndarray) -> str:
        names, ids = zip(*self.config["lang_to_id"].items(), strict=True)
        return names[likeliest(self.logits([self.start_token], window)[0, list(ids)])].strip("<|>")

    def _write(self, start: list[int], window: np.ndarray, timestamps: bool) -> list[int]:
        state = self.start(window)
        tokens: list[int] = []
        while len(start) + len(tokens) < self.config["max_length"]:
            logits = self.step(state, tokens[-1:] or start)[-1].astype(np.float64)
            logits[self.config["suppress_tokens"]] = -np.inf
            if not tokens:
                logits[self.config["begin_suppress_tokens"]] = -np.inf
            if timestamps:
                logits[~self._allowed(tokens, len(logits))] = -np.inf
                if np.logaddexp.reduce(logits[self.zero :]) > logits[: self.zero].max():
                    logits[: self.zero] = -np.inf
            if (token := likeliest(logits)) == self.end_token:
                break
            tokens.append(token)
        return tokens

    def _allowed(self, tokens: list[int], size: int) -> np.ndarray:
        ids = np.arange(size)
        if not tokens:
            latest = self.zero + self.config["max_initial_timestamp_index"]
            return (ids >= self.zero) & (ids <= latest)
        others, last = ids < self.zero - 1, max(tokens)
        shape = self._shape(tokens)
        if shape.endswith("wT"):
            return (others & (ids >= self.end_token)) | (ids >= last)
        return others if shape.endswith("T") else others | (ids > last)

    def _shape(self, tokens: list[int]) -> str:
        """T for each timestamp, and w for each other token."""
        return "".join("T" if token >= self.zero else "w" for token in tokens)

    def _split(self, tokens: list[int]) -> tuple[list[tuple[int, int, list[int]]], int]:
        """The segments, each with its first and last frame, and the next window's first frame."""
        shape = self._shape(tokens)
        frame = [2 * (token - self.zero) for token in tokens]
        closed = shape.endswith("wT")
        cuts = [at for at in range(1, len(shape)) if shape[at - 1 : at + 1] == "TT"]
        if not cuts:
            return [(0, frame[-1] if closed else audio.WINDOW, tokens)], audio.WINDOW
        cuts += [len(tokens)] if closed else []
        ranges = zip([0, *cuts], cuts, strict=False)
        parts = [(frame[begin], frame[end - 1], tokens[begin:end]) for begin, end in ranges]
        return parts, audio.WINDOW if closed else parts[-1][1]
