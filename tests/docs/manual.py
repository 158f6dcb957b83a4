"""The manual's pages, and the code blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
RECIPES = sorted((ROOT / "docs" / "recipes").glob("*.md"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *RECIPES]

# What may follow a block's opening fence, and what tests such a block.
MARKS = {
    "sh": "`make test` runs it, beside a server; a recipe starts its own, in an empty folder",
    "python": "the same",
    "console": "the same, and compares the output with what is shown after the `$ ` command",
    "text output": "the block before it must print these lines, in which `...` is any text",
    "sh install": "not run: it installs packages that the tests' environments already have",
    "sh make": "it holds only make commands, whose targets `make test` looks up",
    "sh deploy": "`make test-deploy` runs it against a Kubernetes API server",
    "sh needs-hub": "`make test-models` runs it: it downloads a model",
    "sh needs-torch": "the same, in the environment that has PyTorch",
    "python needs-torch": "the same",
    "python needs-openai": "the same, in the environment that has OpenAI's client",
    "sh needs-docker": "not run: it needs a Docker engine",
    "sh needs-cluster": "not run: it needs a cluster with nodes",
    "text": "it holds no commands",
    "cpp": "it holds no commands",
}
QUICK = ("sh", "python", "console")
DOWNLOADING = ("sh needs-hub", "sh needs-torch", "python needs-torch", "python needs-openai")

FENCED = re.compile(r"^ *(```|~~~)([^\n]*)\n(.*?)^ *\1", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    mark: str
    text: str


def blocks(page: Path, *marks: str) -> list[Block]:
    """The page's blocks in order: those with these marks or, if none is given, all."""
    found = [Block(mark, text) for _, mark, text in FENCED.findall(page.read_text())]
    return [block for block in found if not marks or block.mark in marks]


def steps(page: Path, *marks: str) -> list[Block]:
    """The page's blocks with these marks, each followed by its output if the page shows that."""
    found = blocks(page)
    return [
        block
        for before, block in zip([Block("", ""), *found], found, strict=False)
        if (before.mark if block.mark == "text output" else block.mark) in marks
    ]


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text())
