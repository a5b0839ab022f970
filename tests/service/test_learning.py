"""Learning from traffic, on a real server. Each test has a salt of its own, and so starts with nothing learned."""

import random
from contextlib import closing

import pytest

from service.measure.questions.question import sample_documents
from storage.catalog import upkeep
from storage.catalog.backup import back_up, restore
from storage.catalog.catalog import Catalog
from storage.catalog.prefixes import keys_of_prefixes
from storage.db import schema
from storage.document import Document
from tests.service.test_matching import FORMS
from tests.support.files import holds, stats_of
from tests.support.servers import chat, learning_done, metric, serving, sources, store, until

SAMPLE = [document.text for document in sample_documents()]
PASSAGES = [f"{text[:200].strip()}\n\n{text[200:380].strip()}" for text in SAMPLE[:6]]
BLEND = {"mode": "blend", "explain": True}


@pytest.fixture
def ask(client, request):
    def ask(question="Why?", *, wait=True, **fields):
        answer = chat(client, question, **{"cache_salt": request.node.name, "blend": BLEND, "max_tokens": 1} | fields)
        answer.raise_for_status()
        if wait:
            learning_done(client)
        return answer

    return ask


def files(folder):
    """Less those of saved prefixes, since two shuffled prompts may begin alike."""
    found = stats_of(folder, "segments/*/*")
    with closing(Catalog(folder)) as catalog, catalog.database.transaction() as connection:
        prefixes = keys_of_prefixes(connection)
    return {path: stat.st_size for path, stat in found.items() if path.stem not in prefixes}


def hits(answer):
    return [segment["text"] for segment in answer.json()["blend"]["segments"] if segment["source"] != "miss"]


@pytest.mark.parametrize("wait", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["langchain", "llamaindex", "open-webui"])
def test_recurring_passages_become_hits_and_shuffling_does_not_grow_the_store(client, ask, folder, form, wait):
    chance = random.Random(form)

    def shuffled(number):
        return FORMS[form](chance.sample(PASSAGES, len(PASSAGES))) + f"\n\nQuestion {number}?"

    before = files(folder)
    ask(shuffled(0))
    assert files(folder) == before
    for number in range(1, 4):
        ask(shuffled(number), wait=wait)
    learning_done(client)
    learned = files(folder)
    assert len(learned) - len(before) <= len(PASSAGES) + 2
    found = ["".join(hits(ask(shuffled(number)))) for number in range(4, 12)]
    assert sum(map(len, found)) > 0.95 * len(found) * len("".join(PASSAGES))
    assert "Question" not in "".join(found)
    # A part that was learned behind a client's numbering is learned once more, when that number is absent.
    assert len(files(folder)) - len(learned) <= (0 if form == "langchain" else 3)


def test_the_same_prompt_twice_teaches_its_passages_but_not_its_question(ask):
    question = "\n\nWhich of the ferries that are described above would carry the most cars on a day with high wind?"
    for _ in range(2):
        ask("\n\n".join(PASSAGES) + question)
    found = "".join(hits(ask("\n\n".join(PASSAGES[::-1]) + question)))
    assert len(found) > 0.75 * len("".join(PASSAGES))
    assert "high wind" not in found


def test_a_context_that_comes_back_in_the_same_order_is_blended(ask):
    for number in range(3):
        answer = ask("\n\n".join([*PASSAGES, f"Question {number}?"]))
    assert PASSAGES[-1][:150] in "".join(hits(answer))


def test_a_system_prompt_stays_exact(ask):
    for number in range(4):
        messages = [{"role": "system", "content": SAMPLE[7]}, {"role": "user", "content": f"Question {number}?"}]
        answer = ask(messages=messages).json()
    assert answer["blend"]["segments"] == []
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > answer["usage"]["prompt_tokens"] - 15


def test_a_conversations_history_is_not_learned(ask, folder):
    before, messages = files(folder), []
    for text in PASSAGES[:3]:
        messages.append({"role": "user", "content": text})
        ask(messages=messages)
        messages.append({"role": "assistant", "content": "I see."})
    assert files(folder) == before


def test_inline_documents_and_marked_segments_are_learned_at_first_sight_within_their_salt(client, ask):
    request = {"documents": [SAMPLE[8], "Short."], "blend": BLEND | {"separator": "|"}}
    learned = metric(client, "learned_tokens_total")
    first = ask("Read|A marked one.|Why?", **request)
    assert sources(first) == ["miss"] * 3
    assert metric(client, "learned_tokens_total") - learned == pytest.approx(
        first.json()["blend"]["missed_tokens"], abs=2
    )
    assert sources(ask("Read|A marked one.|Why?", **request)) == ["disk"] * 3
    assert hits(ask(f"{SAMPLE[8]}\n\nWhy?")) == [SAMPLE[8]]
    assert sources(ask(f"{SAMPLE[8]}\n\nWhy?", cache_salt="another")) == []


def test_a_deleted_document_takes_its_learned_kv_along_and_does_not_come_back(client, ask, folder):
    before = files(folder)
    ask(documents=[SAMPLE[9]], cache_salt="")
    store(client, [Document(SAMPLE[9], "gone")])
    assert sources(ask(documents=[{"id": "gone"}])) == ["miss"]
    assert sources(ask(documents=[{"id": "gone"}])) == ["disk"]
    for number in range(3):
        ask(f"{number} {SAMPLE[9]} {number}", wait=False)
    client.delete("/v1/documents/gone").raise_for_status()
    learning_done(client)
    assert files(folder) == before


def test_learned_text_is_left_out_of_a_backup(client, ask, folder, tmp_path):
    store(client, [Document("The zebracode is stored.", "backed-up")]).raise_for_status()
    ask(documents=[f"The okapicode is learned. {SAMPLE[11]}"])
    back_up(folder, backup := tmp_path / "backup")
    assert (holds(folder, "okapicode"), holds(backup, "okapicode")) == (True, False)
    assert (backup.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o600, [backup])
    restore(backup, tmp_path / "new")
    with closing(Catalog(tmp_path / "new")) as new:
        assert new.get("default", "default", ["backed-up"])["backed-up"].text == "The zebracode is stored."
        assert list(upkeep.verify(new, None, iter)) == []


def test_learned_text_is_forgotten_after_a_week_unused(ask, folder):
    def wait(days):
        with closing(Catalog(folder)) as catalog, catalog.database.writing() as connection:
            connection.execute(schema.learned.update().values(used=schema.learned.c.used - days * 24 * 3600))

    used, unused = f"The tapircode is used. {SAMPLE[2][:200]}", f"The quaggacode is not. {SAMPLE[3][:200]}"
    ask(documents=[used, unused])
    wait(days=6)
    before = files(folder)
    assert sources(ask(documents=[used])) == ["disk"]
    assert holds(folder, "quaggacode")
    wait(days=2)
    until(lambda: not holds(folder, "quaggacode"))
    assert len(files(folder)) < len(before)
    assert hits(ask(documents=[unused, used])) == [used]


def test_the_cap_holds_spares_documents_and_outlives_a_restart(llama, tmp_path):
    with serving(llama, tmp_path, "--max-learned-size", "250KB") as client:
        store(client, [Document(SAMPLE[10], "kept")])
        kept = files(tmp_path)
        for text in PASSAGES:
            chat(client, documents=[text])
            learning_done(client)
            assert 0 < sum(files(tmp_path).values()) - sum(kept.values()) <= 250_000
    with serving(llama, tmp_path, "--no-learn") as client:
        before = files(tmp_path)
        for _ in range(3):
            answer = chat(client, documents=[PASSAGES[0], PASSAGES[-1]], blend=BLEND)
            learning_done(client)
        assert (hits(answer), files(tmp_path)) == ([PASSAGES[-1]], before)
    with serving(llama, tmp_path, "--max-learned-size", "0") as client:
        learning_done(client)
        assert files(tmp_path) == kept
