"""Trying models on records, CSV files and tensors."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.clients.page.looking import (
    MARKUP,
    answer,
    button,
    cells,
    drop,
    photograph,
    scores,
    textbox,
)
from tests.support.engine import text_model

pytestmark = pytest.mark.slow

SOFTMAX = "g (float[N,2] x) => (float[N,2] probabilities) { probabilities = Softmax(x) }"
CONFIG = """output { name: "probabilities" data_type: TYPE_FP32 dims: [-1, 2]
                     label_filename: "labels.txt" }"""


@pytest.fixture(scope="module")
def shapes(server):
    files = {"config.pbtxt": CONFIG, "labels.txt": "long\nwide\n"}
    files["onnxd.json"] = json.dumps({"columns": ["length", "width"]})
    server.add("shapes", text_model(SOFTMAX), files)
    return "models/shapes"


def test_a_record_has_a_field_for_each_column(visit, server, shapes):
    page = visit(server, shapes)
    textbox(page, "length").fill("0")
    textbox(page, "width").fill(str(np.log(3)))
    page.keyboard.press("Enter")
    assert scores(page) == [["wide", "75.0%"], ["long", "25.0%"]]
    photograph(page, "record")
    textbox(page, "width").fill("broad")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text('"broad"')


@pytest.mark.parametrize(
    ("separator", "line_end", "encoding"),
    [(",", "\n", "utf-8"), (";", "\r\n", "utf-8-sig"), ("\t", "\r\n", "utf-16")],
)
def test_a_dropped_csv_shows_each_row_by_its_prediction(
    visit, server, shapes, separator, line_end, encoding
):
    rows = [["id", "width", "length"], [MARKUP, "0", "9"], ["Zoë, or;\nnot", "1.0986", "0"]]
    quoted = [[f'"{row[0].replace('"', '""')}"', *row[1:]] for row in rows]
    text = "".join(separator.join(row) + line_end for row in quoted) + line_end
    page = visit(server, shapes)
    expect(button(page, "CSV")).to_be_visible()
    drop(page, "rows.csv", text.encode(encoding))
    expect(answer(page)).to_contain_text("2 rows")
    wanted = [["1", "long", "100.0%", *rows[1]], ["2", "wide", "75.0%", *rows[2]]]
    assert cells(answer(page)) == wanted
    if separator == ",":
        photograph(page, "csv")
        drop(page, "short.csv", b"width\n1\n")
        expect(page.get_by_role("alert")).to_contain_text('"length"')


def test_inputs_of_several_types_are_a_record_too(visit, server):
    body = "g (string[N] city, int64[N,1] id) => (string[N] a, int64[N,1] b)"
    server.add("mixed", text_model(body + "{ a = Identity(city) b = Neg(id) }"))
    page = visit(server, "models/mixed")
    textbox(page, "city").fill('"Rome", Italy')
    textbox(page, "id").fill(str(2**62 + 1))
    page.keyboard.press("Enter")
    expect(answer(page)).to_contain_text(r"\"Rome\", Italy")
    expect(answer(page)).to_contain_text(str(-(2**62) - 1))


def test_tensors_are_prefilled_and_go_as_typed(visit, server):
    page = visit(server, "models/digits")
    button(page, "Send").click()
    expect(answer(page).get_by_role("heading", name="label")).to_be_visible()
    photograph(page, "tensors")
    server.add("roots", text_model("g (float[1,1,3] x) => (float[1,1,3] y) { y = Sqrt(x) }"))
    request = textbox(visit(server, "models/roots"), "Request")
    tensor = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1, 3], %s}]}'
    for values, wanted in [
        ('"data": [4, -1, Infinity]', "2, NaN, Infinity"),
        ('"repeat": [9, 16]', "3, 4, 3"),
        ('"data": [1]', "needs 3 elements"),
    ]:
        expect(page.locator("h1")).to_have_text("roots")
        request.fill(tensor % values)
        button(page, "Send").click()
        expect(answer(page)).to_contain_text(wanted)
