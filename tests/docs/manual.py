"""The manual's pages, and the code blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# What may follow a block's opening fence, and what tests such a block.
MARKS = {
    "sh": "`make test` runs it, beside a server",
    "python": "the same",
    "console": "the same, and compares the output with what is shown after the `$ ` command",
    "sh make": "it holds only make commands, whose targets `make test` looks up",
    "sh deploy": "`make test-deploy` runs it against a Kubernetes API server",
    "sh needs-hub": "`make test-models` runs it: it downloads a model",
    "sh needs-docker": "not run: it needs a Docker engine",
    "sh needs-cluster": "not run: it needs a cluster with KServe",
    "text": "it holds no commands",
    "cpp": "it holds no commands",
}

FENCED = re.compile(r"^ *(```|~~~)([^\n]*)\n(.*?)^ *\1", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    mark: str
    text: str


def blocks(page: Path, *marks: str) -> list[Block]:
    """The page's blocks in order: those with these marks or, if none is given, all."""
    found = [Block(mark, text) for _, mark, text in FENCED.findall(page.read_text())]
    return [block for block in found if not marks or block.mark in marks]


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text())
