"""Model folders with a task. Each builder fills its folder, and gives the oracle's answers.

The graphs have the names and dynamic axes of Optimum's exports. The oracles run in PyTorch, on the
repository's own weights.
"""

import contextlib
import importlib.metadata
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download, list_repo_files
from PIL import ExifTags, Image, ImageOps
from sentence_transformers import SentenceTransformer

from tests.models import task_samples as samples
from tests.models.builders.pytorch import Adapter, FreeAxes, export
from tests.models.task_zoo import PHOTO_FOLDER
from tests.models.zoo import Tensors

# Repositories whose onnx/model.onnx is Optimum's own export of another's weights.
PUBLISHED_GRAPHS = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
BATCH = {0: "batch_size"}
TOKENS = BATCH | {1: "sequence_length"}
PIXELS = BATCH | {1: "num_channels", 2: "height", 3: "width"}


def write_photos(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (package, place) in samples.SHIPPED_PHOTOS.items():
        source = importlib.metadata.distribution(package).locate_file(f"{place}/{name}")
        shutil.copyfile(str(source), folder / name)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    portrait = Image.open(folder / "astronaut.png").crop((40, 0, 424, 512))
    portrait.transpose(Image.Transpose.ROTATE_90).save(folder / samples.SIDEWAYS_PHOTO, exif=exif)
    Image.open(folder / "coffee.png").save(folder / samples.WEBP_PHOTO)


@contextlib.contextmanager
def _staged(repository: str, folder: Path, graph: str) -> Iterator[Path]:
    """Gives the path to write the graph to. The folder then appears whole, or not at all."""
    staging = folder.with_name(f".{folder.name}")
    shutil.rmtree(staging, ignore_errors=True)
    for name in list_repo_files(repository):
        if name.endswith((".json", ".txt", ".model")) and not name.startswith("onnx/"):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(hf_hub_download(repository, name), staging / name)
    (staging / graph).parent.mkdir(exist_ok=True)
    yield staging / graph
    staging.rename(folder)


def _export(model: Any, path: Path, sample: Tensors, axes: FreeAxes) -> None:
    """The names in `axes` that are not inputs are the outputs."""
    outputs = [name for name in axes if name not in sample]

    def call(inner: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = inner(**dict(zip(sample, inputs, strict=True)), return_dict=True)
        return tuple(result[name] for name in outputs)

    export(Adapter(model, call), path, sample, outputs, axes)


def _export_text_model(model: Any, tokenizer: Any, path: Path, outputs: FreeAxes) -> None:
    # Without padding in the sample, tracing could leave the mask out.
    encoded = tokenizer(samples.SENTENCES[:3], padding=True, return_tensors="np")
    sample = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    if model.config.model_type == "bert":
        sample["token_type_ids"] = np.zeros_like(sample["input_ids"])
    _export(model, path, sample, dict.fromkeys(sample, TOKENS) | outputs)


def embedder(repository: str, folder: Path) -> Any:
    model = SentenceTransformer(repository, device="cpu")
    if not folder.exists():
        with _staged(repository, folder, "onnx/model.onnx") as path:
            if published := PUBLISHED_GRAPHS.get(repository):
                shutil.copyfile(hf_hub_download(published, "onnx/model.onnx"), path)
            else:
                outputs = {"last_hidden_state": TOKENS}
                _export_text_model(model[0].auto_model, model.tokenizer, path, outputs)
    return {
        "embeddings": model.encode(samples.TEXTS, batch_size=1),
        "tokens": [len(ids) for ids in model.tokenizer(samples.TEXTS)["input_ids"]],
        "max_tokens": model.max_seq_length,
    }


def _text_pipeline(task: str, repository: str, folder: Path, logits: dict[int, str]) -> Any:
    pipeline = transformers.pipeline(task, repository, device="cpu")
    if not folder.exists():
        with _staged(repository, folder, "model.onnx") as path:
            _export_text_model(pipeline.model, pipeline.tokenizer, path, {"logits": logits})
    return pipeline


def reranker(repository: str, folder: Path) -> Any:
    """The logit of each document, for each query."""
    pipeline = _text_pipeline("text-classification", repository, folder, BATCH)

    def logit(query: str, text: str) -> float:
        # In a batch, the tokenizer takes an empty second text for one, and not for its absence.
        pair = pipeline.tokenizer([query], [text], truncation=True, return_tensors="pt")
        return pipeline.model(**pair).logits.item()

    return [[logit(query, text) for text in texts] for query, texts in samples.QUERIES.items()]


def text_classifier(repository: str, folder: Path) -> Any:
    pipeline = _text_pipeline("text-classification", repository, folder, BATCH)
    pairs = [{"text": first, "text_pair": second} for first, second in samples.TEXT_PAIRS]
    return {
        "texts": pipeline(samples.TEXTS, top_k=None, truncation=True),
        "pairs": pipeline(pairs, top_k=None, truncation=True),
    }


def token_classifier(repository: str, folder: Path) -> Any:
    """Every token or group of each text, "O" included, for each strategy."""
    pipeline = _text_pipeline("token-classification", repository, folder, TOKENS)
    return {
        strategy: [
            pipeline(text, aggregation_strategy=strategy, ignore_labels=[]) if text else []
            for text in samples.ENTITY_TEXTS
        ]
        for strategy in samples.AGGREGATION_STRATEGIES
    }


def _image_pipeline(task: str, repository: str) -> Any:
    processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
    return transformers.pipeline(task, repository, image_processor=processor, device="cpu")


def _pixels(height: int, width: int) -> np.ndarray:
    return np.zeros((2, 3, height, width), np.float32)


def image_classifier(repository: str, folder: Path) -> Any:
    """The five best labels of each photograph."""
    pipeline = _image_pipeline("image-classification", repository)
    if not folder.exists():
        with _staged(repository, folder, "model.onnx") as path:
            axes = {"pixel_values": PIXELS, "logits": BATCH}
            _export(pipeline.model, path, {"pixel_values": _pixels(224, 224)}, axes)
    return {name: pipeline(str(PHOTO_FOLDER / name)) for name in samples.PHOTOS}


def detector(repository: str, folder: Path) -> Any:
    """The objects above the lowest threshold."""
    pipeline = _image_pipeline("object-detection", repository)
    if not folder.exists():
        with _staged(repository, folder, "model.onnx") as path:
            sample = {
                "pixel_values": _pixels(96, 128),
                "pixel_mask": np.ones((2, 96, 128), np.int64),
            }
            axes = {"pixel_values": PIXELS, "pixel_mask": BATCH | {1: "height", 2: "width"}}
            _export(pipeline.model, path, sample, axes | {"logits": BATCH, "pred_boxes": BATCH})
    return {
        name: pipeline(str(PHOTO_FOLDER / name), threshold=min(samples.THRESHOLDS))
        for name in samples.DETECTION_PHOTOS
    }


def timm_classifier(repository: str, folder: Path) -> Any:
    """The probability of every class, for each photograph."""
    model = timm.create_model(f"hf-hub:{repository}", pretrained=True).eval()
    if not folder.exists():
        with _staged(repository, folder, "model.onnx") as path:
            sample = {"pixel_values": _pixels(224, 224)}
            export(model, path, sample, ["logits"], {"pixel_values": BATCH, "logits": BATCH})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def probabilities(name: str) -> torch.Tensor:
        image = ImageOps.exif_transpose(Image.open(PHOTO_FOLDER / name)).convert("RGB")
        return model(transform(image)[None])[0].softmax(0)

    return {name: probabilities(name) for name in samples.PHOTOS}
