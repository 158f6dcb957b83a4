"""The manual's examples run as typed, and its links and lists are whole."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import ONNXD, Server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


@pytest.fixture
def type_in(tmp_path):
    """Runs an example beside a demo server, which has free ports in the place of 8000 and 8001."""
    for name in ("config", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    with Server(tmp_path / "model-repository", "--demo") as server:
        settings = {
            "PATH": f"{ONNXD.parent}:{os.environ['PATH']}",
            "ONNXD_SERVER": server.grpc_address,
        }

        def run(language, text):
            text = text.replace("localhost:8000", server.http_address)
            text = text.replace("localhost:8001", server.grpc_address)
            shell = [sys.executable, "-c"] if language == "python" else ["bash", "-euc"]
            return subprocess.run(
                [*shell, text],
                cwd=tmp_path,
                env=os.environ | settings,
                capture_output=True,
                text=True,
            )

        yield run


@pytest.mark.parametrize("page", ["README.md", "docs/command-line.md"])
def test_the_examples_run(page, type_in):
    examples = blocks(ROOT / page, "sh", "python")
    assert examples
    for language, text in examples:
        result = type_in(language, text)
        assert result.returncode == 0, f"{text}\n{result.stdout}{result.stderr}"
        for question, answer in [("seven.npy", "seven"), ("5.1, 3.5", "setosa")]:
            assert question not in text or answer in result.stdout


def test_the_readme_shows_what_is_really_printed(type_in):
    ((_, text),) = blocks(ROOT / "README.md", "console")
    command, _, shown = text.removeprefix("$ ").partition("\n")
    assert type_in("sh", command).stdout.startswith(shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_every_findings_code_has_an_entry_and_no_other_does():
    sources = [*(ROOT / "engine/import").glob("*.cc"), *(ROOT / "server/registry").glob("*.cc")]
    text = "".join(path.read_text() for path in [*sources, ROOT / "engine/model.cc"])
    codes = set(re.findall(r'"([a-z]+(?:-[a-z0-9]+)+)"', text))
    entries = re.findall(
        r"^\| `([a-z0-9-]+)` \| (?:error|warning)",
        (ROOT / "docs/findings.md").read_text(),
        re.MULTILINE,
    )
    assert codes == set(entries)
