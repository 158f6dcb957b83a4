"""Language models from ONNX Runtime GenAI's model builder."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers
from huggingface_hub import snapshot_download

from tests.models import zoo
from tests.models.builders.text import PASSAGE
from tests.models.zoo import Tensors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# PyTorch goes first, because it needs a newer libstdc++ than the one that GenAI would load.
RUN_BUILDER = """
import runpy, torch, onnxruntime_genai
onnxruntime_genai.disable_telemetry_events()
runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
"""


def smollm2(path: Path, precision: str) -> list[Tensors]:
    """Its samples are a prompt, the next decoding step, and two prompts of unequal lengths."""
    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        output = Path(scratch, "output")
        command = [sys.executable, "-c", RUN_BUILDER, "--input", source]
        command += ["--output", str(output), "--cache_dir", f"{scratch}/cache"]
        command += ["--precision", precision, "--execution_provider", "cpu"]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)
        for file in output.glob("model.onnx*"):
            shutil.move(file, path.parent)

    config = transformers.AutoConfig.from_pretrained(source)
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(source)(PASSAGE).input_ids)
    head_size = config.hidden_size // config.num_attention_heads

    def prompts(*lengths: int) -> Tensors:
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        empty = np.zeros((len(lengths), config.num_key_value_heads, 0, head_size), np.float32)
        return {"input_ids": tokens[: mask.size].reshape(mask.shape), "attention_mask": mask} | {
            f"past_key_values.{layer}.{part}": empty
            for layer in range(config.num_hidden_layers)
            for part in ("key", "value")
        }

    length = 24
    outputs = zoo.run_reference(zoo.reference_session(path), prompts(length))
    del outputs["logits"]
    step = {
        "input_ids": tokens[None, length : length + 1],
        "attention_mask": np.ones((1, length + 1), np.int64),
    } | {name.replace("present", "past_key_values"): cache for name, cache in outputs.items()}
    return [prompts(length), step, prompts(9, 4)]
