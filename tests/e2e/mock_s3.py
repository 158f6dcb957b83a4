"""As much of S3 as onnxd reads, on loopback, with faults to order."""

import base64
import hashlib
import json
import os
import re
import ssl
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote_plus, unquote, urlsplit

import onnx
import pytest

KEY_ID = "AKIDMOCKKEYID"
SECRET = "mock/secret+key"
TOKEN = "mock-session-token"


def isolate(monkeypatch: pytest.MonkeyPatch, folder: Path) -> None:
    """Leaves the servers that a test starts no credentials, endpoint or proxy but the test's."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "TRITON_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(folder / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "aws-credentials"))


class Handler(BaseHTTPRequestHandler):
    server: "MockS3"
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: Any) -> None:
        pass

    def send(self, status: int, body: bytes = b"", headers: Any = None, length: int = 0) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def refuse(self, status: int, code: str) -> None:
        # S3's errors repeat what the request was signed with.
        echo = f"{self.headers['Authorization']} {self.headers['x-amz-security-token']}"
        self.send(status, f"<Error><Code>{code}</Code><Message>{echo}</Message></Error>".encode())

    def do_GET(self) -> None:
        s3, url = self.server, urlsplit(self.path)
        if url.path == "/credentials":
            return self.send(200, json.dumps(s3.issue_credentials()).encode())
        bucket, _, key = unquote(url.path[1:]).partition("/")
        signer = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", self.headers["Authorization"] or "")
        s3.signers.append(signer and signer.groups())
        s3.requests.append(key)
        faults = s3.faults.get(key)
        fault = s3.outage or (faults.pop(0) if faults else None)
        if fault == "stall":
            s3.closing.wait(60)
        if fault in ("reset", "stall"):
            self.close_connection = True
        elif isinstance(fault, int):
            self.refuse(fault, "AccessDenied" if fault == 403 else "SlowDown")
        elif (signer and signer[1]) not in s3.accepted:
            self.refuse(403, "InvalidAccessKeyId" if signer else "AccessDenied")
        elif bucket != "bucket":
            self.refuse(404, "NoSuchBucket")
        elif key:
            self.send_object(key, fault)
        else:
            self.send_page(dict(parse_qsl(url.query)), fault)

    do_HEAD = do_GET

    def send_page(self, query: dict[str, str], fault: object) -> None:
        s3 = self.server
        after = base64.b64decode(query.get("continuation-token", "")).decode()
        if not after:
            s3.before_listing()
        objects = dict(s3.objects)
        keys = sorted(k for k in objects if k.startswith(query.get("prefix", "")) and k > after)
        page, more = keys[: s3.page_size], len(keys) > s3.page_size
        xml = "<ListBucketResult><Prefix/><EncodingType>url</EncodingType>"
        xml += f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(more).lower()}</IsTruncated>"
        if more:
            token = base64.b64encode(page[-1].encode()).decode()
            xml += f"<NextContinuationToken>{token}</NextContinuationToken>"
        for key in page if fault != "cut" else []:
            xml += f"<Contents><Key>{quote_plus(key, '/')}</Key><Size>{len(objects[key])}</Size>"
            xml += f"<ETag>&quot;{s3.etag(objects[key])}&quot;</ETag></Contents>"
        self.send(200, (xml if fault == "cut" else xml + "</ListBucketResult>").encode())

    def send_object(self, key: str, fault: object) -> None:
        s3 = self.server
        if fault == "replace":
            s3.objects[key] = s3.replacement
        if (data := s3.objects.get(key)) is None:
            return self.refuse(404, "NoSuchKey")
        status, headers = 200, {"ETag": f'"{s3.etag(data)}"'}
        if self.headers["If-Match"] != headers["ETag"]:
            return self.refuse(412, "PreconditionFailed")
        if s3.kms:
            headers["x-amz-server-side-encryption"] = "aws:kms"
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        elif s3.checksums and self.headers["x-amz-checksum-mode"]:
            crc = zlib.crc32(data).to_bytes(4, "big")
            headers["x-amz-checksum-crc32"] = base64.b64encode(crc).decode()
        if fault == "short":
            self.close_connection = True
            return self.send(status, data[: len(data) // 2], headers, length=len(data))
        return self.send(status, s3.damage(data) if fault == "damage" else data, headers)


class MockS3(ThreadingHTTPServer):
    """One bucket, called "bucket". It checks who signed a request, but not the signature."""

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"s3://{self.address}/bucket/models"
        self.objects: dict[str, bytes] = {}
        self.page_size = 1000
        # With `kms` an ETag looks like an MD5, but is none.
        self.kms = self.checksums = False
        # What happens to the next requests for each key, where "" is the listing, and to all: an
        # HTTP status, "reset", "stall", "short", "damage", "replace" or "cut".
        self.faults: dict[str, list[int | str]] = {}
        self.outage: int | str | None = None
        self.replacement = b""
        self.damage = lambda data: data[:-1] + bytes([data[-1] ^ 1])
        self.before_listing = lambda: None
        self.accepted = {KEY_ID}
        self.requests: list[str] = []
        self.signers: list[object] = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """A server that is stopped in a download breaks its connections."""

    def put(self, files: dict[str, onnx.ModelProto | str | bytes]) -> None:
        """Adds objects under models/, all at once."""
        as_bytes: dict[type, Any] = {
            onnx.ModelProto: onnx.ModelProto.SerializeToString,
            str: str.encode,
            bytes: bytes,
        }
        self.objects |= {f"models/{key}": as_bytes[type(x)](x) for key, x in files.items()}

    def etag(self, data: bytes) -> str:
        return hashlib.md5(data + (b"kms" if self.kms else b"")).hexdigest()

    def issue_credentials(self) -> dict[str, str]:
        """What a container's credential endpoint gives: new ones each time, soon to expire."""
        key_id = f"ISSUED{len(self.accepted)}"
        self.accepted.add(key_id)
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 11))
        return {
            "AccessKeyId": key_id,
            "SecretAccessKey": SECRET,
            "Token": TOKEN,
            "Expiration": expiry,
        }
