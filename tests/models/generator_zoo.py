"""The cache of exported generators, and of transformers' answers. Reading needs no exporter.

    python -m tests.models.generator_zoo [NAME...]    builds what is missing

Run it in the models environment. Optimum needs older libraries, and runs in the rivals' one.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from tests.models import generator_samples, speech_samples, zoo

CACHE = zoo.CACHE / "generators"
SPEECH = CACHE / "speech.wav"

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
# Each model's repository, its exporter in builders/generators.py, and that one's argument.
MODELS = {
    "smollm2": (SMOLLM2, "optimum", "text-generation-with-past"),
    "smollm2-genai": (SMOLLM2, "genai", "fp32"),
    "smollm2-int4": (SMOLLM2, "genai", "int4"),
    "distilgpt2": ("distilbert/distilgpt2", "optimum", "text-generation-with-past"),
    "flan-t5-small": ("google/flan-t5-small", "optimum", "text2text-generation-with-past"),
    "whisper-tiny": (WHISPER, "optimum", "automatic-speech-recognition-with-past"),
}


def folder(name: str) -> Path:
    return CACHE / name


def answers(name: str) -> Any:
    return json.loads(_answers_path(name).read_text())


def _answers_path(name: str) -> Path:
    module = speech_samples if MODELS[name][0] == WHISPER else generator_samples
    samples = hashlib.sha256(Path(str(module.__file__)).read_bytes()).hexdigest()[:12]
    return CACHE / f"{name}.{samples}.json"


def export(names: list[str]) -> None:
    from tests.models.builders import generators

    CACHE.mkdir(parents=True, exist_ok=True)
    for name in names:
        if folder(name).exists():
            continue
        repository, exporter, argument = MODELS[name]
        print(f"Building {name}: {repository}", flush=True)
        staging = CACHE / f".{name}"
        shutil.rmtree(staging, ignore_errors=True)
        getattr(generators, exporter)(repository, staging, argument)
        staging.rename(folder(name))
    if not SPEECH.exists():
        generators.speak(generator_samples.SPOKEN_PHONEMES, SPEECH)


def ensure(names: list[str]) -> None:
    from tests.models.builders import generators, transcripts

    export(names)
    for name in names:
        if _answers_path(name).exists():
            continue
        repository = MODELS[name][0]
        if repository == WHISPER:
            found = transcripts.answers(repository, SPEECH)
        else:
            found = generators.answers(repository, folder(name), int4=name.endswith("int4"))
        _answers_path(name).write_text(json.dumps(found))


if __name__ == "__main__":
    ensure(sys.argv[1:] or list(MODELS))
