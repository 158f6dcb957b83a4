"""Checking, uploading, watching and profiling a model, and changing which version serves."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.clients.page.looking import MARKUP, button, cells, choose, drop, photograph, tab_to
from tests.e2e.rest_client import call, factor_of, shell, write_files
from tests.e2e.serving_models import scale
from tests.support.engine import text_model
from tests.support.server import wait_until

pytestmark = pytest.mark.slow

BROKEN = (Path(__file__).parents[2] / "cases/three_independent_faults/model.onnx").read_bytes()


def verdict(page):
    return page.get_by_role("region", name="Report").locator("h2")


def upload(page, name, factor, rollout=""):
    choose(page, f"{name}.onnx", scale(factor).SerializeToString())
    page.get_by_label("If a version is being served").select_option(rollout)
    page.get_by_label("Name").press("Enter")


def test_a_dropped_model_shows_each_finding_among_its_nodes(visit, server):
    page = visit(server)
    drop(page, "broken.onnx", BROKEN)
    expect(verdict(page)).to_have_text("broken.onnx is rejected for 3 problems.")
    expect(page.locator(".finding svg rect.error")).to_have_count(3)
    for finding in page.locator(".finding").all():
        marked = finding.locator("g:has(rect.error) title").text_content()
        assert marked in finding.locator("code").text_content()
        assert finding.locator("rect").count() > 1
    photograph(page, "check")
    model = scale()
    model.graph.node[0].op_type = model.graph.node[0].name = model.producer_name = MARKUP
    choose(page, "<b>.onnx", model.SerializeToString())
    button(page, "Check only").click()
    expect(verdict(page)).to_contain_text("<b>.onnx is rejected")
    expect(page.locator(".finding svg")).to_contain_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)


def test_upload_and_roll_back_by_keyboard(visit, server):
    page = visit(server, "add")
    tab_to(page, page.locator(".drop input"))
    for version, factor in enumerate((2, 3), 1):
        upload(page, "gain", factor)
        expect(verdict(page)).to_have_text(f"gain.onnx runs. It is stored as version {version}.")
    photograph(page, "upload")
    for role, name in [("link", "Open gain"), ("link", "Versions"), ("button", "Serve version 1")]:
        tab_to(page, page.get_by_role(role, name=name))
        page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_have_text("gain serves version 1.")
    assert factor_of(server, "gain") == (1, 2)
    tab_to(page, button(page, "Unpin"))
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_have_text("gain serves version 2.")


def test_a_failed_version_says_why_and_cannot_be_served(visit, server):
    for factor in (2, 3):
        server.add("ailing", scale(factor))
    write_files(server.repository, {"ailing/3/model.onnx": BROKEN})
    page = visit(server, "models/ailing/versions")
    expect(page.get_by_text("Version 3 did not load")).to_be_visible()
    expect(page.locator(".finding")).to_have_count(3)
    rows = cells(page.get_by_role("table", name="Versions"))
    wanted = [["3", "Failed", ""], ["2", "Active", ""], ["1", "Stored", "Serve"]]
    assert [[row[0], row[1], row[-1]] for row in rows] == wanted
    photograph(page, "versions")


def test_a_canary_is_compared_and_promoted(visit, server):
    server.add("tried", scale(2))
    page = visit(server, "add")
    upload(page, "tried", 3, "canary")
    page.get_by_role("link", name="Open tried").click()
    trial = page.get_by_role("region", name="Trial")
    expect(trial).to_contain_text("Version 2 is a canary")
    for _ in range(100):
        factor_of(server, "tried")
    expect(trial.get_by_role("row", name="Requests").locator("td")).to_have_text(
        ["Requests", "90", "10"]
    )
    photograph(page, "canary")
    button(page, "Promote version 2").click()
    expect(trial).to_have_count(0)
    assert factor_of(server, "tried") == (2, 3)


def test_a_shadow_shows_its_differences_and_is_rolled_back(visit, server):
    server.add("followed", scale(2))
    page = visit(server, "add")
    upload(page, "followed", 3, "shadow")
    page.get_by_role("link", name="Open followed").click()
    wait_until(lambda: factor_of(server, "followed") and server.models("followed")[1].trial.outputs)
    trial = page.get_by_role("region", name="Trial")
    expect(trial).to_contain_text("y differed in")
    photograph(page, "shadow")
    button(page, "Roll back to version 1").click()
    expect(trial).to_have_count(0)
    assert [(m.active, m.pinned) for m in server.models("followed")] == [(1, 1), (0, 0)]


def test_live_traffic_and_its_profile(visit, server):
    server.add("busy", scale())
    page = visit(server, "models/busy/profile")
    button(page, "Record live traffic").click()
    expect(page.get_by_text("Waiting for requests")).to_be_visible()
    for _ in range(20):
        factor_of(server, "busy")
    call(server, "POST", "/v2/models/busy/infer", {"inputs": []})
    tiles = page.locator(".tile")
    expect(tiles.first.locator("strong")).not_to_have_text("0.0")
    expect(tiles).to_contain_text(["20 answered", "95% within", "0 waiting", "1 failed"])
    expect(page.get_by_text("20 runs of version 1")).to_be_visible()
    expect(page.get_by_role("table", name="Nodes")).to_contain_text(re.compile("Mul.*100.0%"))


def test_the_profile_of_the_request_in_the_try_tab(visit, server):
    page = visit(server, "models/digits/profile")
    expect(page.locator("textarea")).to_be_attached()
    button(page, "Profile my request").click()
    nodes = page.get_by_role("table", name="Nodes")
    expect(nodes).to_be_visible()
    shares = [float(row[-1].rstrip("%")) for row in cells(nodes)]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(100, abs=1)
    photograph(page, "profile")


def test_the_snippets_and_the_prefilled_request_are_ones_that_run(visit, server):
    body = """g (float[A,B,C] x, int64[1,1,1] d) => (float[5,7] y, int64[1,1,1] q) {
        shape = Constant<value_ints = [5, 7]>()
        y = Reshape(x, shape)
        q = Div(d, d) }"""
    server.add("picky", text_model(body))
    page = visit(server, "models/picky")
    button(page, "Send").click()
    expect(page.get_by_role("region", name="Answer")).to_contain_text("FP32 [5, 7]")
    page.get_by_role("link", name="Call it").click()
    assert '"outputs"' in shell(page.get_by_role("group", name="curl", exact=True).text_content())
    photograph(page, "call")
