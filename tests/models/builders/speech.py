"""Speech recognition, synthesis and detection."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.models.builders.pytorch import Adapter, export, free_batch
from tests.models.zoo import Tensors

WHISPER = "openai/whisper-tiny"
RATE = 16000


def _vowel(samples: int) -> np.ndarray:
    """A buzz with a wavering pitch, which is near enough to a voice to excite these models."""
    time = np.arange(samples) / RATE
    phase = 2 * np.pi * 140 * time + 6 * np.sin(2 * np.pi * 3 * time)
    wave = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    return (0.2 * wave + np.random.default_rng(0).normal(0, 0.01, samples)).astype(np.float32)


def _whisper_features() -> np.ndarray:
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    return extractor(_vowel(5 * RATE), sampling_rate=RATE, return_tensors="np").input_features


def whisper_encoder(path: Path) -> list[Tensors]:
    encoder = transformers.WhisperModel.from_pretrained(WHISPER).encoder
    sample = {"input_features": _whisper_features()}
    module = Adapter(encoder, lambda inner, features: inner(features)[0])
    export(module, path, sample, ["hidden"], free_batch("input_features", "hidden"))
    return [sample]


def whisper_decoder(path: Path) -> list[Tensors]:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    hidden = model.model.encoder(torch.from_numpy(_whisper_features()))[0].contiguous().numpy()
    ids = transformers.AutoTokenizer.from_pretrained(WHISPER)(" The ferry left late.").input_ids
    samples = [
        {"input_ids": np.array([ids[:length]]), "encoder_hidden_states": hidden}
        for length in (len(ids), 1)
    ]
    module = Adapter(
        model,
        lambda inner, ids, encoded: inner(
            decoder_input_ids=ids,
            decoder_attention_mask=torch.ones_like(ids),
            encoder_outputs=(encoded,),
            use_cache=False,
        )[0],
    )
    axes = {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "logits")}
    export(module, path, samples[0], ["logits"], axes | free_batch("encoder_hidden_states"))
    return samples


def piper(path: Path) -> list[Tensors]:
    repository, voice = (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    )
    shutil.copyfile(hf_hub_download(repository, voice), path)
    config = json.loads(Path(hf_hub_download(repository, voice + ".json")).read_text())
    phonemes = "^_" + "_".join("ðə fˈɛɹi lˈɛft lˈeɪt.") + "_$"
    ids = [number for phoneme in phonemes for number in config["phoneme_id_map"][phoneme]]
    no_noise = np.array([0, 1, 0], np.float32)
    return [{"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": no_noise}]


def silero(path: Path) -> list[Tensors]:
    """One sample for each of the two rates, which take different branches of the graph."""
    package = importlib.metadata.distribution("silero-vad")
    shutil.copyfile(str(package.locate_file("silero_vad/data/silero_vad.onnx")), path)
    return [
        {
            "input": _vowel(batch * window).reshape(batch, window),
            "state": np.zeros((2, batch, 128), np.float32),
            "sr": np.array(rate),
        }
        for batch, window, rate in [(1, 576, RATE), (3, 288, RATE // 2)]
    ]
