"""Ways to handle the page as a user does, and to check how it looks."""

from pathlib import Path

from playwright.sync_api import Locator, Page, expect

from tests.support.server import BUILD

DESKTOP = {"width": 1200, "height": 760}
PHONE = {"width": 360, "height": 740}
MARKUP = "<img src=x onerror=\"document.title='hit'\">"
AUDIT = (Path(__file__).parent / "audit.js").read_text()


def photograph(page: Page, name: str) -> None:
    """Saves the view in light, in dark and on a phone. Each must pass audit.js."""
    for look, size in {"light": DESKTOP, "dark": DESKTOP, "phone": PHONE}.items():
        page.set_viewport_size(size)
        page.emulate_media(color_scheme="dark" if look == "dark" else "light")
        page.screenshot(path=BUILD / "screenshots" / f"{name}-{look}.png", full_page=True)
        assert page.evaluate(AUDIT) == [], look
    page.set_viewport_size(DESKTOP)


def drop(page: Page, name: str, content: bytes) -> None:
    expect(page.locator("h1")).to_be_visible()
    transfer = page.evaluate_handle(
        """([name, content]) => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([new Uint8Array(content)], name));
          return transfer;
        }""",
        [name, list(content)],
    )
    page.dispatch_event("main", "drop", {"dataTransfer": transfer})


def choose(page: Page, name: str, content: bytes) -> None:
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    page.locator(".drop input").set_input_files(file)


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name, exact=True)


def textbox(page: Page, name: str) -> Locator:
    return page.get_by_role("textbox", name=name, exact=True)


def tab_to(page: Page, target: Locator) -> None:
    """Presses Tab until `target` has the focus. Every stop on the way must show that it has it."""
    expect(target).to_be_attached()
    for _ in range(60):
        page.keyboard.press("Tab")
        assert page.evaluate("""() => {
          const focused = document.activeElement.closest(".drop") ?? document.activeElement;
          return focused === document.body || getComputedStyle(focused).outlineStyle !== "none";
        }""")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab never reaches {target}")


def await_polls(page: Page, count: int = 2) -> None:
    for _ in range(count):
        with page.expect_response("**/traffic"):
            pass


def answer(page: Page) -> Locator:
    return page.get_by_role("region", name="Answer")


def scores(page: Page) -> list[list[str]]:
    """The [label, score] rows of the answer, once it has some."""
    rows = answer(page).locator(".scores li")
    expect(rows.first).to_be_visible()
    return [row.locator("span").all_text_contents() for row in rows.all()]


def cells(table: Locator) -> list[list[str]]:
    return [row.locator("td").all_text_contents() for row in table.locator("tbody tr").all()]
