"""A Hugging Face hub and proxies on loopback, for `onnxd pull`."""

import hashlib
import json
import select
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Mapping
from email.message import Message
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import onnx

PAGE_ENTRIES = 4


class Listener(socketserver.ThreadingTCPServer):
    """Serves on a free port from the start, with TLS if it has a certificate and key."""

    daemon_threads = True

    def __init__(self, handler: Any, identity: tuple[Path, Path] | None = None) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        if identity:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*identity)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"{'https' if identity else 'http'}://{self.address}"
        self.requests: list[tuple[str, Message]] = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Any

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def reply(
        self,
        status: int,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
        cut_at: int | None = None,
    ) -> bool:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut_at])
        return True


class HubHandler(Handler):
    def do_GET(self) -> None:
        self.server.requests.append((self.path, self.headers))
        if self.server.intercept(self):
            return
        url = urlsplit(self.path)
        parts = [unquote(part) for part in url.path.removeprefix("/api/models").split("/")[1:]]
        repository, verb, revision = "/".join(parts[:2]), parts[2], parts[3]
        if (repository, "main") not in self.server.commits:
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif verb == "revision" and (repository, revision) not in self.server.commits:
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif verb == "revision":
            self.send_json(self.server.commits[repository, revision])
        elif verb == "tree":
            entries = [_entry(*file) for file in self.server.files[revision].items()]
            entries.append({"type": "directory", "path": "onnx", "size": 0, "oid": "0" * 40})
            end = int(parse_qs(url.query).get("cursor", ["0"])[0]) + PAGE_ENTRIES
            link = f'<{self.server.pages_at}{url.path}?recursive=true&cursor={end}>; rel="next"'
            self.send_json(entries[end - PAGE_ENTRIES : end], link if end < len(entries) else "")
        elif verb == "resolve":
            target = self.server.files_at + url.path.replace("/resolve/", "/cdn/")
            self.reply(302, b"moved", {"Location": target + "?signature=hidden"})
        else:
            self.send_file(self.server.files[revision]["/".join(parts[4:])])

    def send_json(self, value: object, link: str = "") -> None:
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        if link:
            self.send_header("Link", link)
        self.end_headers()
        text = json.dumps(value).encode()
        for chunk in (text[:7], text[7:], b""):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def send_file(self, content: bytes, cut_at: int | None = None) -> bool:
        if "Range" not in self.headers:
            return self.reply(200, content, cut_at=cut_at)
        start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        extent = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return self.reply(206, content[start:], {"Content-Range": extent}, cut_at)


def _entry(path: str, content: bytes) -> dict[str, Any]:
    entry: dict[str, Any] = {"type": "file", "path": path, "size": len(content), "oid": "f" * 40}
    if path.endswith((".json", ".txt")):
        return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()}
    return entry | {"lfs": {"oid": hashlib.sha256(content).hexdigest(), "size": len(content)}}


class Hub(Listener):
    def __init__(self, identity: tuple[Path, Path] | None = None) -> None:
        super().__init__(HubHandler, identity)
        self.commits: dict[tuple[str, str], dict[str, Any]] = {}
        self.files: dict[str, dict[str, bytes]] = {}
        # Where redirects and further pages point. Empty gives relative references.
        self.files_at = self.pages_at = ""
        # Sees each request first, and returns True if it has answered it.
        self.intercept: Callable[[HubHandler], object] = lambda _: False

    def add(
        self,
        repository: str,
        files: Mapping[str, onnx.ModelProto | bytes | str],
        revision: str = "main",
        tags: tuple[str, ...] = (),
    ) -> None:
        commit = f"{len(self.files):040x}"
        self.commits[repository, revision] = {"sha": commit, "tags": tags}
        self.files[commit] = {}
        for path, content in files.items():
            data = content.SerializeToString() if isinstance(content, onnx.ModelProto) else content
            self.files[commit][path] = data.encode() if isinstance(data, str) else data

    def downloads(self) -> list[str]:
        """The paths of the files that were asked for."""
        paths = [urlsplit(path).path for path, _ in self.requests if "/cdn/" in path]
        return [unquote(path.split("/", 5)[5]) for path in paths]


def _relay(client: socket.socket, port: int, first: bytes = b"") -> None:
    """Joins the client to a port of this machine's loopback, whatever host it asked for."""
    with socket.create_connection(("127.0.0.1", port)) as target:
        target.sendall(first)
        while True:
            source = select.select([client, target], [], [])[0][0]
            if not (data := source.recv(1 << 16)):
                return
            (target if source is client else client).sendall(data)


class HttpProxy(Handler):
    def do_CONNECT(self) -> None:
        self.server.requests.append((self.path, self.headers))
        self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        _relay(self.connection, int(self.path.rpartition(":")[2]))
        self.close_connection = True

    def do_GET(self) -> None:
        self.server.requests.append((self.path, self.headers))
        url = urlsplit(self.path)
        request = f"GET {url.path}?{url.query} HTTP/1.1\r\nConnection: close\r\n\r\n"
        _relay(self.connection, url.port or 0, request.encode())


class SocksProxy(socketserver.StreamRequestHandler):
    """RFC 1928 with RFC 1929's login, which it records as a header."""

    server: Any

    def handle(self) -> None:
        def counted() -> bytes:
            return self.rfile.read(self.rfile.read(1)[0])

        assert self.rfile.read(1) == b"\5" and 2 in counted()
        self.wfile.write(b"\5\2")
        assert self.rfile.read(1) == b"\1"
        headers = Message()
        headers["Login"] = f"{counted().decode()}:{counted().decode()}"
        self.wfile.write(b"\1\0")
        assert self.rfile.read(4) == b"\5\1\0\3"
        host, port = counted().decode(), int.from_bytes(self.rfile.read(2))
        self.server.requests.append((f"{host}:{port}", headers))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        _relay(self.connection, port)
