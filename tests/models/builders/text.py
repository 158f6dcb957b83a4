"""Language models."""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

from tests.models.builders.pytorch import Adapter, FreeAxes, export, seed_like_trained
from tests.models.zoo import Tensors

PASSAGE = (
    "The ferry left the harbour an hour late, because fog had settled over the strait during the "
    "night. Most of the passengers stayed inside and drank coffee, while a few stood at the rail "
    "and watched the gulls. By noon the sky had cleared, and the island lay green and sharp ahead. "
) * 4
BERT_TOKENIZER = "distilbert/distilbert-base-uncased"


def _tokens(tokenizer: str) -> np.ndarray:
    return np.array(transformers.AutoTokenizer.from_pretrained(tokenizer)(PASSAGE).input_ids)


def _bert_samples(*names: str) -> list[Tensors]:
    """One text of 16, 128 and 5 tokens, and a padded batch of three."""
    tokens = _tokens(BERT_TOKENIZER)
    samples = []
    for lengths in [(16,), (128,), (5,), (37, 20, 9)]:
        mask = (np.arange(lengths[0]) < np.array(lengths)[:, None]).astype(np.int64)
        ids = tokens[: mask.size].reshape(mask.shape) * mask
        sample = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        samples.append({name: sample[name] for name in ("input_ids", "attention_mask", *names)})
    return samples


def _free_sequences(*names: str) -> FreeAxes:
    return {name: {0: "batch", 1: "sequence"} for name in names}


def minilm(path: Path) -> list[Tensors]:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return _bert_samples("token_type_ids")


def half_minilm(path: Path, exporter: str) -> list[Tensors]:
    # From SDPA in float16, the TorchScript exporter writes a graph whose types do not fit.
    attention = "eager" if exporter == "script" else "sdpa"
    model = transformers.AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", attn_implementation=attention
    ).half()
    module = Adapter(model, lambda inner, ids, mask, types: inner(ids, mask, types)[0])
    samples = _bert_samples("token_type_ids")
    export(module, path, samples[-1], ["hidden"], _free_sequences(*samples[-1], "hidden"), exporter)
    return samples


def small_bert(path: Path) -> list[Tensors]:
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    model = seed_like_trained(transformers.BertModel(config))
    module = Adapter(model, lambda inner, ids, mask, types: inner(ids, mask, types)[:2])
    samples = _bert_samples("token_type_ids")
    axes = _free_sequences(*samples[-1], "hidden") | {"pooled": {0: "batch"}}
    export(module, path, samples[-1], ["hidden", "pooled"], axes)
    return samples


def distilbert(path: Path, exporter: str) -> list[Tensors]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    module = Adapter(model, lambda inner, ids, mask: inner(ids, mask).logits)
    samples = _bert_samples()
    axes = _free_sequences(*samples[-1]) | {"logits": {0: "batch"}}
    export(module, path, samples[-1], ["logits"], axes, exporter)
    return samples


def distilgpt2(path: Path) -> list[Tensors]:
    """Sample 0 is a decoding step after 32 tokens, and sample 1 a prompt with an empty cache."""
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    entries = [f"{n}.{part}" for n in range(model.config.n_layer) for part in ("key", "value")]
    past = [f"past_key_values.{entry}" for entry in entries]
    present = [f"present.{entry}" for entry in entries]

    def step(inner: nn.Module, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *cached = inputs
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(cached[::2], cached[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = inner(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)[0]
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    module = Adapter(model, step).eval()
    tokens = _tokens(name)[None]

    def sample(start: int, stop: int) -> Tensors:
        cache = [np.zeros((1, model.config.n_head, 0, 64), np.float32)] * len(past)
        if start > 0:
            outputs = module(*map(torch.from_numpy, sample(0, start).values()))
            cache = [tensor.contiguous().numpy() for tensor in outputs[1:]]
        return {
            "input_ids": tokens[:, start:stop],
            "attention_mask": np.ones((1, stop), np.int64),
            "position_ids": np.arange(start, stop)[None],
        } | dict(zip(past, cache, strict=True))

    axes = _free_sequences("input_ids", "position_ids", "logits")
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {entry: {0: "batch", 2: "past"} for entry in past}
    axes |= {entry: {0: "batch", 2: "total"} for entry in present}
    export(module, path, sample(5, 8), ["logits", *present], axes)
    return [sample(32, 33), sample(0, 8)]


def lstm(path: Path) -> list[Tensors]:
    parts = nn.ModuleList([nn.LSTM(128, 256, num_layers=2, batch_first=True), nn.Linear(256, 10)])
    module = Adapter(parts, lambda inner, steps: inner[1](inner[0](steps)[0]))
    samples = [{"input": torch.randn(*shape, 128).numpy()} for shape in [(1, 100), (4, 23)]]
    export(module, path, samples[0], ["logits"], _free_sequences("input", "logits"))
    return samples
