"""The web page, in a real Chromium. `make test-page` runs these, and leaves pictures in build/.

With PAGE_FROM_DISK=1 the browser gets the page's files from the checkout, so no build is needed.
"""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.clients.page.looking import DESKTOP
from tests.support.server import Server

SOURCES = Path(__file__).parents[3] / "server" / "http" / "page"


@pytest.fixture(scope="session")
def browser():
    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    program = next(filter(None, programs), None)
    assert program, "these tests need Chromium on PATH, as from `apt-get install chromium`"
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        # No name resolves, so the browser reaches nothing but the test's own server.
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield driver.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store"), "--demo", "--threads=1") as running:
        yield running


def from_disk(route):
    name = route.request.url.rpartition("/")[2]
    if name:
        route.fulfill(path=SOURCES / name)
    else:
        route.fulfill(response=route.fetch(), body=(SOURCES / "index.html").read_text())


@pytest.fixture
def visit(browser):
    """visit(server, "models/NAME") gives the page at that place.

    It must throw nothing, keep to its security policy, and call only its own server.
    """
    page, faults, urls, origins = browser.new_page(viewport=DESKTOP), [], [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))

    def go(server, place=""):
        origin = f"http://{server.http_address}/"
        if os.environ.get("PAGE_FROM_DISK") and origin not in origins:
            page.route(origin, from_disk)
            page.route(f"{origin}page/*", from_disk)
        origins.append(origin)
        page.goto(f"{origin}#/{place}")
        return page

    yield go
    page.close()
    assert faults == []
    assert [url for url in urls if not url.startswith(tuple(origins))] == []
