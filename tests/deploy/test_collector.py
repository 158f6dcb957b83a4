"""Spans arrive in a real OpenTelemetry Collector: otel-tui, a build of it that shows them."""

import fcntl
import os
import pty
import select
import socket
import struct
import termios

import numpy as np
import pytest

from tests.deploy.tools import DEMO, eventually, free_ports, running
from tests.support.server import Server

pytestmark = pytest.mark.slow

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def test_the_collector_shows_a_calls_spans(tmp_path):
    http_port, grpc_port = free_ports(2)
    ports = ["--host=127.0.0.1", f"--http={http_port}", f"--grpc={grpc_port}"]
    keyboard, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 80, 240, 0, 0))
    shown = bytearray()

    def shows(*words):
        while select.select([keyboard], [], [], 0)[0]:
            shown.extend(os.read(keyboard, 1 << 16))
        return all(word.encode() in shown for word in words)

    def listens():
        shows()
        socket.create_connection(("127.0.0.1", http_port)).close()
        return True

    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{http_port}",
        "OTEL_SERVICE_NAME": "digit-reader",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    with (
        running(
            *("setsid", "--ctty", "otel-tui", "--disable-internal-metrics", *ports),
            env={"PATH": os.environ["PATH"], "TERM": "xterm", "HOME": str(tmp_path)},
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
        ),
        Server(tmp_path / "store", env=env) as server,
    ):
        eventually(listens, 60)
        server.add("digits", DEMO / "digits.onnx")
        server.metadata = (("traceparent", f"00-{TRACE}-00f067aa0ba902b7-01"),)
        server.infer("digits", {"image": np.load(DEMO / "seven.npy")})
        eventually(lambda: shows() and server.metric("onnxd_exported_spans_total") == 4, 60)
        eventually(lambda: shows("digit-reader"), 60)
        # Enter opens the trace.
        os.write(keyboard, b"\r")
        eventually(lambda: shows(TRACE, "InferRequest", "digits", "queue", "compute"), 30)
    os.close(keyboard)
    os.close(terminal)
