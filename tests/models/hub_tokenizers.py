"""Fetches published tokenizers into the cache folder."""

import os
import urllib.request
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxd" / "tokenizers"
REPOSITORIES = {
    "bert": "google-bert/bert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-r": "FacebookAI/xlm-roberta-base",
    "t5": "google/flan-t5-small",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def download(repository: str, name: str) -> Path:
    path = CACHE / repository / name
    if not path.exists():
        hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
        with urllib.request.urlopen(f"{hub}/{repository}/resolve/main/{name}", timeout=60) as reply:
            content = reply.read()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(content)
        partial.rename(path)
    return path
