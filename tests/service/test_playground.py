"""The playground in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.rig import DOCUMENTS
from tests.support.servers import serving

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
HOSTILE = '🚢 <img src="x" onerror="document.title = 1"> and <b>bold</b> 🚢 stay text.'

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not installed")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def test_a_visitor_adds_documents_asks_and_moves_the_ratio(page, llama, tmp_path):
    requested, faults = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", faults.append)
    with serving(llama, tmp_path, "--api-key", "secret") as client:
        page.goto(str(client.base_url))
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("secret")
        page.get_by_label("API key").press("Enter")
        expect(page.locator("#model")).to_have_text(llama)

        for count, (title, text) in enumerate([("<i>One</i>", HOSTILE), ("Two", DOCUMENTS[0].text)], 1):
            page.get_by_label("Title").fill(title)
            page.get_by_label("Text").fill(text)
            page.get_by_role("button", name="Add document").click()
            expect(page.locator("#documents li")).to_have_count(count)
            expect(page.get_by_label("Title")).to_be_empty()
        page.get_by_label("Question").fill("How many cars fit?")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#full .work")).to_contain_text("tokens computed")
        for card in ("#blend", "#full"):
            expect(page.locator(f"{card} .time")).to_contain_text("First token in")
            assert page.locator(f"{card} .answer").text_content()
        passages = page.locator(".passage").all_text_contents()
        assert sorted(passages) == [f"<i>One</i>\n{HOSTILE}", f"Two\n{DOCUMENTS[0].text}"]
        assert 0 < len("".join(page.locator(".passage mark").all_text_contents())) < len("".join(passages))

        page.get_by_label("Ratio").fill("1")
        expect(page.locator("#full .work")).to_contain_text("tokens computed")
        assert "".join(page.locator(".passage mark").all_text_contents()) == "".join(passages)
        assert page.locator("#blend .answer").text_content() == page.locator("#full .answer").text_content()

        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Delete Two").click()
        expect(page.locator("#documents li")).to_have_count(1)
    assert (page.title(), faults, page.locator("main img, main b, main i").count()) == ("kvblend playground", [], 0)
    assert all(url.startswith(str(client.base_url)) for url in requested)
