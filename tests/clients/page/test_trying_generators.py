"""Chat and completion. ONNX Runtime gives the expected text."""

import pytest
from playwright.sync_api import expect

from tests.clients.page.looking import MARKUP, answer, button, photograph, textbox
from tests.e2e.generating import STORY
from tests.e2e.rest_client import onnxd
from tests.support import tiny_generators
from tests.support.server import wait_until

pytestmark = pytest.mark.slow


def test_a_chat_keeps_its_history_but_not_a_refused_message(visit, server, tmp_path):
    folder = tiny_generators.llama(tmp_path / "llama")
    onnxd("upload", folder, server=server)
    page, messages = visit(server, "models/llama"), []
    page.get_by_role("spinbutton", name="Most tokens").fill("20")
    draft, replies = textbox(page, "Message"), page.locator(".assistant p")
    draft.fill("many words " * 400)
    draft.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("512")
    expect(draft).to_have_value("many words " * 400)
    for turn, text in enumerate((STORY, MARKUP), 1):
        draft.fill(text)
        draft.press("Enter")
        expect(replies).to_have_count(turn)
        expect(button(page, "Send")).to_be_visible()
        messages.append({"role": "user", "content": text})
        wanted = tiny_generators.Oracle(folder).chat(messages, 20).text
        assert replies.last.text_content() == wanted
        messages.append({"role": "assistant", "content": wanted})
    photograph(page, "chat")
    button(page, "New chat").click()
    expect(replies).to_have_count(0)


def test_a_reply_streams_until_it_is_stopped(visit, server, tmp_path):
    onnxd("upload", tiny_generators.llama(tmp_path / "endless", slow=True), server=server)
    page = visit(server, "models/endless")
    page.get_by_role("spinbutton", name="Most tokens").fill("8000")
    button(page, "Send").press("Enter")
    expect(page.locator(".assistant p")).not_to_be_empty()
    expect(button(page, "Stop")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_text("Stopped.")).to_be_visible()
    expect(button(page, "Send")).to_be_focused()
    wait_until(lambda: server.metric("onnxd_requests_total", model="endless", outcome="cancelled"))


def test_a_model_with_no_template_completes_a_text(visit, server, tmp_path):
    folder = tiny_generators.gpt2(tmp_path / "gpt2")
    onnxd("upload", folder, server=server)
    page = visit(server, "models/gpt2")
    textbox(page, "Prompt").fill(STORY)
    expect(button(page, "Chat")).to_have_count(0)
    button(page, "Complete").click()
    expect(page.get_by_text("first after")).to_be_visible()
    page.get_by_role("spinbutton", name="Most tokens").fill("20")
    page.keyboard.press("Enter")
    wanted = tiny_generators.Oracle(folder).complete(STORY, 20)
    expect(page.get_by_text(f"{len(wanted.tokens)} tokens ·")).to_be_visible()
    assert answer(page).text_content() == wanted.text
    photograph(page, "completion")
    page.get_by_role("link", name="Profile").click()
    button(page, "Profile my request").click()
    expect(page.get_by_role("table", name="Nodes")).to_contain_text("CachedAttention")
