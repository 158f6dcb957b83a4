"""Searching and sorting thousands of models, links, and tokens."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.clients.page.looking import MARKUP, answer, await_polls, button, photograph, tab_to
from tests.e2e.rest_client import write_files
from tests.e2e.serving_models import scale
from tests.support.engine import text_model
from tests.support.server import Server

pytestmark = pytest.mark.slow

ROW = {"x": np.ones((1, 3), np.float32)}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = scale().SerializeToString()
    files = {f"shop-{number}/1/model.onnx": model for number in range(1, 3001)}
    store = write_files(tmp_path_factory.mktemp("fleet"), files)
    flags = ["--model-control-mode=on-demand", "--threads=1", "--repository-poll-secs=0"]
    with Server(store, *flags) as running:
        yield running


def names(page):
    return page.locator("tbody a")


def test_search_sort_and_pages_among_3000_models(visit, fleet):
    page = visit(fleet)
    expect(page.get_by_text("3,000 models")).to_be_visible()
    expect(names(page)).to_have_text([f"shop-{number}" for number in range(1, 51)])
    button(page, "Next").click()
    expect(names(page).first).to_have_text("shop-51")
    page.get_by_label("Search models").fill("SHOP 299")
    expect(page.get_by_text("13 of 3,000 models")).to_be_visible()
    button(page, "Name").click()
    expect(names(page).first).to_have_text("shop-2999")
    page.reload()
    expect(names(page)).to_have_count(13)
    expect(names(page).first).to_have_text("shop-2999")
    assert fleet.metric("onnxd_loaded_models") == 0
    fleet.infer("shop-1299", ROW)
    button(page, "Latency").click()
    expect(names(page).first).to_have_text("shop-1299")
    photograph(page, "list")


def test_polling_keeps_focus_selection_and_typed_text(visit, server):
    server.add("middle", scale())
    page = visit(server)
    page.get_by_label("Search models").fill("d")
    link = page.get_by_role("link", name="middle")
    tab_to(page, link)
    link.evaluate("link => getSelection().selectAllChildren(link)")
    server.add("added", scale())
    server.infer("middle", ROW)
    expect(page.get_by_role("row", name="middle")).to_contain_text(re.compile(r"\d [µm]s"))
    await_polls(page)
    expect(link).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "middle"
    expect(page.get_by_label("Search models")).to_have_value("d")

    page.keyboard.press("Enter")
    field = page.get_by_label("Column 2")
    field.fill("7")
    server.add("middle", scale(3))
    expect(page.get_by_text("Version 2 ·")).to_be_visible()
    await_polls(page, 1)
    expect(field).to_be_focused()
    expect(field).to_have_value("7")


def test_only_the_user_loads_a_model_on_demand(visit, fleet):
    loaded = fleet.metric("onnxd_loaded_models")
    page = visit(fleet, "models/shop-7/profile")
    await_polls(page)
    page.get_by_role("link", name="Try").click()
    expect(button(page, "Load it")).to_be_visible()
    assert fleet.metric("onnxd_loaded_models") == loaded
    button(page, "Load it").click()
    button(page, "Predict").click()
    expect(answer(page)).to_contain_text("Prediction")
    assert fleet.metric("onnxd_loaded_models") == loaded + 1


def test_a_link_to_a_name_with_markup_survives_a_reload(visit, server):
    name = f"{MARKUP} 100% #?"
    model = text_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = f"{MARKUP}\x1b[31m"
    model.graph.node[0].name = MARKUP
    server.add(name, model)
    page = visit(server)
    page.get_by_role("link", name=name).click()
    page.get_by_role("link", name="Profile").click()
    page.reload()
    expect(page.locator("h1")).to_have_text(name)
    expect(page.locator("textarea")).to_be_attached()
    button(page, "Profile my request").click()
    expect(page.get_by_role("table", name="Nodes")).to_contain_text("<img")
    photograph(page, "markup")
    expect(visit(server, "models/absent").locator("main")).to_contain_text("no model of this name")


def test_each_token_shows_what_it_allows(visit, tmp_path):
    tokens = {"ONNXD_ADMIN_TOKEN": "admin-token-for-tests"}
    tokens["ONNXD_INFERENCE_TOKEN"] = "inference-token-for-tests"
    with Server(tmp_path, "--demo", env=tokens) as server:
        page = visit(server, "models/digits")
        notice, token = page.locator("#notice"), page.get_by_label("Token", exact=True)
        expect(notice).to_contain_text("Enter the server's token")
        token.fill(tokens["ONNXD_INFERENCE_TOKEN"])
        token.press("Enter")
        expect(notice).to_contain_text("you can only try models")
        button(page, "Send").click()
        expect(answer(page)).to_contain_text("label")
        expect(page.get_by_label("Live traffic")).to_be_hidden()
        token.fill(tokens["ONNXD_ADMIN_TOKEN"])
        token.press("Enter")
        expect(page.get_by_label("Live traffic")).to_contain_text("1 answered")
        expect(notice).to_be_empty()
    expect(notice).to_contain_text("cannot be reached")
