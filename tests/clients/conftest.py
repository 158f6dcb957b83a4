import socket

import pytest


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Fails a test whose client would call its maker's service."""
    resolve = socket.getaddrinfo

    def checked(host, *args, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            pytest.fail(f"a client looked up {host!r}")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked)
