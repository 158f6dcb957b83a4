"""The clips that Whisper is given, and what it is asked about them."""

import wave
from pathlib import Path
from typing import Any

import numpy as np
from scipy.signal import resample_poly

RATE = 16000
# Each case's clip, and its fields for /v1/audio/transcriptions.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "detected": ("short", {}),
    "prompted": ("short", {"language": "en", "prompt": "At the harbour,"}),
    "segments": ("short", {"response_format": "verbose_json"}),
    "long": ("long", {"response_format": "verbose_json"}),
}


def clips(sentence: Path) -> dict[str, np.ndarray]:
    """16-bit samples at 16 kHz. The long clip says the sentence at several speeds and volumes."""
    with wave.open(str(sentence)) as file:
        rate = file.getframerate()
        spoken = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float64)
    takes = []
    for index, percent in enumerate([100, 110, 94, 104, 116, 98, 108, 90, 102]):
        take = resample_poly(spoken, RATE * percent // 100, rate) * (0.4 + 0.06 * index)
        takes.append(np.pad(take, (0, RATE * (1 + index % 3) // 2)))
    return {"short": takes[0].astype("<i2"), "long": np.concatenate(takes).astype("<i2")}
