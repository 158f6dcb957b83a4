"""Every page's examples run as typed, from its top to its bottom."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest

from tests.docs.manual import DOWNLOADING, MARKS, PAGES, QUICK, RECIPES, ROOT, Block, blocks, steps
from tests.docs.terminal import Terminal


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    """In an empty folder, with no server."""
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as running:
        yield Terminal(running)


@pytest.fixture
def checkout(terminal):
    """In a folder like the checkout, beside `make run`, with a reader's repository in `models`."""
    for name in ("config", "tests"):
        Path(name).symlink_to(ROOT / name)
    Path("models/mine/1").mkdir(parents=True)
    shutil.copy("config/demo/digits.onnx", "models/mine/1/model.onnx")
    terminal.serve("--demo")
    return terminal


def reference_pages(*marks):
    pages = [page for page in PAGES if page not in RECIPES and blocks(page, *marks)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@reference_pages(*QUICK)
def test_the_examples_run(page, checkout):
    checkout.follow(steps(page, *QUICK))


@pytest.mark.slow
@reference_pages(*DOWNLOADING)
def test_the_examples_that_download_a_model_run(page, checkout):
    checkout.follow(steps(page, *DOWNLOADING))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=[pytest.mark.slow] * bool(blocks(page, *DOWNLOADING))
        )
        for page in RECIPES
        # tests/deploy follows those that need Kubernetes.
        if not blocks(page, "sh deploy")
    ],
)
def test_a_recipe_works_from_an_empty_folder(page, terminal):
    terminal.follow(steps(page, *QUICK, *DOWNLOADING))


@pytest.mark.parametrize(
    "text", ["curl localhost:8000/v2/models/absent", "onnxd check absent.onnx | cat\ntrue"]
)
def test_a_wrong_example_fails(text, checkout):
    assert checkout.run(text).returncode != 0


@pytest.mark.parametrize("shown", ["one\n", "two\n", "three\none two\n", "one...three\n"])
def test_wrongly_shown_output_fails(shown, terminal):
    terminal.follow(
        [Block("sh", "echo one two; echo three"), Block("text output", "one...\n...\n")]
    )
    with pytest.raises(AssertionError, match="The page shows"):
        terminal.follow([Block("text output", shown)])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_of_commands_escapes_its_test(page):
    for mark, text in blocks(page):
        assert mark in MARKS, f"tests/docs/manual.py lists the marks for:\n{text}"
        programs = set(re.findall(r"^(?:\$ )?([\w./-]+) ", text, re.MULTILINE))
        if mark == "sh make":
            assert programs == {"make"}
        elif mark == "sh install":
            assert programs <= {"make", "pip"}
        elif mark in ("text", "cpp"):
            assert not programs & {"onnxd", "make", "curl", "helm", "kubectl", "docker", "python"}
