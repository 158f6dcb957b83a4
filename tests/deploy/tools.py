"""Running the deployment tools, which `make test-deploy` installs and puts on PATH."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from tests.support.server import NO_PROXY, Server

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm" / "onnxd"
FULL_VALUES = Path(__file__).parent / "full-values.yaml"
DEMO = ROOT / "config" / "demo"
ANY_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]


def run(*command: str | Path, **options: Any) -> str:
    """The command's output. A failure raises with what it printed."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode != 0:
        raise RuntimeError(f"{command} failed:\n{result.stdout}{result.stderr}")
    return str(result.stdout)


@contextlib.contextmanager
def running(*command: str | Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def hiding(*folders: Path) -> list[str]:
    """A launcher whose program finds these folders empty."""
    mounts = "".join(f'mount -t tmpfs none "{folder}" && ' for folder in folders)
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts + 'exec "$@"', "sh"]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def eventually[T](attempt: Callable[[], T], seconds: float = 120, pause: float = 0.2) -> T:
    """Repeats `attempt` until it gives something true, without failing."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, RuntimeError):
            if result := attempt():
                return result
        time.sleep(pause)
    result = attempt()
    assert result
    return result


def render(*options: str | Path) -> list[dict[str, Any]]:
    return list(filter(None, yaml.safe_load_all(run("helm", "template", "onnxd", CHART, *options))))


def pod_template(objects: list[dict[str, Any]]) -> Any:
    return next(item["spec"]["template"] for item in objects if item["kind"] == "Deployment")


def start(container: dict[str, Any], root: Path) -> Server:
    """Runs the container's arguments, with its paths moved under `root`."""
    assert [*container["command"], container["args"][0]] == ["onnxd", "serve"]
    arguments = [argument.replace("=/", f"={root}/") for argument in container["args"][1:]]
    return Server(root / "unused", *arguments, *ANY_PORTS)


def fetch(url: str, body: bytes | None = None) -> Any:
    """A JSON answer. Any status but 200 raises."""
    with urllib.request.build_opener(NO_PROXY).open(url, body, timeout=60) as response:
        return json.load(response)


def upload_and_infer(program: Sequence[str | Path], grpc_address: str, examples: Path) -> str:
    """What the command line prints for the sample of the demo model, after uploading that."""
    server = ("--server", grpc_address)
    run(*program, "upload", examples / "digits.onnx", "--name", "mine", *server)
    return run(*program, "infer", "mine", examples / "seven.npy", *server)
