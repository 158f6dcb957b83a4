"""Types a page's examples as a reader would, and compares what they print with the page."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from tests.docs.manual import Block
from tests.models.zoo import CACHE
from tests.support.server import ONNXD, Server

# The environments of the marks that need more than the tests' own has.
ENVIRONMENTS = {
    "needs-torch": CACHE.parent / "venv-models",
    "needs-openai": CACHE.parent / "venv-clients",
}


def shows(printed: str, shown: str) -> bool:
    """In `shown`, a line of `...` stands for any lines, and `...` within a line for any text."""
    lines = [
        r"(?s:.*?)" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in shown.splitlines()
    ]
    return bool(re.search("(?m)^" + "".join(lines), printed + "\n"))


class Terminal:
    """A shell in the current folder. Its server's free loopback ports stand in for 8000 to 8002."""

    def __init__(self, running: contextlib.ExitStack) -> None:
        self._running = running
        self._exports = ""
        self._typed = self._printed = ""
        self.server: Server | None = None
        self.variables: dict[str, str] = {}
        Path(".curlrc").write_text('fail-with-body\nnoproxy = "*"\n')

    def serve(self, *flags: str) -> None:
        self._running.close()
        self.server = self._running.enter_context(Server(Path("model-repository"), *flags))

    def run(self, text: str, mark: str = "sh") -> subprocess.CompletedProcess[str]:
        language, _, need = mark.partition(" ")
        variables = os.environ | self.variables
        variables |= {"CURL_HOME": os.getcwd(), "no_proxy": "127.0.0.1"}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
        programs = Path(sys.executable).parent
        if need in ENVIRONMENTS:
            programs = ENVIRONMENTS[need] / "bin"
        if need == "needs-torch":
            # conda-forge's PyTorch needs a newer libstdc++ than the one that GenAI would load.
            variables["LD_PRELOAD"] = str(ENVIRONMENTS[need] / "lib" / "libstdc++.so.6")
        variables["PATH"] = f"{ONNXD.parent}:{programs}:{variables['PATH']}"
        variables["PYTHONPATH"] = str(ONNXD.parents[1] / "python")
        # Without a server of its own, an example must fail rather than reach the developer's.
        addresses = ["127.0.0.1:0"] * 3
        if server := self.server:
            addresses = [server.http_address, server.grpc_address, server.metrics_address]
        variables["ONNXD_SERVER"] = addresses[1]
        for port, address in enumerate(addresses, 8000):
            text = text.replace(f"localhost:{port}", address)
        if language == "python":
            command = [str(programs / "python"), "-c", text]
        else:
            command = ["bash", "-euo", "pipefail", "-c", self._exports + text]
            self._exports += "".join(re.findall(r"^export .*\n", text, re.MULTILINE))
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    def follow(self, blocks: Iterable[Block]) -> None:
        """Fails unless each block does as the page says."""
        for mark, text in blocks:
            if mark == "text output":
                if self._typed.startswith("onnxd models"):
                    self._repeat_until_shown(text)
                self._expect(text)
            elif mark == "console":
                command, shown = re.split(r"\n(?=\S)", text.removeprefix("$ "), maxsplit=1)
                self._printed = self.run(command).stdout
                self._expect(shown)
            else:
                self._type(text, mark)

    def _type(self, text: str, mark: str) -> None:
        # `serve` keeps its terminal, so it can only be a block's last command.
        commands, *flags = re.split(r"(?m)^onnxd serve\b", text)
        result = self.run(commands, mark)
        assert result.returncode == 0, f"{commands}\n{result.stdout}{result.stderr}"
        self._typed, self._printed = commands, result.stdout
        if flags:
            self.serve(*shlex.split(flags[0].replace("0.0.0.0", "127.0.0.1"), comments=True))

    def _repeat_until_shown(self, shown: str) -> None:
        """A shadow's counts lag behind the replies, by less than a reader takes to type."""
        deadline = time.monotonic() + 60
        while not shows(self._printed, shown) and time.monotonic() < deadline:
            self._type(self._typed, "sh")

    def _expect(self, shown: str) -> None:
        assert shows(self._printed, shown), f"The page shows:\n{shown}\nBut got:\n{self._printed}"
