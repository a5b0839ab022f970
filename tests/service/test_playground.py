"""The playground in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from blender.loading.checkpoint import Checkpoint
from blender.profile import CAUTIOUS_RATIO
from storage.catalog.profiles import Profiles
from storage.document import Document
from tests.support.rig import DOCUMENTS, half_profile
from tests.support.servers import serving, store

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
HOSTILE = '🚢 <img src="x" onerror="document.title = 1"> and <b>bold</b> 🚢 stay text.'

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not installed"),
]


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
        expect(page.locator("#passages")).to_be_empty()
    assert (page.title(), faults, page.locator("main img, main b, main i").count()) == ("kvblend playground", [], 0)
    assert all(url.startswith(str(client.base_url)) for url in requested)


DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    document.querySelector("section").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


def test_on_a_phone_it_searches_a_large_collection_and_says_what_went_wrong(page, llama, tmp_path):
    def change(label, value):
        page.get_by_label(label, exact=True).fill(value)
        page.get_by_label(label, exact=True).press("Enter")

    def ask(question):
        change("Question", question)
        expect(page.locator("#full .work")).to_contain_text("tokens computed")

    def expect_alert(text):
        expect(page.get_by_role("alert")).to_contain_text(text)
        expect(page.get_by_role("alert")).to_be_in_viewport()

    page.set_viewport_size({"width": 360, "height": 640})
    with serving(llama, tmp_path, "--api-key", "secret") as client:
        client.headers["Authorization"] = "Bearer secret"
        notes = [Document(f"Note {n} is on item{n}.", f"{n:03}", f"Title {n}") for n in range(150)]
        store(client, notes, collection="many").raise_for_status()
        page.goto(str(client.base_url))
        change("API key", "wrong")
        expect_alert("refused")
        change("API key", "secret")
        expect(page.locator("#scope")).to_contain_text("does not fit")
        expect(page.locator("#ratio-value")).to_have_text(f"{CAUTIOUS_RATIO:.2f}, the model's default")
        ask("item149?")
        expect(page.locator("#passages h3")).to_have_text(["[1] Title 149"])
        expect(page.locator("#blend .note")).to_contain_text("cut off")
        expect(page.locator("#blend .note")).to_be_in_viewport()

        change("Collection", "mine")
        expect(page.locator("#blend .answer")).to_be_empty()
        ask("Anything?")
        expect(page.locator("#blend .note")).to_contain_text("No passage was used")
        page.evaluate(DROP, ["a.exe", "Text."])
        expect_alert("a.exe: is not of a kind")
        page.evaluate(DROP, ["guide.md", "# Guide\n\nBoats leave at noon."])
        expect(page.locator("#documents li")).to_contain_text(["Guide"])

        held = []
        page.route("**/v1/documents", lambda route: held.append(route))
        page.get_by_label("Text").fill("First.")
        with page.expect_request("**/v1/documents"):
            page.get_by_role("button", name="Add document").click()
        page.get_by_label("Text").fill("Typed meanwhile.")
        held[0].continue_()
        expect(page.get_by_role("button", name="Add document")).to_be_enabled()
        expect(page.get_by_label("Text")).to_have_value("Typed meanwhile.")

        page.reload()
        change("API key", "secret")
        expect(page.locator("#documents li")).to_have_count(2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    change("Question", "Still there?")
    expect_alert("cannot be reached")


def test_the_page_says_how_far_tuning_has_come(page, model_folder, tmp_path):
    model, profiles = model_folder("qwen3"), Profiles(tmp_path)
    fingerprint = Checkpoint.load(model).origin
    with profiles.claim(fingerprint), serving(model, tmp_path, "--tune") as client:
        page.goto(str(client.base_url))
        expect(page.locator("#tuning")).to_contain_text("being tuned (another server")
        profiles.put(fingerprint, half_profile(model, fingerprint, 4).to_bytes())
        expect(page.locator("#tuning")).to_be_hidden()
