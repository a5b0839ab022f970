"""The playground and /docs in headless Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from blender.loading.checkpoint import Checkpoint
from storage.catalog.profiles import Profiles
from storage.document import Document
from tests.support.pdfs import at, save_pdf
from tests.support.playground import Visitor
from tests.support.rig import DOCUMENTS, half_profile
from tests.support.servers import serving, store, until

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
HOSTILE = '🚢 <img src="x" onerror="document.title = 1"> and <b>bold</b> 🚢 stay text.'
BOATS = Document("Gulls follow the ferry. Boats leave at noon. Dogs travel free.", "boats", "Boats")
TEA = Document("Tea costs nothing on Fridays.", "tea", "Tea")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not installed"),
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        expect.set_options(timeout=60_000)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def client(llama, tmp_path_factory):
    with serving(llama, tmp_path_factory.mktemp("store")) as served:
        yield served


@pytest.fixture
def page(browser):
    """Every test also shows that the page has no script error, and asks no other host."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    opened, requested, faults = context.new_page(), [], []
    opened.on("request", lambda request: requested.append(request.url))
    opened.on("pageerror", lambda fault: faults.append(fault))
    yield opened
    context.close()
    assert faults == []
    assert all(url.startswith(("http://127.0.0.1:", "data:", "blob:")) for url in requested)


@pytest.fixture
def visitor(page):
    return Visitor(page)


@pytest.fixture
def collection(request):
    return request.node.name[:60]


@pytest.fixture
def visit(visitor, client, collection):
    """Opens the page on a collection of the test's own, with these documents."""

    def open_with(*documents, **fields):
        if documents:
            store(client, documents, collection=collection, **fields).raise_for_status()
        visitor.page.add_init_script(f"localStorage['kvblend:collection'] ??= JSON.stringify({collection!r})")
        visitor.page.goto(str(client.base_url))
        expect(visitor.page.locator("#status")).to_have_text(re.compile("tokens|None yet"))

    return open_with


def stored_text(client, collection, name):
    return client.get(f"/v1/documents/{name}", params={"collection": collection}).json().get("text")


def test_a_click_or_a_key_on_a_sentence_shows_its_source(page, visitor, visit, client, collection, tmp_path):
    pages = [at(72, 700, "Boats leave at noon."), at(72, 700, "Tickets cost 12 crowns. Dogs travel free.")]
    pdf = save_pdf(tmp_path / "times.pdf", pages)
    client.post("/v1/documents/upload", files={"file": pdf.open("rb")}, data={"collection": collection})
    visit(TEA)
    turn = visitor.ask(
        "What of boats?", "🚢🚢 Boats leave at **noon**. Tickets cost 12 crowns. Cabins cost 900 crowns."
    )
    source = turn.locator(".source")
    expect(turn.locator(".unsourced")).to_have_text(["Cabins cost 900 crowns."])

    turn.locator(".answer strong").click()
    expect(source.locator("h3")).to_have_text("times.pdf · page 1")
    expect(source.locator("mark")).to_have_text("Boats leave at noon.")
    turn.get_by_role("button", name="Tickets cost 12 crowns.", exact=True).press("Enter")
    expect(source.locator("h3")).to_have_text("times.pdf · page 2")
    expect(source.locator("mark")).to_have_text("Tickets cost 12 crowns.")
    expect(source).to_contain_text("Dogs travel free.")
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    expect(source.locator("h3")).to_have_text("No source")

    page.get_by_label("Search the collection").check()
    turn = visitor.ask("What does tea cost?", "Tea costs nothing on Fridays.")
    turn.locator(".sentence").click()
    expect(turn.locator(".source h3")).to_have_text("Tea")
    expect(turn.locator(".note")).to_be_hidden()


def test_each_passage_that_is_found_in_one_document_keeps_its_own_heading(page, visitor, visit, client, collection):
    parts = (f"## The {part}\n\n" + f"The {part} is checked by the crew each day. " * 12 for part in ("tank", "filter"))
    manual = "\n\n".join(f"{part}Keep the receipt." for part in parts)
    client.post("/v1/documents/upload", files={"file": ("pump.md", manual)}, data={"collection": collection})
    visit()
    page.get_by_label("Search the collection").check()
    turn = visitor.ask("Who checks the filter?", "The filter is checked by the crew. Keep the receipt.")
    expect(turn.locator(".sentence")).to_have_count(2)
    for sentence in turn.locator(".sentence").all():
        sentence.click()
        expect(turn.locator(".source h3")).to_contain_text("The filter")


MARKDOWN = """# Plan
1. **Go** *now*, in my_own_boat for 2 * 3 * 4
   - `a<b>`
2. [Map](https://example.org/a_(b)) [run](javascript:alert(1)) [here](/v1/models) ![gull](https://example.org/g.png)

| a | b |
| - | - |
| 1 | 2 |

```
**<script>x</script>**
```
> <img src=x onerror=alert(1)>"""


def test_markdown_is_rendered_without_html_images_or_unsafe_links_and_is_copied_as_it_is(page, visitor, visit):
    visit(Document(HOSTILE, "one", "<i>One</i>"))
    turn = visitor.ask("<b>How?</b>", MARKDOWN)
    answer = turn.locator(".main .answer")
    shown = {
        "h3": ["Plan"],
        "ol > li strong": ["Go"],
        "em": ["now"],
        "ol ul code": ["a<b>"],
        "a": ["Map"],
        "td": ["1", "2"],
        "pre": ["**<script>x</script>**"],
        "blockquote": ["<img src=x onerror=alert(1)>"],
    }
    for selector, texts in shown.items():
        expect(answer.locator(selector)).to_have_text(texts)
    expect(answer.locator("ol > li").last).to_have_text("Map run here gull")
    expect(answer.locator("a")).to_have_attribute("href", "https://example.org/a_(b)")
    expect(turn.locator(".passage")).to_have_text(f"<i>One</i>\n{HOSTILE}")
    assert page.locator("main").locator("img, b, i, script").count() == 0

    page.evaluate("void (window.kept = navigator.clipboard)")
    visitor.press("Copy")
    until(lambda: page.evaluate("kept.readText()"))
    assert page.evaluate("kept.readText()") == MARKDOWN
    page.evaluate("kept.writeText('').then(() => delete Navigator.prototype.clipboard)")  # as over plain HTTP
    turn.locator(".copy").click()
    assert page.evaluate("kept.readText()") == MARKDOWN


def test_it_asks_under_auto_and_the_slider_forces_a_blend_without_asking(page, visitor, visit):
    visit(*DOCUMENTS[:2])
    turn = visitor.ask("How many cars fit?")
    assert visitor.sent[0]["blend"] == {"mode": "auto", "explain": True}

    page.get_by_label("Ratio").focus()
    for _ in range(5):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#ratio-value")).to_have_text("0.20, forced")
    visitor.press("Retry")
    assert [(one["blend"]["mode"], one["blend"].get("ratio")) for one in visitor.sent[1:]] == [("blend", 0.2)]

    visitor.press("Reset")
    visitor.press("Retry")
    assert (visitor.sent[-1]["blend"], visitor.said) == (visitor.sent[0]["blend"], ["How many cars fit?"])
    expect(page.locator(".turn")).to_have_count(1)
    expect(turn.locator(".failure")).to_be_hidden()


def test_an_answer_is_stopped_and_continued_and_a_follow_up_waits_for_it(page, visitor, visit):
    visit(BOATS)
    visitor.ask_and_hold("When?", "Boats leave at noon, as they always have.")
    visitor.press("Stop")
    first = visitor.turn(0)
    begun = first.locator(".main .answer").text_content()
    expect(first.locator(".note")).to_contain_text("You stopped")
    expect(page.get_by_label("Question")).to_be_focused()

    visitor.words.append("… Dogs travel free.")
    visitor.press("Continue")
    assert (visitor.said, visitor.sent[-1]["continue_final_message"]) == (["When?", begun], True)
    whole = f"{begun}… Dogs travel free."
    expect(first.locator(".main .answer")).to_have_text(whole)
    expect(first.locator(".sentence").last).to_have_text(re.compile(r"^(… )?Dogs travel free\.$"))
    expect(first.locator(".note")).to_contain_text("not checked for sources")
    expect(first.get_by_role("button", name="Continue")).to_be_hidden()

    visitor.ask_and_hold("Who follows?", "Gulls follow the ferry.")
    visitor.enter("Question", "Why?")
    expect(visitor.turn(2)).to_contain_text("Waiting")
    page.evaluate("release()")
    visitor.wait()
    assert visitor.said == ["When?", whole, "Who follows?", "Gulls follow the ferry.", "Why?"]
    expect(visitor.turn(2).locator(".note")).to_contain_text("cut off")
    expect(visitor.turn(2).get_by_role("button", name="Continue")).to_be_visible()


def test_a_lost_document_marks_the_answers_that_rest_on_it_and_keeps_them_from_later_prompts(
    page, visitor, visit, client, collection
):
    visit(BOATS, Document("Coats hang in the hall.", "coats", "Coats"), TEA)
    boats = visitor.ask("When?", BOATS.text)
    tea = visitor.ask("Tea?", TEA.text)
    page.on("dialog", lambda dialog: dialog.accept())
    visitor.press("Delete Coats")
    visitor.expect_listed("Boats", "Tea")
    visitor.ask("Free?", "Dogs travel free.")
    assert visitor.said == ["When?", BOATS.text, "Tea?", TEA.text, "Free?"]

    client.delete("/v1/documents/tea", params={"collection": collection}).raise_for_status()
    expect(tea.locator(".note")).to_contain_text('"Tea" has been deleted')
    expect(boats.locator(".note")).to_be_hidden()
    assert TEA.text not in "".join(page.locator(".passages").all_text_contents())

    store(client, [Document(BOATS.text.replace("noon", "nine"), "boats", "Boats")], collection=collection)
    visitor.ask("And now?")
    assert visitor.said == ["And now?"]
    expect(boats.locator(".note")).to_contain_text('"Boats" has been changed')
    expect(page.locator(".turn")).to_have_count(4)


def test_a_comparison_has_the_answers_own_prompt_and_counts_no_waiting(page, visitor, visit, client, collection):
    def after_a_long_wait(route):
        body = route.request.post_data_json | {"max_tokens": 12, "ignore_eos": True}
        *chunks, last, done, _ = route.fetch(post_data=json.dumps(body)).text().split("\n\n")
        account = json.loads(last.removeprefix("data: "))
        account["blend"]["timings_ms"] = {"queue": 7000, "load": 1, "probe": 2, "blend": 7, "first_token": 9000}
        route.fulfill(body="\n\n".join([*chunks, f"data: {json.dumps(account)}", done, ""]))

    visit(*DOCUMENTS[:2])
    page.get_by_label("Ratio").fill("0.3")
    page.route("**/chat/completions", after_a_long_wait, times=1)
    turn = visitor.ask("How many cars fit?")
    passages, marked = ("".join(turn.locator(part).all_text_contents()) for part in (".passage", ".passage mark"))
    assert 0 < len(marked) < len(passages)
    visitor.press("Compare with full prefill")
    expect(turn.locator(".time:visible")).to_have_text(["Blended in 0.01 s", re.compile("Full prefill in")])

    visitor.press("Reset")
    visitor.press("Retry")  # from the prefix cache, which a comparison must not count as a blend's gain
    visitor.press("Compare with full prefill")
    expect(turn.locator(".trial .time")).to_contain_text("Blended in")
    blends = [one["blend"] for one in visitor.sent[-2:]]
    assert [(one["mode"], one["prefix_cache"]) for one in blends] == [("blend", False), ("full", False)]

    page.get_by_label("Search the collection").check()
    visitor.press("New conversation")
    turn = visitor.ask(DOCUMENTS[0].title)
    store(client, [Document(f"{DOCUMENTS[0].title} has moved.", "new")], collection=collection)
    visitor.press("Compare with full prefill")
    expect(turn.locator(".failure")).to_contain_text("passages have changed")
    expect(turn.locator(".full")).to_be_hidden()


def test_a_file_is_not_replaced_without_asking(page, visitor, visit, client, collection):
    asked, held = [], []

    def refuse(dialog):
        asked.append(dialog.message)
        dialog.dismiss()

    def wait_for(count):
        until(lambda: page.evaluate("true") and len(asked) == count)
        expect(page.locator("#progress")).to_be_empty()

    visit()
    page.on("dialog", refuse)
    page.route("**/upload", lambda route: held.append(route), times=1)
    visitor.drop("guide.md", "Boats leave at noon.")
    visitor.drop("guide.md", "Its namesake is still being read.")
    visitor.drop("guide.md", "And then the collection is switched.")
    until(lambda: page.evaluate("true") and held)
    visitor.enter("Collection", "another")
    held[0].continue_()
    wait_for(2)
    assert all(collection in message for message in asked)
    assert stored_text(client, collection, "guide.md") == "Boats leave at noon."
    assert stored_text(client, "another", "guide.md") is None

    fillers = [Document("Filler.", f"a{number:03}") for number in range(100)]
    store(client, fillers, collection=collection, kv=False).raise_for_status()
    client.post("/v1/documents/upload", files={"file": ("z.csv", "id,text\nz1,Old.")}, data={"collection": collection})
    visitor.enter("Collection", collection)
    visitor.drop("z.csv", "id,text\nz1,Its rows are beyond the listed page.")
    wait_for(3)

    page.remove_listener("dialog", refuse)
    page.on("dialog", lambda dialog: dialog.accept())
    with page.expect_response("**/upload"):
        visitor.drop("guide.md", "Boats leave at six.")
    assert stored_text(client, collection, "guide.md") == "Boats leave at six."
    visitor.drop("a.exe", "Text.")
    expect(page.get_by_role("alert")).to_contain_text("a.exe: is not of a kind")


def test_documents_are_listed_by_names_that_a_reader_knows(page, visitor, visit, client, collection, tmp_path):
    converted = {"pump.docx": "# Introduction\n\nThe pump is blue.", "budget.xlsx": "## Sheet1\n\n| Fuel | 40 |"}
    documents = [{"id": name, "source": name, "text": text} for name, text in converted.items()]
    client.post("/v1/documents", json={"collection": collection, "documents": documents}).raise_for_status()
    (tmp_path / "faq.csv").write_text("id,text\n1,Dogs travel free.\n")
    visit()
    page.get_by_label("Add files").set_input_files(tmp_path / "faq.csv")
    visitor.expect_listed("Dogs travel free.", "budget.xlsx", "pump.docx")

    held = []
    page.route("**/v1/documents", lambda route: held.append(route))
    page.get_by_label("Text", exact=True).fill("A text without a title.")
    page.get_by_role("button", name="Add document").click()
    page.get_by_label("Text", exact=True).fill("Typed meanwhile.")
    until(lambda: page.evaluate("true") and held)
    held[0].continue_()
    expect(page.get_by_role("checkbox", name="A text without a title.", exact=True)).to_be_checked()
    expect(page.get_by_role("button", name="Add document")).to_be_enabled()
    expect(page.get_by_label("Text", exact=True)).to_have_value("Typed meanwhile.")


def test_a_large_collection_on_a_phone_is_searched_and_worked_by_keyboard(page, visitor, visit):
    page.set_viewport_size({"width": 360, "height": 640})
    visit(*[Document(f"Note {n} is on item{n}.", f"{n:03}", f"Title {n}") for n in range(150)], kv=False)
    question = page.get_by_label("Question")
    expect(page.locator("#scope")).to_contain_text("does not fit")
    expect(question).to_be_focused()
    page.get_by_role("link", name="Skip").press("Enter")
    expect(question).to_be_focused()

    page.get_by_label("Collection", exact=True).press("Tab")
    for key in ("ArrowDown", "Space", "Tab", "Tab"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Show more")).to_be_focused()
    page.reload()
    expect(page.get_by_role("checkbox", name="Title 1", exact=True)).not_to_be_checked()

    turn = visitor.ask("item1 or item149?")
    expect(turn.locator("details h3")).to_have_text(["Title 149"])
    turn = visitor.ask("And more?", "A long line.\n\n" * 20)
    expect(turn.get_by_role("button", name="Retry")).to_be_in_viewport()
    expect(question).to_be_in_viewport()
    visitor.press("Show more")
    expect(page.locator("#documents li")).to_have_count(150)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_wrong_key_or_a_server_that_is_away_loses_no_question(page, visitor, llama, tmp_path):
    with serving(llama, tmp_path, "--api-key", "secret") as client:
        client.headers["Authorization"], port = "Bearer secret", str(client.base_url.port)
        store(client, [BOATS], collection="ferry").raise_for_status()
        page.goto(str(client.base_url))
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        visitor.enter("API key", "wrong")
        expect(page.get_by_role("alert")).to_contain_text("refused")
        visitor.ask("When?")
        visitor.enter("API key", "secret")
        visitor.expect_listed("Boats")
        expect(page.get_by_label("Question")).to_have_value("When?")

        page.get_by_label("Text", exact=True).fill("Gulls follow.")
        page.get_by_label("Collection", exact=True).fill("gulls")
        page.get_by_role("button", name="Add document").click()  # the click that leaves the field counts too
        visitor.expect_listed("Gulls follow.")
    turn = visitor.ask("Still there?")
    expect(turn.locator(".failure")).to_contain_text("cannot be reached")
    visitor.press("Add samples")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    with serving(llama, tmp_path, "--api-key", "secret", "--port", port):
        expect(page.get_by_role("alert")).to_contain_text("is back")
        visitor.press("Retry")
        expect(turn.locator(".main .work")).to_contain_text("tokens computed")
        assert (visitor.said, visitor.sent[-1]["collection"]) == (["Still there?"], "gulls")


def test_the_page_says_how_far_tuning_has_come_and_does_not_blend_until_then(page, visitor, model_folder, tmp_path):
    model, profiles = model_folder("qwen3"), Profiles(tmp_path)
    fingerprint = Checkpoint.load(model).origin
    with profiles.claim(fingerprint), serving(model, tmp_path, "--tune") as client:
        store(client, [BOATS]).raise_for_status()
        page.goto(str(client.base_url))
        expect(page.locator("#tuning")).to_contain_text("being tuned (another server")
        turn = visitor.ask("When?")
        expect(turn.locator(".main .time")).to_contain_text("Full prefill")
        expect(turn.locator(".main .work")).to_contain_text("has not been measured")
        profiles.put(fingerprint, half_profile(model, fingerprint, 4).to_bytes())
        expect(page.locator("#tuning")).to_be_hidden()


def test_the_docs_page_sends_its_examples_as_they_stand(page, client):
    """An upload's form, a body and an address. test_search.py sends all the others."""
    page.goto(str(client.base_url.join("/docs")))
    for method, path in (("post", "/v1/documents/upload"), ("post", "/v1/documents"), ("get", "/v1/documents/{id}")):
        block = page.locator(f".opblock-{method}").filter(has=page.locator(f"[data-path='{path}']"))
        block.locator(".opblock-summary-control").click()
        block.get_by_role("button", name="Try it out").click()
        if path.endswith("upload"):
            table = {"name": "faq.csv", "mimeType": "text/csv", "buffer": b"id,text\n1,Dogs travel free.\n"}
            block.locator("input[type=file]").set_input_files(table)
        with page.expect_response("**/v1/**") as answered:
            block.get_by_role("button", name="Execute").click()
        assert answered.value.status == 200, answered.value.text()
    assert stored_text(client, "example", "1") == "Dogs travel free."
