"""The manual's links, lists, flags and make targets are whole."""

import re
import subprocess

import pytest

from tests.docs.manual import PAGES, ROOT, blocks, prose
from tests.support.server import ONNXD


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def code_in(page):
    """The lines of its blocks, and the spans of code in its prose."""
    lines = [line for block in blocks(page) for line in block.text.splitlines()]
    return lines + [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_make_target_exists(page):
    targets = re.findall(r"^([a-z-]+):.*## ", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for code in code_in(page):
        if named := re.match(r"make((?: [a-z-]+)+)", code):
            assert set(named[1].split()) <= set(targets), code


def test_every_flag_is_one_that_the_program_has():
    def help_of(*subcommand):
        return subprocess.check_output([ONNXD, *subcommand, "--help"], text=True)

    flag = re.compile(r"(?<![\w-])--[\w-]+")
    subcommands = re.findall(r"^  ([a-z]+)  ", help_of(), re.MULTILINE)
    known = {name: set(flag.findall(help_of(name))) for name in subcommands}
    # `--write` is the benchmark's.
    any_known = {"--help", "--write"}.union(*known.values())
    for page in PAGES:
        for code in code_in(page):
            first = code.removeprefix("$ ").removeprefix("onnxd ").partition(" ")[0]
            if first in known or first.startswith("--"):
                assert set(flag.findall(code)) <= known.get(first, any_known), (page.name, code)


def test_every_findings_code_has_an_entry_and_no_other_does():
    folders = ["engine/import", "server/store", "server/config", "server/servables"]
    folders += ["engine/generation", "server/lifecycle"]
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.cc")]
    sources.append(ROOT / "engine/generation/signature.h")
    sources.append(ROOT / "server/servables/task/task_folder.h")
    text = "".join(path.read_text() for path in [*sources, ROOT / "engine/model.cc"])
    codes = set(re.findall(r'"([a-z]+(?:-[a-z0-9]+)+)"', text))
    codes -= {f"{kind}-classification" for kind in ("text", "token", "image")}
    codes -= {"object-detection"}
    # Values of "model_type" in a model's config.json.
    codes -= {"xlm-roberta", "xlm-roberta-xl"}
    entries = re.findall(
        r"^\| `([a-z0-9-]+)` \| (?:error|warning)",
        (ROOT / "docs/findings.md").read_text(),
        re.MULTILINE,
    )
    assert codes == set(entries)
