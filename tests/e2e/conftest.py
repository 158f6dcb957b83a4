import contextlib

import pytest

from tests.support.server import Server

# Every server here is ended by the system if it runs away, so a broken limit harms nothing else.
CAP = {"memory_bytes": 4 << 30, "cpu_seconds": 600}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server with two threads for the tests of a file, which each name their own models."""
    with Server(tmp_path_factory.mktemp("store"), "--threads=2") as running:
        running.cap(**CAP)
        yield running


@pytest.fixture
def start(tmp_path):
    """start(*flags, **Server's options) gives a server on this test's store, for this test."""
    with contextlib.ExitStack() as stack:

        def start_server(*flags, repository=tmp_path / "store", **options):
            running = stack.enter_context(Server(repository, *flags, **options))
            running.cap(**CAP)
            return running

        yield start_server
