"""Exact prefixes on the disk, through real servers."""

import random
import sqlite3
import time
from contextlib import closing

import pytest
import torch
import transformers

from service.measure.questions.question import sample_documents
from storage.catalog import upkeep
from storage.catalog.backup import back_up
from storage.catalog.catalog import Catalog
from storage.catalog.prefixes import keys_of_prefixes
from storage.document import Document
from tests.support import tiny
from tests.support.files import holds, stats_of
from tests.support.servers import chat, learning_done, server_process, serving, store, until

WORDS = " ".join(document.text for document in sample_documents()).split()
FLOAT32 = ("--dtype", "float32")
FULL = {"mode": "full"}


def prose(seed, words=520):
    """About a thousand of the tiny tokenizer's tokens."""
    return " ".join(random.Random(seed).choices([word for word in WORDS if word.isalpha()], k=words))


SYSTEM = prose("system")


def messages(question, system=SYSTEM):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def ask(client, question="Why?", system=SYSTEM, **fields):
    answer = chat(client, **{"messages": messages(question, system), "logprobs": True, "max_tokens": 4} | fields)
    return answer.raise_for_status().json()


def twice(client, **fields):
    for question in ("Who is there?", "Where to?"):
        ask(client, question, **fields)
    learning_done(client)


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def is_mostly_cached(answer):
    return answer["blend"]["exact"] and cached(answer) > answer["usage"]["prompt_tokens"] - 128


def log_probs(answer):
    return [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]]


def files(folder):
    return {path: stat.st_size for path, stat in stats_of(folder, "segments/*/*").items()}


def prefix_files(folder):
    """In the order in which they were entered, and without the segments that were learned beside them."""
    with closing(Catalog(folder)) as catalog, catalog.database.writing() as connection:
        keys = connection.exec_driver_sql("SELECT key FROM learned ORDER BY passage").scalars().all()
        of_prefixes = keys_of_prefixes(connection)
        return [catalog.disk.path(key) for key in keys if key in of_prefixes]


def prefix_bytes(folder):
    with closing(Catalog(folder)) as catalog:
        return upkeep.stats(catalog, None)["prefix_bytes"]


def stock_log_probs(folder, given, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens, found = tokenizer.apply_chat_template(given, add_generation_prompt=True)["input_ids"], []
    for _ in range(count):
        with torch.no_grad():
            best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens, found = [*tokens, int(best.indices)], [*found, float(best.values)]
    return found


@pytest.mark.parametrize("variant", tiny.CORE_VARIANTS)
def test_after_a_restart_a_system_prompt_is_read_and_gives_the_stock_answer(model_folder, tmp_path, variant):
    model = model_folder(variant)
    with serving(model, tmp_path, *FLOAT32) as client:
        ask(client, "Why is it late?")
        learning_done(client)
        assert not files(tmp_path)
        ask(client, "Why is it early?")
    with serving(model, tmp_path, *FLOAT32) as client:
        answer = ask(client, "How far?")
    assert answer["blend"]["exact"]
    assert cached(answer) > answer["usage"]["prompt_tokens"] - 20
    found = log_probs(answer)
    assert found == pytest.approx(stock_log_probs(model, messages("How far?"), len(found)), abs=2e-4)


@pytest.mark.parametrize("options", [FLOAT32, ("--dtype", "bfloat16"), ("--int8-pool",)], ids=str)
def test_what_is_read_gives_the_very_numbers_that_the_pool_gave(llama, tmp_path, options):
    tokens = random.Random(0).choices(range(10, 600), k=640)

    def complete(client, last):
        body = {"prompt": [*tokens, last, 9, 8], "max_tokens": 4, "temperature": 0, "logprobs": 3}
        answer = client.post("/v1/completions", json=body).raise_for_status().json()
        return cached(answer), answer["choices"][0]["logprobs"]

    with serving(llama, tmp_path, *options) as client:
        complete(client, 11)
        from_pool = complete(client, 12)
    with serving(llama, tmp_path, *options) as client:
        assert complete(client, 12) == from_pool
    assert from_pool[0] == 640


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_it_outlives_a_process_that_is_stopped_at_once_or_killed_later(llama, tmp_path, is_killed):
    with server_process(llama, tmp_path) as client:
        ask(client, "Who?")
        ask(client, "Where?")
        if is_killed:
            learning_done(client)
            client.process.kill()
    with server_process(llama, tmp_path) as client:
        assert is_mostly_cached(ask(client))


def test_it_is_read_after_an_eviction_and_in_part(llama, tmp_path):
    with serving(llama, tmp_path, "--max-model-len", "1500", "--kv-pool-size", "1800KB", *FLOAT32) as client:
        twice(client)
        for seed in range(3):
            ask(client, system=prose(seed), store=False)
        whole = ask(client)
        assert is_mostly_cached(whole)
        assert cached(ask(client, system=prose(0))) < 64
    with serving(llama, tmp_path, *FLOAT32) as client:
        assert 0.2 < cached(ask(client, system=SYSTEM[: len(SYSTEM) // 3] + prose(4, 200))) / cached(whole) < 0.4
        assert cached(ask(client, blend={"prefix_cache": False})) == 0


def test_it_serves_only_its_tenant_salt_bounds_and_arithmetic(llama, tmp_path):
    config, folder = tmp_path / "keys.yaml", tmp_path / "store"
    config.write_text(
        "keys: [{name: a, key: one}, {name: b, key: two, tenant: other}, {name: c, key: three, collections: [wiki]}]"
    )

    def with_key(client, key):
        client.headers["Authorization"] = f"Bearer {key}"
        return client

    with serving(llama, folder, "--config", str(config), *FLOAT32) as client:
        twice(with_key(client, "one"))
    with serving(llama, folder, "--config", str(config), *FLOAT32) as client:
        assert cached(ask(with_key(client, "two"))) == cached(ask(with_key(client, "three"))) == 0
        assert cached(ask(with_key(client, "one"), cache_salt="pepper")) == 0
        assert is_mostly_cached(ask(client))
    for other in (("--dtype", "bfloat16"), (*FLOAT32, "--quantization", "int8")):
        with serving(llama, folder, *other) as client:
            assert cached(ask(client)) == 0


def test_nothing_is_written_where_nothing_may_be_learned(llama, tmp_path):
    with serving(llama, tmp_path, "--no-learn") as client:
        twice(client)
    with serving(llama, tmp_path) as client:
        twice(client, store=False)
        ask(client, blend=FULL)  # and those two were no first use
        history = [{"role": "user", "content": prose("private")}]
        for _ in range(3):
            answer = ask(client, messages=history, blend=FULL)
            history += [answer["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    assert not files(tmp_path)
    assert not holds(tmp_path, SYSTEM[100:140])


@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
def test_a_damaged_file_is_a_miss_and_is_written_again(model_folder, tmp_path, variant):
    model = model_folder(variant)
    with serving(model, tmp_path, *FLOAT32) as client:
        twice(client)
        expected = ask(client)
    victim = prefix_files(tmp_path)[5]
    victim.write_bytes(victim.read_bytes()[:-4] + b"flaw")
    with closing(Catalog(tmp_path)) as catalog:
        assert [victim.name in one.file for one in upkeep.verify(catalog, "default", iter)] == [True]
    with serving(model, tmp_path, *FLOAT32) as client:
        answer = ask(client)
        assert cached(answer) <= 5 * 64
        assert log_probs(answer) == pytest.approx(log_probs(expected), abs=2e-4)
        until(lambda: list(tmp_path.glob("damaged/*")))
        ask(client, "And now?")
    with serving(model, tmp_path, *FLOAT32) as client:
        assert is_mostly_cached(ask(client))


@pytest.mark.parametrize("mode", ["full", "auto"])
def test_a_document_that_is_asked_about_whole_is_exact_after_a_restart(llama, tmp_path, mode, small_gains_count):
    named = {"system": "Be brief.", "documents": [{"id": "story"}]}
    with serving(llama, tmp_path) as client:
        store(client, [Document(prose("story", 650), "story")])
        exact = [
            ask(client, question, blend={"mode": mode}, **named)["blend"]["exact"] for question in ("Who?", "How?")
        ]
        assert exact == [mode == "full"] * 2
        until(lambda: prefix_bytes(tmp_path))
    with serving(llama, tmp_path) as client:
        assert not ask(client, blend={"mode": "blend", "ratio": 0.2}, **named)["blend"]["exact"]
        assert is_mostly_cached(ask(client, **named))


@pytest.mark.parametrize("way", ["deleted", "replaced", "stored later", "tiny"])
def test_a_documents_kv_leaves_with_it_and_the_system_prompt_stays(llama, tmp_path, way):
    system, text = prose("short", 330), "4711" if way == "tiny" else prose("secret", 150)
    with serving(llama, tmp_path) as client:
        twice(client, system=system, blend=FULL)
        without, count = prefix_bytes(tmp_path), len(files(tmp_path))
        store(client, [Document("Of something else entirely.", "other")])
        if way != "stored later":
            store(client, [Document(text, "secret")])
        for question in ("Who?", "Where?"):
            if way == "stored later":
                ask(client, f"{text} {question}", system, blend=FULL)
            else:
                ask(client, f"{prose('more', 60)} {question}", system, blend=FULL, documents=[{"id": "secret"}])
        learning_done(client)
        store(client, [Document(text, "secret")])
        whole = prefix_bytes(tmp_path)
        client.delete("/v1/documents/other").raise_for_status()
        assert prefix_bytes(tmp_path) == whole > without > 0
        if way == "replaced":
            store(client, [Document("New words.", "secret")])
        else:
            client.delete("/v1/documents/secret").raise_for_status()
        assert prefix_bytes(tmp_path) == without
        assert len(files(tmp_path)) == count + (1 if way == "replaced" else 0)
        assert not holds(tmp_path, prose("more", 60)[100:140])
        assert not holds(tmp_path, prose("secret", 150)[100:140])


def test_a_rows_cells_leave_with_it_where_it_opens_the_prompt(llama, tmp_path):
    cells = {name: prose(name, 30) for name in ("address", "notes", "history")}
    row = {"id": "people.csv#1", "source": "people.csv", "text": prose("row", 250), "metadata": cells}
    named = {"documents": [{"id": row["id"]}]}
    instructed = [{"role": "system", "content": "Be brief.", **named}, {"role": "user", "content": "Who?"}]
    with serving(llama, tmp_path) as client:
        client.post("/v1/documents", json={"documents": [row]}).raise_for_status()
        for _ in range(2):
            body = {"prompt": "Who?", "max_tokens": 1, "blend": FULL, **named}
            client.post("/v1/completions", json=body).raise_for_status()
            ask(client, messages=instructed, blend=FULL)
        learning_done(client)
        assert prefix_bytes(tmp_path)
        client.delete("/v1/documents/people.csv%231").raise_for_status()
        assert not prefix_bytes(tmp_path)
        assert not holds(tmp_path, cells["address"][:40])


@pytest.mark.parametrize("way", ["learned", "response"])
def test_it_goes_with_learned_text_and_with_a_stored_response(llama, tmp_path, way):
    def respond(client, question):
        body = {"input": f"{SYSTEM} {question}", "max_output_tokens": 16, "blend": FULL}
        return client.post("/v1/responses", json=body).raise_for_status().json()["id"]

    with serving(llama, tmp_path) as client:
        first, _ = respond(client, "Who?"), respond(client, "Where?")
        learning_done(client)
        assert holds(tmp_path, SYSTEM[100:140])
        client.delete("/v1/learned" if way == "learned" else f"/v1/responses/{first}").raise_for_status()
        assert not holds(tmp_path, SYSTEM[100:140])
        assert not files(tmp_path)
        respond(client, "Why?")
    assert not files(tmp_path)


def test_it_keeps_its_start_under_the_cap_stays_out_of_backups_and_expires(llama, tmp_path):
    folder = tmp_path / "store"
    with serving(llama, folder) as client:
        twice(client, blend=FULL)
    saved = files(folder)
    back_up(folder, tmp_path / "backup")
    assert not holds(tmp_path / "backup", SYSTEM[100:140])
    with closing(Catalog(folder)) as catalog:
        upkeep.collect_garbage(catalog)
    assert files(folder) == saved
    with serving(llama, folder, "--max-learned-size", str(10 * max(saved.values()))) as client:
        learning_done(client)
        assert cached(ask(client, blend=FULL)) == 10 * 64
    assert len(files(folder)) == 10
    with closing(sqlite3.connect(folder / "catalog.sqlite")) as connection, connection:
        connection.execute("UPDATE learned SET used = ?", [time.time() - 8 * 24 * 3600])
    with closing(Catalog(folder)) as catalog:
        catalog.tidy()
    assert not files(folder)
    assert not holds(folder, SYSTEM[100:140])
