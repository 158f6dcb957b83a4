"""Every call that the server offers for every real model, run by curl, Python and grpcurl."""

import os
import shutil

import pytest

from tests.clients.tools import GRPCURL
from tests.e2e.pasting import paste_all
from tests.e2e.rest_client import call
from tests.models import generator_zoo, task_zoo, zoo
from tests.models.catalog import CATALOG
from tests.support.server import Server

pytestmark = pytest.mark.slow

FOLDERS = {f"task-{name}": task_zoo.folder(name) for name in task_zoo.MODELS} | {
    f"generator-{name}": generator_zoo.folder(name) for name in generator_zoo.MODELS
}


@pytest.fixture
def store(tmp_path):
    yield tmp_path / "store"
    shutil.rmtree(tmp_path / "store")


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


@pytest.mark.parametrize("name", [*CATALOG, *FOLDERS])
def test_every_snippet_succeeds(store, name):
    assert GRPCURL.exists(), "run scripts/install-deps.sh clients"
    # Without the samples, the server has only the graph to go by.
    shutil.copytree(
        FOLDERS.get(name, zoo.CACHE / name),
        store / name / "1",
        ignore=shutil.ignore_patterns("test_data_set_*"),
        copy_function=link_or_copy,
    )
    with Server(store) as server:
        found = call(server, "GET", f"/onnxd/v1/models/{name}/example").json
        assert "problem" not in found["example"], found["example"]
        replies = paste_all(found["snippets"])
    assert set(replies) == {"curl", "python", "grpcurl"} | ({"task"} if name in FOLDERS else set())
    names = [output["name"] for output in replies["curl"]["outputs"]]
    assert names and names == [output["name"] for output in replies["grpcurl"]["outputs"]]
    assert all(repr(name) in replies["python"] for name in names)
