"""The playground in headless Chromium."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from blender.loading.checkpoint import Checkpoint
from blender.profile import CAUTIOUS_RATIO
from storage.catalog.profiles import Profiles
from storage.document import Document
from tests.support.pdfs import at, save_pdf
from tests.support.rig import DOCUMENTS, half_profile
from tests.support.servers import serving, store, until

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


def ask(page, question):
    """Returns the request's body."""
    page.get_by_label("Question").fill(question)
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Ask").click()
    expect(page.locator(".blend .work").last).to_contain_text("tokens computed")
    return sent.value.post_data_json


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
        ask(page, "How many cars fit?")
        expect(page.locator(".full")).to_be_hidden()
        passages = page.locator(".passage").all_text_contents()
        assert sorted(passages) == [f"<i>One</i>\n{HOSTILE}", f"Two\n{DOCUMENTS[0].text}"]
        assert 0 < len("".join(page.locator(".passage mark").all_text_contents())) < len("".join(passages))

        with page.expect_request("**/chat/completions"):
            page.get_by_label("Ratio").fill("1")
        page.get_by_role("button", name="Compare with full prefill").click()
        expect(page.locator(".full .work")).to_contain_text("tokens computed")
        expect(page.locator(".time")).to_contain_text(["Blended: first token in", "Full prefill: first token in"])
        assert "".join(page.locator(".passage mark").all_text_contents()) == "".join(passages)
        assert (first := page.locator(".blend .answer").text_content()) == page.locator(".full .answer").text_content()

        sent = [message["content"] for message in ask(page, "And why?")["messages"]]
        assert (sent, page.locator(".turn").count()) == (["How many cars fit?", first, "And why?"], 2)

        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Delete Two").click()
        expect(page.locator("#documents li")).to_have_count(1)
        expect(page.locator("#turns")).to_be_empty()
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
        ask(page, "item149?")
        expect(page.locator("details h3")).to_have_text(["[1] Title 149"])
        expect(page.locator(".blend .note")).to_contain_text("cut off")
        expect(page.locator(".blend .note")).to_be_in_viewport()

        page.get_by_role("button", name="Show more").click()
        page.get_by_role("checkbox", name="Title 149").uncheck()
        expect(page.get_by_label("Search the collection")).to_be_checked()
        page.get_by_role("button", name="New conversation").click()
        ask(page, "item149 or item148?")
        expect(page.locator("details h3")).to_have_text(["[1] Title 148"])

        change("Collection", "mine")
        expect(page.locator("#turns")).to_be_empty()
        ask(page, "Anything?")
        expect(page.locator(".blend .note")).to_contain_text("No passage was used")
        page.evaluate(DROP, ["a.exe", "Text."])
        expect_alert("a.exe: is not of a kind")
        page.evaluate(DROP, ["guide.md", "# Guide\n\nBoats leave at noon."])
        expect(page.locator("#documents li")).to_contain_text(["Guide"])

        for answer, kept in (("dismiss", "noon"), ("accept", "six")):
            page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
            with page.expect_event("dialog"):
                page.evaluate(DROP, ["guide.md", "# Guide\n\nBoats leave at six."])
            until(lambda kept=kept: kept in client.get("/v1/documents/guide.md?collection=mine").json()["text"])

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


def test_the_first_click_counts_pages_show_and_the_list_follows_the_server(page, llama, tmp_path):
    def cited(answer):
        """The server's own answer, with this text."""

        def rewrite(route):
            *_, last, done, _ = route.fetch().text().split("\n\n")
            (chunk := json.loads(last.removeprefix("data: ")))["choices"][0]["delta"] = {"content": answer}
            route.fulfill(body=f"data: {json.dumps(chunk)}\n\n{done}\n\n")

        page.route("**/chat/completions", rewrite, times=1)
        ask(page, "When do boats leave or dock?")
        return page.locator(".turn").last.locator(".cited h3").all_text_contents()

    pdf = save_pdf(tmp_path / "a.pdf", [at(72, 700, "Boats leave at noon."), at(72, 700, "Boats dock.")], title="Times")
    with serving(llama, tmp_path / "store", "--api-key", "secret") as client:
        client.headers["Authorization"], port = "Bearer secret", str(client.base_url.port)
        client.post(
            "/v1/documents/upload", files={"file": ("a.pdf", pdf.read_bytes())}, data={"collection": "a"}
        ).raise_for_status()
        page.goto(str(client.base_url))
        page.get_by_label("Question").fill("When?")
        page.get_by_label("API key").fill("secret")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("details h3")).to_have_text(["Times · page 1", "Times · page 2"])
        assert cited("See items[0] [0].") == []
        page.get_by_label("Search the collection").check()
        assert [caption[:3] for caption in cited("See items[1] in [2].")] == ["[2]"]

        page.get_by_label("Text").fill("Gulls follow.")
        page.get_by_label("Collection", exact=True).fill("b")
        page.get_by_role("button", name="Add document").click()
        until(lambda: page.locator("#documents li").count() and client.get("/v1/documents?collection=b").json()["data"])
        page.route("**/documents?*", lambda route: route.fulfill(body=route.fetch().text().replace("ready", "pending")))
        store(client, [Document("Tea is free.", "tea")], collection="b").raise_for_status()
        expect(page.locator("#documents label").last).to_have_text("tea (pending)")
        page.unroute_all(behavior="wait")
        expect(page.locator("#documents label").last).to_have_text("tea")
    page.get_by_role("button", name="Add samples").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    with serving(llama, tmp_path / "store", "--api-key", "secret", "--port", port) as client:
        client.delete("/v1/documents/tea?collection=b", headers={"Authorization": "Bearer secret"}).raise_for_status()
        expect(page.locator("#documents li")).to_have_count(1)
        expect(page.get_by_role("alert")).to_contain_text("is back")
