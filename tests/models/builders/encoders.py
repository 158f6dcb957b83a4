"""Writes small seeded encoders of each family, from both of PyTorch's exporters, to a folder."""

import sys
from pathlib import Path

import numpy as np
import transformers
from onnxruntime.transformers.optimizer import optimize_model

from tests.models.builders.pytorch import Adapter, export, seed_like_trained

WIDTH, HEADS = 32, 4
SIZES = {
    "vocab_size": 100,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "intermediate_size": 64,
    "initializer_range": 0.2,
}


def write(family: str, exporter: str, folder: Path) -> None:
    sizes = SIZES | ({"hidden_dim": 64} if family == "distilbert" else {})
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = seed_like_trained(transformers.AutoModel.from_config(config))
    module = Adapter(model, lambda inner, ids, mask: inner(ids, mask)[0])
    mask = (np.arange(9) < np.array([[9], [4]])).astype(np.int64)
    sample = {"input_ids": 5 * mask, "attention_mask": mask}
    axes = {name: {0: "batch", 1: "sequence"} for name in (*sample, "hidden")}
    path = folder / f"{family}-{exporter}.onnx"
    export(module, path, sample, ["hidden"], axes, exporter, external_data=False)
    optimized = optimize_model(str(path), "bert", HEADS, WIDTH)
    optimized.save_model_to_file(str(folder / f"{family}-{exporter}-optimized.onnx"))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        for kind in ("script", "dynamo"):
            write(name, kind, Path(sys.argv[1]))
