import contextlib

import pytest

from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server with two threads for the tests of a file, which each name their own models."""
    with Server(tmp_path_factory.mktemp("store"), "--threads=2") as running:
        yield running


@pytest.fixture
def start(tmp_path):
    """start(*flags, **Server's options) gives a server on this test's store, for this test."""
    with contextlib.ExitStack() as stack:

        def start_server(*flags, repository=tmp_path / "store", **options):
            return stack.enter_context(Server(repository, *flags, **options))

        yield start_server
