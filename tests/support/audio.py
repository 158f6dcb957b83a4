"""The audio processors, in process, the files that their tests need, and Whisper's features."""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tests.support import engine

RATE, HOP, WINDOW = 16000, 160, 3000
# libsndfile's format and subtype.
KINDS = {
    "wav": ("WAV", "PCM_16"),
    "wav-8": ("WAV", "PCM_U8"),
    "wav-24": ("WAVEX", "PCM_24"),
    "wav-float": ("WAV", "FLOAT"),
    "wav-ulaw": ("WAV", "ULAW"),
    "wav-adpcm": ("WAV", "MS_ADPCM"),
    "rf64": ("RF64", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "vorbis": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
}


class AudioError(Exception):
    """Its text is the status code's name and then the message."""


def sound(seconds: float, rate: int = RATE, channels: int = 1, seed: int = 0) -> np.ndarray:
    """Gliding tones that swell and fade: [samples,channels]. All rates sample the same signal."""
    random = np.random.default_rng(seed)
    t = np.arange(round(seconds * rate))[:, None] / rate
    signal = np.zeros((len(t), channels))
    for pitch in 150, 700, 2500:
        glide, swell = random.uniform(0.3, 2, (2, channels))
        phase = 2 * np.pi * pitch * (t + 0.03 * np.sin(2 * np.pi * glide * t) / glide)
        signal += 0.2 * np.sin(phase) * np.sin(np.pi * swell * t) ** 2
    return signal.astype(np.float32)


def save(samples: np.ndarray, rate: int = RATE, kind: str = "wav-float") -> bytes:
    import soundfile  # The clients' tests use this module, and their environment lacks it.

    file = io.BytesIO()
    container, subtype = KINDS[kind]
    soundfile.write(file, samples, rate, subtype, format=container)
    return file.getvalue()


def mel_filters(bands: int) -> np.ndarray:
    """[bins,bands], on Slaney's scale, each of unit area."""
    mels = np.linspace(0, 15 + np.log(8) / (np.log(6.4) / 27), bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * np.log(6.4) / 27))
    hertz = np.fft.rfftfreq(400, 1 / RATE)
    feet = (edges[band : band + 3] for band in range(bands))
    return np.stack([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in feet], axis=1)


def log_mel(samples: np.ndarray, bands: int = 80) -> np.ndarray:
    """Whisper's features of the whole audio, by their definition: [bands,frames]."""
    padded = np.pad(samples.ravel().astype(np.float64), (0, max(0, WINDOW * HOP - samples.size)))
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(padded, 200, "reflect"), 400)[::HOP]
    power = np.abs(np.fft.rfft(frames[:-1] * np.hanning(401)[:-1])) ** 2
    logs = np.log10(np.maximum(power @ mel_filters(bands), 1e-10))
    return ((np.maximum(logs, logs.max() - 8) + 4) / 4).T.astype(np.float32)


def window(features: np.ndarray, first: int) -> np.ndarray:
    part = features[:, first : first + WINDOW]
    return np.pad(part, [(0, 0), (0, WINDOW - part.shape[1])])


def _call(
    file: bytes,
    firsts: Sequence[int],
    config: Mapping[str, Any] | None = None,
    max_seconds: int = 7200,
    memory_budget: int = 1 << 30,
    seconds: float = 600,
) -> list[np.ndarray]:
    limits = (max_seconds, memory_budget, seconds)
    error, kept, arrays = engine.media().decode_audio(
        json.dumps(config or {}), file, firsts, *limits
    )
    assert kept == 0, "memory stayed counted against the budget"
    if error:
        raise AudioError(error)
    return [np.frombuffer(array, np.float32) for array in arrays]


def decode(file: bytes, **options: Any) -> np.ndarray:
    """onnxd's mono samples."""
    return np.concatenate(_call(file, [], **options))


def features(file: bytes, firsts: Sequence[int] = (0,), **options: Any) -> list[np.ndarray]:
    """onnxd's windows [bands,frames] from each of these frames."""
    return [array.reshape(-1, WINDOW) for array in _call(file, firsts, **options)]
