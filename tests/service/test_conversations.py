"""Conversations and escaped passages, over HTTP."""

import json
import time

import pytest

from storage.document import Document
from tests.support.rig import DOCUMENTS
from tests.support.servers import by_id, chat, learning_done, serving, sources, store, text, until

BLEND = {"mode": "blend", "ratio": 0.1}
TIMETABLE = Document("\n".join(f'{hour}:15 "Pétrel" to pier {hour % 3}' for hour in range(6, 22)), "timetable")


@pytest.fixture(scope="module")
def client(llama, tmp_path_factory):
    with serving(llama, tmp_path_factory.mktemp("store")) as client:
        store(client, [*DOCUMENTS, TIMETABLE])
        yield client


def account(answer):
    return answer.json()["blend"]


def test_every_answer_says_why_its_mode_ran_and_whether_it_is_exact(client):
    fields = {"documents": by_id(DOCUMENTS[::-1])}
    found = [
        account(chat(client)),
        account(chat(client, blend=BLEND, **fields)),
        account(chat(client, blend={"mode": "full"}, **fields)),
        account(chat(client, "Who built it?", **fields)),
    ]
    assert [(one["mode"], one["exact"], one["reason"]) for one in found] == [
        ("full", True, "The prompt has no known segment."),
        ("blend", False, "The request asked for blending."),
        ("full", True, "The request asked for full prefill."),
        ("full", True, "The prefix cache had the KV of all segments."),
    ]
    assert sources(chat(client, blend={"mode": "full", "prefix_cache": False}, **fields)).count("prefix") == 0


def test_a_server_makes_a_conversations_documents_exact_when_it_is_idle(llama, tmp_path):
    documents = [Document(f"{number}. {one.text}", f"{number}{one.id}") for number in range(3) for one in DOCUMENTS]
    messages = [{"role": "user", "content": "One?", "documents": by_id(documents)}]
    with serving(llama, tmp_path) as client:
        store(client, documents)
        first = chat(client, messages=messages, blend={"ratio": 0.02, "selector": "leading"})
        assert account(first)["mode"] == "blend"
        messages += [{"role": "assistant", "content": text(first)}, {"role": "user", "content": "Two?"}]

        def is_exact():
            time.sleep(1)
            return account(chat(client, messages=messages, blend={"ratio": 0.02, "selector": "leading"}))["exact"]

        until(is_exact)


@pytest.mark.parametrize("selector", ["full-view", "digest"])
@pytest.mark.parametrize("send", [json.dumps, lambda text: text.replace("\n", "\r\n")], ids=["json", "crlf"])
def test_a_passage_in_another_form_is_a_hit_at_once_and_wholly_once_learned(client, send, selector):
    prompt, options = f"Read {send(TIMETABLE.text)} and say: when?", BLEND | {"selector": selector}
    store(client, [TIMETABLE])
    first = chat(client, prompt, blend=options)
    learning_done(client)
    second = chat(client, prompt, blend=options)
    assert 0 < account(first)["missed_tokens"] < account(first)["reused_tokens"]
    assert account(second)["missed_tokens"] == 0
    assert [one["document_id"] for one in account(second)["segments"]] == [None]
    assert second.json()["usage"]["prompt_tokens"] == first.json()["usage"]["prompt_tokens"]
    client.delete("/v1/documents/timetable")
    assert sources(chat(client, prompt, blend=options)) == []
