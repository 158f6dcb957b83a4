"""A repository in a real MinIO, which the test starts on loopback."""

import contextlib
import hashlib
import hmac
import http.client
import os
import socket
import socketserver
import subprocess
import threading
import time

import numpy as np
import pytest

from tests.deploy.tools import eventually, free_ports, running
from tests.e2e.mock_s3 import isolate
from tests.e2e.rest_client import factor_of
from tests.e2e.serving_models import scale
from tests.support.server import Server

pytestmark = pytest.mark.slow

USER, PASSWORD = "onnxd-test", "a-password/of+the-test"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD}


def put(port, path, body=b""):
    """A PUT with Signature Version 4."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    digest = hashlib.sha256(body).hexdigest()
    headers = {"host": f"127.0.0.1:{port}", "x-amz-content-sha256": digest, "x-amz-date": now}
    names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join(["PUT", path, "", *lines, "", names, digest])
    scope = f"{now[:8]}/us-east-1/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    key = f"AWS4{PASSWORD}".encode()
    for part in [*scope.split("/"), text]:
        key = hmac.digest(key, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={USER}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    )
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        link.request("PUT", path, body, headers)
        reply = link.getresponse()
        if reply.status != 200:
            raise RuntimeError(reply.read())
    return True


@contextlib.contextmanager
def minio(folder, port):
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    env |= {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    command = ["minio", "server", "--quiet", f"--address=127.0.0.1:{port}", folder / "data"]
    with running(*command, env=env, stdout=subprocess.DEVNULL):
        eventually(lambda: put(port, f"/started-{time.monotonic_ns()}"))
        yield


@contextlib.contextmanager
def damaging_relay(port, right, wrong):
    """Gives a port that leads to `port`, and replaces `right` in one reply."""
    done = threading.Event()

    def copy(source, target, may_damage):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if may_damage and right in data and not done.is_set():
                    done.set()
                    data = data.replace(right, wrong)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                threading.Thread(target=copy, args=(self.request, upstream, False)).start()
                copy(upstream, self.request, True)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever).start()
        try:
            yield relay.server_address[1]
        finally:
            relay.shutdown()


def test_a_repository_in_minio(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    (port,) = free_ports(1)

    def serve(prefix="models", port=port, env=CREDENTIALS):
        flags = [f"--cache-folder={tmp_path / 'cache'}", "--repository-poll-secs=1"]
        return Server(f"s3://127.0.0.1:{port}/bucket/{prefix}", *flags, env=env)

    def put_model(path, factor, padding=0):
        model = scale(factor)
        model.doc_string = "x" * padding
        put(port, f"/bucket/{path}/model.onnx", model.SerializeToString())

    with contextlib.ExitStack() as servers:
        with minio(tmp_path, port):
            put(port, "/bucket")
            # These fill the first page, so the models are on the second.
            for i in range(1010):
                put(port, f"/bucket/models/a-notes/{i}.txt", b"note")
            put(port, "/bucket/models/a-notes/a%20b%2B%C3%A9.txt", b"odd")
            put_model("models/m/1", 2)
            put_model("models/large/1", 5, padding=10 << 20)
            server = servers.enter_context(serve())
            assert [factor_of(server, name) for name in ("m", "large")] == [(1, 2), (1, 5)]
            assert len(list(tmp_path.glob("cache/*/files/models/a-notes/*"))) == 1011
            assert next(tmp_path.glob("cache/**/a b+é.txt")).read_bytes() == b"odd"

            put_model("models/m/2", 3)
            eventually(lambda: factor_of(server, "m") == (2, 3))

            with pytest.raises(RuntimeError, match="403 SignatureDoesNotMatch") as refusal:
                serve(env={**CREDENTIALS, "AWS_SECRET_ACCESS_KEY": "not-the-password"})
            assert "not-the-password" not in str(refusal.value)

            put_model("other/m/1", 1234.5)
            right, wrong = np.float32(1234.5).tobytes(), np.float32(7).tobytes()
            with damaging_relay(port, right, wrong) as relay, serve("other", relay) as second:
                assert factor_of(second, "m") == (1, 1234.5)
                assert "does not match" in second.log

        eventually(lambda: "its models stay as they are" in server.log)
        assert factor_of(server, "m") == (2, 3)
        assert server.stop() == 0
        server = servers.enter_context(serve())
        assert "serving the cache" in server.log
        assert factor_of(server, "m") == (2, 3)

        with minio(tmp_path, port):
            put_model("models/m/3", 4)
            eventually(lambda: factor_of(server, "m") == (3, 4))
