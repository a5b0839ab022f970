"""Works the playground in a browser, as a visitor would."""

import json

from playwright.sync_api import expect

# Once `window.holding` is set, the next answer stalls after its first chunks until `window.release()`.
_HOLDING = """
const send = window.fetch;
window.fetch = async (path, request) => {
    const response = await send(path, request);
    if (!window.holding || !path.endsWith("chat/completions")) return response;
    window.holding = false;
    const events = (await response.text()).split(/(?<=\\n\\n)/);
    const start = (stream) => {
        const pass = (some) => stream.enqueue(new TextEncoder().encode(some.join("")));
        pass(events.slice(0, 4));
        window.release = () => pass(events.slice(4));
        request.signal.addEventListener("abort", () => stream.error(request.signal.reason));
    };
    return new Response(new ReadableStream({ start }));
};
"""
_DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    document.querySelector("section").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


class Visitor:
    """`sent` has the page's chat requests. The server's model is random, so `words` can bind what it says next."""

    def __init__(self, page):
        self.page, self.sent, self.words, self.most_tokens = page, [], [], 12
        page.add_init_script(_HOLDING)
        page.route("**/chat/completions", self._steer)

    def _steer(self, route):
        body = route.request.post_data_json
        self.sent.append(body)
        steering = {"max_tokens": self.most_tokens, "ignore_eos": True}
        if self.words:
            steering = {"structured_outputs": {"choice": [self.words.pop(0)]}, "max_tokens": 500}
        route.continue_(post_data=json.dumps(body | steering))

    @property
    def said(self):
        """The texts of the last request's messages."""
        return [message["content"] for message in self.sent[-1]["messages"]]

    def turn(self, index=-1):
        return self.page.locator(".turn").nth(index)

    def enter(self, label, value):
        field = self.page.get_by_label(label, exact=True)
        field.fill(value)
        field.press("Enter")

    def wait(self):
        expect(self.page.locator(".turn[aria-busy=true]")).to_have_count(0)

    def ask(self, question, answer=None):
        count = self.page.locator(".turn").count()
        if answer:
            self.words.append(answer)
        self.enter("Question", question)
        expect(self.page.locator(".turn")).to_have_count(count + 1)
        self.wait()
        return self.turn(count)

    def ask_and_hold(self, question, answer):
        self.page.evaluate("window.holding = true")
        self.words.append(answer)
        self.enter("Question", question)
        expect(self.turn().locator(".main .answer")).to_contain_text(answer[0])

    def press(self, name, turn=None):
        (turn or self.page).get_by_role("button", name=name).click()
        self.wait()

    def drop(self, name, text):
        self.page.evaluate(_DROP, [name, text])

    def expect_listed(self, *names):
        expect(self.page.locator("#documents .name")).to_have_text(list(names))
