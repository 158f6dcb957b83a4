"""Every page's examples run as typed, from its top to its bottom."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.manual import MARKS, PAGES, ROOT, blocks
from tests.support.server import ONNXD, Server

RUN_HERE = ("sh", "python", "console")


class Terminal:
    """Types examples beside a server, whose free loopback ports stand in for 8000 to 8002.

    The server is that of `make run`, until an example starts another.
    """

    def __init__(self, running):
        self._running = running
        self._serve("--demo")

    def _serve(self, *flags):
        self._running.close()
        server = Server(Path("model-repository"), *flags)
        self._server = self._running.enter_context(server)

    def run(self, text, shell=("bash", "-euo", "pipefail", "-c")):
        server = self._server
        for port, address in enumerate(
            [server.http_address, server.grpc_address, server.metrics_address], 8000
        ):
            text = text.replace(f"localhost:{port}", address)
        settings = {
            "PATH": f"{ONNXD.parent}:{os.environ['PATH']}",
            "ONNXD_SERVER": server.grpc_address,
            "CURL_HOME": os.getcwd(),
        }
        return subprocess.run(
            [*shell, text], env=os.environ | settings, capture_output=True, text=True
        )

    def follow(self, block):
        """Gives what the block printed, and fails unless it did as the page says."""
        if block.mark == "console":
            command, shown = re.fullmatch(r"(?s)\$ (.*?)\n(\S.*)\n", block.text).groups()
            printed = self.run(command).stdout
            assert printed.startswith(shown)
            return printed
        if block.mark == "python":
            return succeeded(self.run(block.text, (sys.executable, "-c")))
        # `serve` keeps its terminal, so it can only be a block's last command.
        commands, serves, flags = block.text.partition("onnxd serve ")
        printed = succeeded(self.run(commands))
        if serves:
            self._serve(*shlex.split(flags.replace("0.0.0.0", "127.0.0.1"), comments=True))
        return printed


def succeeded(result):
    assert result.returncode == 0, f"{result.args[-1]}\n{result.stdout}{result.stderr}"
    return result.stdout


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    """In a folder that looks like the checkout, with a reader's own repository in `models`."""
    monkeypatch.chdir(tmp_path)
    for name in ("config", "tests"):
        Path(name).symlink_to(ROOT / name)
    Path("models/mine/1").mkdir(parents=True)
    shutil.copy("config/demo/digits.onnx", "models/mine/1/model.onnx")
    Path(".curlrc").write_text('fail-with-body\nnoproxy = "*"\n')
    with contextlib.ExitStack() as running:
        yield Terminal(running)


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if blocks(page, *RUN_HERE)], ids=lambda page: page.name
)
def test_the_examples_run(page, terminal):
    for block in blocks(page, *RUN_HERE):
        terminal.follow(block)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh needs-hub")], ids=lambda page: page.name
)
def test_the_examples_that_download_a_model_run(page, terminal):
    for block in blocks(page, "sh needs-hub"):
        assert terminal.follow(block)


def test_the_readme_leads_from_training_to_a_rollback(terminal):
    printed = "".join(terminal.follow(block) for block in blocks(PAGES[0], *RUN_HERE))
    assert re.search(
        r'(?s)"seven".*version 1 of "iris".*"setosa".*\[b\'setosa\'\].*version 2 of "iris"'
        r".*\niris +1 +READY[^\n]*pinned",
        printed,
    )


@pytest.mark.parametrize(
    "text", ["curl localhost:8000/v2/models/absent", "onnxd check absent.onnx | cat\ntrue"]
)
def test_a_wrong_example_fails(text, terminal):
    assert terminal.run(text).returncode != 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_of_commands_escapes_its_test(page):
    for mark, text in blocks(page):
        assert mark in MARKS, f"tests/docs/manual.py lists the marks for:\n{text}"
        programs = set(re.findall(r"^(?:\$ )?([\w./-]+) ", text, re.MULTILINE))
        if mark == "sh make":
            assert programs == {"make"}
        elif mark in ("text", "cpp"):
            assert not programs & {"onnxd", "make", "curl", "helm", "kubectl", "docker", "python"}
