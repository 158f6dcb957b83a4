"""`onnxd completion`, typed into real shells. zsh and fish come with `make test-deploy`."""

import os
import pty
import re
import select
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.server import ONNXD

DEMO = Path(__file__).parents[2] / "config" / "demo" / "digits.onnx"

# How to start each shell, and what sets it up. Ctrl-T then prints the line so far, and clears it.
SHELLS = {
    "bash": (
        ["bash", "--norc", "--noprofile", "-i"],
        """eval "$(onnxd completion bash)"
        show() { printf '<%s>\\n' "<$READLINE_LINE>"; READLINE_LINE=; }
        bind -x '"\\C-t": show'""",
    ),
    "zsh": (
        ["zsh", "-f", "-i"],
        """autoload -U compinit; compinit -D -u
        eval "$(onnxd completion zsh)"
        show() { printf '<%s>\\n' "<$BUFFER>"; BUFFER=; }
        zle -N show; bindkey -e; bindkey '^T' show""",
    ),
    "fish": (
        ["fish", "--no-config", "-i"],
        """onnxd completion fish | source
        function show; printf '<%s>\\n' "<$(commandline)>"; commandline ''; end
        bind \\ct show""",
    ),
}


class Terminal:
    def __init__(self, shell, folder, server_address):
        command, setup = SHELLS[shell]
        (folder / ".setup").write_text(f"{setup}\necho '<<ready>>'\n")
        variables = {"PATH": f"{ONNXD.parent}:{os.environ['PATH']}", "HOME": str(folder)}
        variables |= {"TERM": "dumb", "ONNXD_SERVER": server_address}
        self.keys, screen = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            cwd=folder,
            env=variables,
            **dict.fromkeys(["stdin", "stdout", "stderr"], screen),
        )
        os.close(screen)
        assert self.press("source ./.setup\n") == "ready"

    def press(self, keys):
        """Gives what the shell next prints between << and >>."""
        os.write(self.keys, keys.encode())
        shown = b""
        while not (found := re.search(rb"<<(.*)>>", shown)):
            assert select.select([self.keys], [], [], 60)[0], shown
            shown += os.read(self.keys, 4096)
        return found[1].decode()

    def after_tab(self, line):
        return self.press(f"{line}\t\x14").rstrip()

    def close(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        os.close(self.keys)


@pytest.fixture(scope="module")
def absent_server():
    """An address that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(
    scope="module",
    params=["bash", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zsh", "fish"))],
)
def terminal(request, tmp_path_factory, absent_server):
    folder = tmp_path_factory.mktemp("home")
    (folder / "store").mkdir()
    for name in ("story.onnx", "two words.onnx"):
        (folder / name).touch()
    terminal = Terminal(request.param, folder, absent_server)
    yield terminal
    terminal.close()


# Tab is pressed at the bar, and should add what follows it.
@pytest.mark.parametrize(
    "case",
    [
        "onnxd ro|llback",
        "onnxd --v|ersion",
        "onnxd serve --model-con|",
        "onnxd serve --demo --keep|-versions",
        "onnxd serve --log-level w|arning",
        "onnxd serve --log-level=w|arning",
        "onnxd serve --allow-http=f|alse",
        "onnxd serve --model-repository sto|re/",
        "onnxd serve --model-repository=sto|re/",
        "onnxd serve --config story|.onnx",
        "onnxd serve --config=story|.onnx",
        "onnxd serve --threads story|",
        "onnxd check --json tw|o\\ words.onnx",
        "onnxd check --precision bf16 story|.onnx",
        "onnxd check story.onnx story|",
        "onnxd infer digits a.npy story|.onnx",
        "onnxd infer story|",
        "onnxd pull story|",
        "onnxd completion z|sh",
        "onnxd nothing story|",
    ],
)
def test_tab_completes(terminal, case):
    assert terminal.after_tab(case.partition("|")[0]) == case.replace("|", "")


def test_tab_completes_the_models_of_the_server_on_the_line(terminal, server):
    server.upload("digits", DEMO)
    for line in ("infer --server {} dig", "delete --server={} dig", "pull --server {} --name dig"):
        typed = f"onnxd {line.format(server.grpc_address)}"
        assert terminal.after_tab(typed) == f"{typed}its"


def offered(server_address, *words, **variables):
    command = [ONNXD, "__complete", *words]
    variables["ONNXD_SERVER"] = server_address
    kind, *lines = subprocess.check_output(command, env=variables, text=True).splitlines()
    assert kind == "words"
    return {line.partition("\t")[0] for line in lines}


def test_every_subcommand_and_flag_of_the_help_is_offered(absent_server):
    def help_of(*subcommand):
        return subprocess.check_output([ONNXD, *subcommand, "--help"], text=True)

    subcommands = set(re.findall(r"^  ([a-z]+)  ", help_of(), re.MULTILINE))
    assert {"serve", "completion"} < subcommands == offered(absent_server, "")
    for name in subcommands:
        flags = re.findall(r"^  (?:-\w,|  ) (--[\w-]+)", help_of(name), re.MULTILINE)
        assert offered(absent_server, name, "-") == set(flags)


def test_models_are_listed_with_the_token_of_the_command(start, tmp_path):
    token = tmp_path / "token"
    token.write_text("s" * 20)
    address = start("--demo", f"--admin-token-file={token}").grpc_address
    assert offered(address, "models", "") == set()
    assert offered(address, "models", "", ONNXD_ADMIN_TOKEN="s" * 20) == {"digits"}
    assert offered(address, "models", "--token-file", token, "") == {"digits"}
    assert offered(address, "tensors", "model.onnx", "", ONNXD_ADMIN_TOKEN="s" * 20) == set()


def test_a_server_that_never_answers_does_not_hang_the_shell():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert offered(f"127.0.0.1:{silent.getsockname()[1]}", "infer", "") == set()
