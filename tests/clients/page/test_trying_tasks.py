"""Trying models on texts, photos and speech. NumPy and ONNX Runtime give the expected answers."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.clients.page.looking import (
    MARKUP,
    answer,
    button,
    cells,
    choose,
    drop,
    photograph,
    scores,
    tab_to,
    textbox,
)
from tests.e2e import task_models as tiny
from tests.e2e.rest_client import onnxd
from tests.support import tiny_generators
from tests.support.speech import SpeechOracle, clip

pytestmark = pytest.mark.slow


def ranked(labels, shares):
    return [[labels[i], f"{100 * shares[i]:.1f}%"] for i in np.argsort(-shares)]


def test_embedding_and_similarity_by_keyboard(visit, server):
    tiny.add_folder(server, "embedder", tiny.embedder())
    page = visit(server, "models/embedder")
    text, others = "the cat sat", ["a bird sings", "the cat sat on a mat"]
    for label, typed in (("Text", text), ("Compare it with, one text a line", "\n".join(others))):
        tab_to(page, textbox(page, label))
        page.keyboard.press("Control+a")
        page.keyboard.type(typed)
    tab_to(page, button(page, "Embed"))
    page.keyboard.press("Enter")
    cosines = {other: tiny.embedding_of(other) @ tiny.embedding_of(text) for other in others}
    assert scores(page) == [[o, f"{cosines[o]:.3f}"] for o in sorted(others, key=cosines.get)[::-1]]
    expect(answer(page)).to_contain_text(f"{tiny.SIZE} dimensions")
    photograph(page, "embedding")
    textbox(page, "Text").fill("cat " * 50)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("52 tokens")


def test_text_classification_of_a_text_and_of_a_pair(visit, server):
    tiny.add_folder(server, "sentiment", tiny.classifier())
    page = visit(server, "models/sentiment")
    textbox(page, "Text").fill("ada loves rome")
    for pair in (None, "a dog"):
        page.get_by_label("Second text").fill(pair or "")
        button(page, "Classify").click()
        expect(page.get_by_text("Answered in")).to_be_visible()
        assert scores(page) == ranked(tiny.SENTIMENTS, tiny.sentiment_of("ada loves rome", pair))
    photograph(page, "classification")


def test_entities_are_marked_by_code_points(visit, server):
    tiny.add_folder(server, "names", tiny.tagger({"ada": "B-PER", "rome": "B-LOC"}))
    page = visit(server, "models/names")
    textbox(page, "Text").fill("😀 Ada <b> loves Rome!")
    button(page, "Find entities").click()
    expect(answer(page).locator(".marked")).to_have_text("😀 AdaPER <b> loves RomeLOC!")
    assert [row[1:] for row in cells(answer(page))] == [["PER", "60.0%"], ["LOC", "60.0%"]]
    photograph(page, "entities")


def test_reranking(visit, server):
    tiny.add_folder(server, "ranker", tiny.reranker())
    page = visit(server, "models/ranker")
    documents = ["a dog sat", "<b>rome", "the bird sings"]
    page.get_by_label("Query").fill("a cat")
    page.get_by_label("Documents").fill("\n\n".join(documents))
    button(page, "Rank").click()
    wanted = {text: 1 / (1 + np.exp(-tiny.relevance_logit("a cat", text))) for text in documents}
    assert scores(page) == [[t, f"{wanted[t]:.3f}"] for t in sorted(wanted, key=wanted.get)[::-1]]
    photograph(page, "rerank")


def test_a_dropped_photo_is_labelled_and_a_broken_one_is_explained(visit, server):
    tiny.add_folder(server, "colours", tiny.image_classifier())
    page = visit(server, "models/colours")
    expect(button(page, "Classify")).to_be_visible()
    photo = tiny.photo(160, 100)
    drop(page, "noise.png", photo)
    assert scores(page) == ranked(tiny.COLOURS, tiny.colours_of(photo))[:5]
    photograph(page, "image")
    drop(page, "cut.png", photo[:200])
    expect(page.get_by_role("alert")).to_contain_text("PNG")


def test_boxes_lie_over_the_upright_photo(visit, server):
    folder = tiny.detector()
    folder["config.json"] = folder["config.json"].replace("dog", MARKUP.replace('"', ""))
    tiny.add_folder(server, "detector", folder)
    page = visit(server, "models/detector")
    sideways, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (240, 400), "slategray").save(sideways, "JPEG", exif=exif)
    choose(page, "sideways.jpg", sideways.getvalue())
    boxes = answer(page).locator(".boxes rect")
    expect(boxes).to_have_count(1)
    image, cat = answer(page).locator("img").bounding_box(), boxes.bounding_box()
    assert (image["width"], image["height"]) == (400, 240)
    found = [cat["x"] - image["x"], cat["y"] - image["y"], cat["width"], cat["height"]]
    assert found == pytest.approx([100, 60, 200, 120], abs=6)
    page.get_by_label("Lowest score").fill("0.2")
    expect(answer(page).locator("mark")).to_contain_text(["cat75.0%", "<img"])
    expect(boxes).to_have_count(2)
    photograph(page, "detection")


def test_speech(visit, server, tmp_path):
    folder, sound = tiny_generators.whisper(tmp_path / "whisper", seed=3), clip(3)
    onnxd("upload", folder, server=server)
    page = visit(server, "models/whisper")
    choose(page, "sound.wav", sound.file)
    expect(answer(page).locator("audio")).to_have_js_property("duration", 3)
    text = "".join(answer(page).locator("dd").all_text_contents())
    assert (
        text.strip() == SpeechOracle(folder).transcribe(sound.samples, timestamps=True).text.strip()
    )
    photograph(page, "speech")
    page.get_by_label("Language").fill("klingon")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("klingon")
