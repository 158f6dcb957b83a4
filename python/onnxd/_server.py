"""A server for tests and notebooks, in a child process."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

from onnxd._commands import Model, Upload, as_flags, upload
from onnxd._errors import ServerError
from onnxd._program import program_path

_DEFAULTS = {
    "host": "127.0.0.1",
    "http_port": 0,
    "grpc_port": 0,
    "metrics_port": 0,
    "drain_seconds": 0,
    "exit_timeout_secs": 5,
    "exit_on_error": True,
}
_SECONDS_TO_EXIT = 30

# Its input ends without a line only if this process has died without stopping the server.
_GUARD_SCRIPT = 'read -r line || { kill -KILL "$1"; sleep 1; rm -rf -- "$2"; }'


class _Processes:
    """The server, its scratch folder, and a shell that removes both if this process is killed."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="onnxd-"))
        self.server: subprocess.Popen[bytes] | None = None
        self._guard: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()
        self._last_log: str | None = None
        _started.add(self)

    def start(self, flags: list[str]) -> "subprocess.Popen[bytes]":
        # Settings that were meant for the user's own server must not open or lock this one.
        env = {name: value for name, value in os.environ.items() if not name.startswith("ONNXD_")}
        # In sessions of their own, neither process gets the Ctrl-C that interrupts a cell.
        with (self.folder / "log").open("wb") as log:
            self.server = subprocess.Popen(
                [program_path(), "serve", *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD_SCRIPT, "onnxd-guard", str(self.server.pid), self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
            start_new_session=True,
        )
        return self.server

    def log(self) -> str:
        if self._last_log is not None:
            return self._last_log
        return (self.folder / "log").read_text("utf-8", "replace")

    def leave_to_parent(self) -> None:
        """A forked child would otherwise keep the guard's input open after its parent's death."""
        if self._guard is not None and self._guard.stdin is not None:
            self._guard.stdin.close()

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        try:
            if self.server is not None:
                self._stop_server(self.server)
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
            if self._guard is not None:
                self._guard.communicate(b"\n")

    def _stop_server(self, server: "subprocess.Popen[bytes]") -> None:
        server.terminate()
        try:
            server.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            pass
        finally:
            server.kill()
            server.wait()
            self._last_log = self.log()


_started: "weakref.WeakSet[_Processes]" = weakref.WeakSet()


def _after_fork() -> None:
    for processes in _started:
        processes.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)


class Server:
    """A running server, from serve(). It ends with its `with` block, stop(), or this process."""

    url: str
    """Of the REST port: "http://127.0.0.1:43117". Empty if that port is closed, as are the next."""
    http_address: str
    """The same as HOST:PORT, which is what Triton's client takes."""
    grpc_address: str
    metrics_url: str
    repository: str
    pid: int

    def __init__(
        self, repository: str | os.PathLike[str] | None, timeout: float, options: dict[str, Any]
    ) -> None:
        self._processes = _Processes()
        # This runs at exit, and not when the Server is dropped: the caller may keep only its URL.
        self._stop = weakref.finalize(self._processes, self._processes.stop)
        self._options = _DEFAULTS | options
        try:
            if repository is None:
                repository = self._processes.folder / "models"
                repository.mkdir()
            self.repository = os.fspath(repository)
            ports = self._start(timeout)
        except BaseException:
            self.stop()
            raise
        host = str(self._options["host"])
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.http_address, self.grpc_address, metrics = (
            f"{f'[{host}]' if ':' in host else host}:{ports[name]}" if ports.get(name) else ""
            for name in ("http", "grpc", "metrics")
        )
        scheme = "https" if options.get("tls_cert_file") else "http"
        self.url = self.http_address and f"{scheme}://{self.http_address}"
        self.metrics_url = metrics and f"http://{metrics}/metrics"

    def _start(self, timeout: float) -> dict[str, int]:
        """Returns the ports, once the server is ready."""
        port_file = self._processes.folder / "ports.json"
        own = {"model_repository": self.repository, "port_file": port_file}
        process = self._processes.start(as_flags(own) + as_flags(self._options))
        self.pid = process.pid
        deadline = time.monotonic() + timeout
        while not port_file.exists():
            if process.poll() is not None:
                raise ServerError(f"the server ended with {process.returncode}:\n{self.log}")
            if time.monotonic() > deadline:
                raise ServerError(f"the server was not ready after {timeout} s:\n{self.log}")
            time.sleep(0.005)
        ports: dict[str, int] = json.loads(port_file.read_text())
        return ports

    @property
    def log(self) -> str:
        """What the server has printed so far."""
        return self._processes.log()

    def upload(self, model: Model, name: str | None = None, **options: Any) -> Upload:
        """onnxd.upload, to this server."""
        if not self._stop.alive or not self.grpc_address:
            raise ServerError("the server has been stopped, or its gRPC port is closed")
        options.setdefault("token_file", self._options.get("admin_token_file"))
        try:
            return upload(model, name, server=self.grpc_address, **options)
        except ServerError as error:
            raise ServerError(f"{error}\nThe server's log:\n{self.log}") from None

    def stop(self) -> None:
        """Ends the server, and removes its repository if that was temporary."""
        self._stop()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Raises ServerError if the server had died, since that explains the block's failures."""
        server = self._processes.server
        died_with = server.poll() if server is not None and self._stop.alive else None
        self.stop()
        if died_with and error_type is not KeyboardInterrupt:
            raise ServerError(f"the server ended with {died_with}:\n{self.log}")

    def __repr__(self) -> str:
        return f"<onnxd.Server at {self.url}, gRPC {self.grpc_address}>"


def serve(
    repository: str | os.PathLike[str] | None = None, *, timeout: float = 600, **options: Any
) -> Server:
    """Starts a server on free loopback ports, and returns once it is ready.

    `repository` is a model repository, one model's folder, or an .onnx file. By default it is an
    empty, temporary one. `options` are flags of `onnxd serve`, such as demo=True or threads=2.
    Raises ServerError, with the log, if the server or one of its models fails to start, or takes
    more than `timeout` seconds.
    """
    if not isinstance(repository, str | os.PathLike | None):
        raise TypeError(
            f"the repository must be a path, but is a {type(repository).__name__}. "
            "To serve a model's bytes, call serve().upload(model, name)"
        )
    return Server(repository, timeout, options)
