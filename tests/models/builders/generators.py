"""Generators' folders as Optimum and GenAI's builder write them, and their oracles' answers."""

import json
import subprocess
import sys
import tempfile
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

from tests.models import generator_samples as samples
from tests.models import zoo

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
# PyTorch goes first, because it needs a newer libstdc++ than the one that GenAI would load.
RUN_BUILDER = """
import runpy, torch, onnxruntime_genai
onnxruntime_genai.disable_telemetry_events()
runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
"""
RUN_OPTIMUM = """
import functools, sys, torch
from optimum.exporters.onnx import main_export
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
main_export(sys.argv[1], sys.argv[2], task=sys.argv[3], dtype="fp32", do_validation=False)
"""


def download(repository: str) -> str:
    patterns = [*SMALL_FILES, "model.safetensors"]
    return snapshot_download(repository, allow_patterns=patterns, ignore_patterns="*/*")


def optimum(repository: str, folder: Path, task: str) -> None:
    command = [str(zoo.RIVALS_PYTHON), "-c", RUN_OPTIMUM, download(repository), str(folder), task]
    subprocess.run(command, check=True)


def genai(repository: str, folder: Path, precision: str, *options: str) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command = [sys.executable, "-c", RUN_BUILDER, "--input", download(repository)]
        command += ["--output", str(folder), "--cache_dir", scratch]
        command += ["--precision", precision, "--execution_provider", "cpu"]
        subprocess.run([*command, "--extra_options", "hf_token=false", *options], check=True)


def speak(phonemes: str, path: Path) -> None:
    """Writes a WAV file with Piper's ljspeech voice."""
    repository = "rhasspy/piper-voices"
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    config = json.loads(Path(hf_hub_download(repository, voice + ".json")).read_text())
    padded = "^_" + "_".join(phonemes) + "_$"
    ids = [number for phoneme in padded for number in config["phoneme_id_map"][phoneme]]
    no_noise = np.array([0, 1, 0], np.float32)
    inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": no_noise}
    session = zoo.reference_session(Path(hf_hub_download(repository, voice)))
    (sound,) = session.run(None, inputs)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, config["audio"]["sample_rate"], 0, "NONE", ""))
        file.writeframes((sound.ravel() / np.abs(sound).max() * 30000).astype("<i2").tobytes())


def _greedy(model: Any, tokenizer: Any, prompt: list[int]) -> dict[str, Any]:
    """`margins` has the lead of each chosen token's logit over the next best."""
    ids = torch.tensor([prompt])
    result = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=samples.NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = torch.cat(result.logits)
    tokens = result.sequences[0, -len(logits) :].tolist()
    best = logits.topk(2).values
    return {
        "prompt": prompt,
        "tokens": tokens,
        "texts": [
            tokenizer.decode(tokens[:count], skip_special_tokens=True)
            for count in range(len(tokens) + 1)
        ],
        "logprobs": logits.log_softmax(1).max(1).values.tolist(),
        "margins": (best[:, 0] - best[:, 1]).tolist(),
    }


def _likeliest_after_each_word(model: Any, tokenizer: Any, folder: Path) -> list[dict[str, Any]]:
    """The best log probability after prefixes of a text, in float32 and in GenAI's own kernels."""
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    ids = tokenizer(samples.STORY).input_ids
    exact = model(torch.tensor([ids])).logits[0].log_softmax(1)
    rival = og.Model(str(folder))
    parameters = og.GeneratorParams(rival)
    parameters.set_search_options(max_length=len(ids) + 1)
    generator = og.Generator(rival, parameters)
    found = []
    for position, token in enumerate(ids):
        generator.append_tokens([token])
        theirs = torch.from_numpy(generator.get_logits()).ravel().log_softmax(0)
        best = int(exact[position].argmax())
        found.append(
            {
                "prompt": ids[: position + 1],
                "token": tokenizer.decode(best),
                "float32": exact[position, best].item(),
                "genai": theirs[best].item(),
            }
        )
    return found


@torch.no_grad()
def answers(repository: str, folder: Path, int4: bool) -> Any:
    source = download(repository)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
    has_encoder = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(source, dtype=torch.float32)
    if int4:
        return _likeliest_after_each_word(model, tokenizer, folder)
    chats = [
        tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        for messages in (samples.CONVERSATIONS if tokenizer.chat_template else [])
    ]
    # transformers builds T5's tokenizer anew, and then drops a last space that the file keeps.
    from_file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [from_file.encode(text).ids for text in samples.PROMPTS]
    return {
        "prompts": [_greedy(model, tokenizer, ids) for ids in prompts],
        "chats": [_greedy(model, tokenizer, ids) for ids in chats],
    }
