"""The web page, in a real Chromium. `make test-page` runs this, and leaves pictures in build/."""

import json
import shutil
from pathlib import Path

import pytest

from tests.e2e.rest_client import factor_of, write_files
from tests.e2e.serving_models import scale
from tests.support.engine import text_model
from tests.support.server import BUILD, Server

pytestmark = pytest.mark.slow

CASES = Path(__file__).parents[1] / "cases"
TOKEN = "admin-token-for-tests"
MARKUP = "<img src=x onerror=\"document.title='hit'\">"


@pytest.fixture(scope="module")
def playwright():
    import playwright.sync_api

    return playwright.sync_api


@pytest.fixture(scope="module")
def browser(playwright):
    program = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    assert program, "these tests need Chromium on PATH, as from `apt-get install chromium`"
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        # No name resolves, so the browser reaches nothing but the test's own server.
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield driver.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def expect(playwright):
    return playwright.expect


@pytest.fixture
def server(tmp_path):
    with Server(
        tmp_path / "store", "--demo", env={"ONNXD_ADMIN_TOKEN": TOKEN}, token=TOKEN
    ) as running:
        yield running


@pytest.fixture
def page(browser, server, expect):
    """The page with its token entered. It must throw nothing, and call only its own server."""
    page, errors, urls = browser.new_page(viewport={"width": 1000, "height": 700}), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"http://{server.http_address}/")
    expect(page.locator("#models-note")).to_contain_text("token")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="digits")).to_be_visible()
    yield page
    assert errors == [] and page.title() == "onnxd"
    assert all(url.startswith(f"http://{server.http_address}/") for url in urls)
    page.close()


def photograph(page, name):
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=BUILD / "screenshots" / f"{name}-{scheme}.png", full_page=True)


def test_a_dropped_model_shows_each_finding_among_its_nodes(page, expect):
    content = list((CASES / "three_independent_faults" / "model.onnx").read_bytes())
    dropped = page.evaluate_handle(
        """content => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([new Uint8Array(content)], "broken.onnx"));
          return transfer;
        }""",
        content,
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    expect(page.locator("#report h3")).to_have_text("broken.onnx is rejected for 3 problems.")
    expect(page.locator(".finding svg rect.error")).to_have_count(3)
    for finding in page.locator(".finding").all():
        marked = finding.locator("g:has(rect.error) title").text_content()
        assert marked in finding.locator("code").text_content()
        assert finding.locator("rect").count() > 1
    photograph(page, "check")


def test_upload_try_and_roll_back_by_keyboard(page, server, expect, tmp_path):
    for version, factor in enumerate((2, 3), 1):
        page.set_input_files(
            "#files", write_files(tmp_path, {"gain.onnx": scale(factor)}) / "gain.onnx"
        )
        page.get_by_label("Name").press("Enter")
        expect(page.locator("#report h3")).to_have_text(
            f"gain.onnx runs. It is stored as version {version}."
        )
    model = page.locator(".model", has_text="gain")
    expect(model.locator("tr")).to_have_count(3)
    model.get_by_role("button", name="Try").press("Enter")
    request = page.locator("#request")
    expect(request).to_be_focused()
    request.fill(request.input_value().replace("[0,0,0]", "[1,2,3]"))
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#answer")).to_contain_text("[3.0,6.0,9.0]")
    expect(model.locator(".traffic")).to_contain_text("1 answered")
    model.get_by_role("button", name="Serve version 1").press("Enter")
    expect(model).to_contain_text("active, pinned")
    assert factor_of(server, "gain") == (1, 2)
    photograph(page, "models")


def test_names_that_hold_markup_stay_text(page, server, expect, tmp_path):
    model = text_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = f"{MARKUP}\x1b[31m"
    model.graph.node[0].name = model.producer_name = MARKUP
    server.add(MARKUP, model)
    page.locator(".model", has_text=MARKUP).get_by_role("button", name="Try").click()
    expect(page.locator("#try-title")).to_have_text(f"Try {MARKUP}")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#answer")).to_contain_text("outputs")
    assert json.loads(page.locator("#answer").text_content())["model_name"] == MARKUP
    model.graph.node[0].op_type = MARKUP
    page.set_input_files("#files", write_files(tmp_path, {"<b>.onnx": model}) / "<b>.onnx")
    page.get_by_role("button", name="Check").click()
    expect(page.locator("#report h3")).to_contain_text("<b>.onnx is rejected")
    expect(page.locator(".finding svg")).to_contain_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)
