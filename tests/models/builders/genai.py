"""Language models from ONNX Runtime GenAI's model builder."""

import shutil
from pathlib import Path

import numpy as np
import transformers

from tests.models import generator_zoo, zoo
from tests.models.builders.generators import download
from tests.models.builders.text import PASSAGE
from tests.models.zoo import Tensors


def smollm2(path: Path, name: str) -> list[Tensors]:
    """Its samples are a prompt, the next decoding step, and two prompts of unequal lengths."""
    generator_zoo.export([name])
    for file in generator_zoo.folder(name).glob("model.onnx*"):
        shutil.copyfile(file, path.parent / file.name)

    source = download(generator_zoo.SMOLLM2)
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
