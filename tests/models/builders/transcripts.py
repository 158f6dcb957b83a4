"""transformers' greedy transcripts of the speech samples."""

from pathlib import Path
from typing import Any

import torch
import transformers

from tests.models import speech_samples as samples
from tests.models.builders.generators import download


@torch.no_grad()
def answers(repository: str, sentence: Path) -> dict[str, list[dict[str, Any]]]:
    """The segments of each case."""
    source = download(repository)
    processor: Any = transformers.WhisperProcessor.from_pretrained(source)
    model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    clips = samples.clips(sentence)
    found = {}
    for name, (clip, fields) in samples.CASES.items():
        whole = {"truncation": False, "padding": "longest"} if clip == "long" else {}
        features = processor(
            clips[clip] / 32768, sampling_rate=samples.RATE, return_tensors="pt", **whole
        )
        prompt = fields.get("prompt")
        (segments,) = model.generate(
            features.input_features,
            language=fields.get("language"),
            prompt_ids=processor.get_prompt_ids(prompt, return_tensors="pt") if prompt else None,
            return_timestamps="response_format" in fields,
            return_segments=True,
        )["segments"]
        found[name] = [
            {
                "start": float(segment["start"]),
                "end": float(segment["end"]),
                "text": processor.decode(segment["tokens"], skip_special_tokens=True),
            }
            for segment in segments
        ]
    return found
