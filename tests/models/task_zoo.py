"""The cache of model folders with a task, and of their oracles' answers. Reading needs no exporter.

    python -m tests.models.task_zoo [NAME...]    builds what is missing, in the models environment

A folder has its repository's own small files and a graph, and no onnxd.json. The answers are for
the samples of task_samples.py, and are worked out again when that file changes.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from tests.models import task_samples, zoo

CACHE = zoo.CACHE / "tasks"
PHOTO_FOLDER = CACHE / "photos"

EMBEDDERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "e5": "intfloat/e5-small-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
# Each model's repository, and its function in builders/tasks.py.
MODELS = {name: (repository, "embedder") for name, repository in EMBEDDERS.items()} | {
    "ms-marco": ("cross-encoder/ms-marco-MiniLM-L6-v2", "reranker"),
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text_classifier"),
    "ner": ("dslim/bert-base-NER", "token_classifier"),
    "resnet50": ("microsoft/resnet-50", "image_classifier"),
    "vit": ("google/vit-base-patch16-224", "image_classifier"),
    "detr": ("facebook/detr-resnet-50", "detector"),
    "timm-resnet18": ("timm/resnet18.a1_in1k", "timm_classifier"),
}


def folder(name: str) -> Path:
    return CACHE / name


def photo(name: str) -> bytes:
    return (PHOTO_FOLDER / name).read_bytes()


def answers(name: str) -> Any:
    return json.loads(_answers_path(name).read_text())


def _answers_path(name: str) -> Path:
    samples = hashlib.sha256(Path(task_samples.__file__).read_bytes()).hexdigest()[:12]
    return CACHE / f"{name}.{samples}.json"


def ensure(names: list[str]) -> None:
    """Builds them all in this process, since the imports take longer than most models."""
    missing = [
        name for name in names if not (folder(name).exists() and _answers_path(name).exists())
    ]
    if not missing:
        return
    from tests.models.builders import tasks

    tasks.write_photos(PHOTO_FOLDER)
    for name in missing:
        repository, function = MODELS[name]
        print(f"Building {name}: {repository}", flush=True)
        found = getattr(tasks, function)(repository, folder(name))
        partial = CACHE / f".{name}.json"
        partial.write_text(json.dumps(found, default=lambda array: array.tolist()))
        partial.rename(_answers_path(name))


if __name__ == "__main__":
    ensure(sys.argv[1:] or list(MODELS))
