"""Text comes first, and KV follows demand."""

import itertools
import random
from collections import OrderedDict
from contextlib import closing, suppress

import pytest

from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.errors import StoreFullError
from storage.keys import place_of
from storage.kv import heat
from storage.kv.ledger import Owner
from tests.support.servers import by_id, chat, learning_done, metric, serving, sources, store, until
from tests.support.synthetic import rows_of

NOTES = [
    Document(f"Note {n}: boat{n} leaves from pier {n} at noon, unless fog closes it.", f"n{n}") for n in range(10, 30)
]
BLEND = {"mode": "blend", "prefix_cache": False}


def with_kv(client):
    return {one["id"] for one in client.get("/v1/documents").json()["data"] if one["kv_tokens"] == one["tokens"]}


def found(client, query):
    return [hit["text"] for hit in client.post("/v1/search", json={"query": query, "top_k": 1}).json()["data"]]


def use(client, documents, times=1):
    for _ in range(times):
        answer = chat(client, documents=by_id(documents), blend=BLEND, max_tokens=1)
    learning_done(client)
    return sources(answer)


def room_for(client, count):
    (estimate,) = client.post("/v1/estimates", json={"documents": [NOTES[0].text]}).json()["data"]
    return str(int((count + 0.5) * estimate["bytes"]))


@pytest.mark.parametrize("wait", [True, False])
def test_text_without_kv_is_found_at_once_and_gets_its_kv_when_it_is_asked_for(llama, tmp_path, wait):
    with serving(llama, tmp_path, "--no-learn") as client:
        answer = store(client, NOTES, kv=False, wait=wait).json()
        assert answer["data"][0]["kv_tokens"] == 0 if wait else answer["status"] == "completed"
        assert (with_kv(client), use(client, NOTES[:1]), use(client, NOTES[:1])) == (set(), ["miss"], ["disk"])
        assert found(client, "boat17") == [NOTES[7].text]
        learning_done(client)
        assert with_kv(client) == {"n10", "n17"}


def test_a_jobs_documents_and_an_edit_are_found_before_any_kv_is_computed(llama, tmp_path, monkeypatch):
    def never(*_):
        while True:
            yield

    with serving(llama, tmp_path) as client:
        store(client, NOTES[:1])
        monkeypatch.setattr("blender.method.precompute.Precomputer.compute", never)
        job = store(client, [Document("The walrus has moved in.", "n10"), *NOTES[1:]], wait=False).json()
        assert (found(client, "walrus"), found(client, "boat10")) == (["The walrus has moved in."], [])
        assert (with_kv(client), metric(client, "store_kv_bytes")) == (set(), 0)
        client.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
        assert found(client, "boat29") == [NOTES[-1].text]


def test_nothing_cold_evicts_what_is_hot_also_after_a_restart(llama, tmp_path):
    with serving(llama, tmp_path / "sizing") as client:
        options = ["--max-store-size", room_for(client, 4), "--memory-cache-size", "0"]
    with serving(llama, tmp_path, *options) as client:
        job = store(client, NOTES[:12], wait=False).json()["id"]
        until(lambda: client.get(f"/v1/jobs/{job}").json()["status"] == "completed")
        assert (with_kv(client), metric(client, "store_evictions_total")) == ({"n10", "n11", "n12", "n13"}, 0)
        use(client, NOTES[8:11], times=3)
    hot = {"n18", "n19", "n20"}
    with serving(llama, tmp_path, *options) as client:
        for note in NOTES[:8]:
            use(client, [note])
        assert with_kv(client) == {*hot, "n17"}
        waited = store(client, NOTES[12:]).json()["data"]
        assert [bool(one["kv_tokens"]) for one in waited] == [True] + [False] * 7
        assert (with_kv(client), found(client, "boat29")) == ({*hot, "n22"}, [NOTES[-1].text])


def test_a_segment_that_is_larger_than_the_cap_is_stored_without_its_kv(llama, tmp_path):
    with serving(llama, tmp_path, "--max-store-size", "1KB") as client:
        assert store(client, NOTES[:1]).json()["data"][0]["kv_tokens"] == 0
        assert use(client, NOTES[:1], times=2) == ["miss"]


def test_two_uses_are_as_hot_as_one_a_day_later_and_old_ones_fade():
    now, day = 1e9, heat.HALF_LIFE_SECONDS
    assert heat.added(now, now) == pytest.approx(now + day)
    assert heat.added(heat.NEVER_USED, now) == now
    assert (
        next(n for n, one in enumerate(itertools.accumulate([now - 4 * day] * 99, heat.added), 1) if one > now + 1)
        == 17
    )


@pytest.mark.slow
def test_under_zipf_demand_it_comes_near_the_best_fixed_choice_and_outlasts_a_scan(tmp_path):
    words, chance = [f"w{number}" for number in range(200)], random.Random(0)
    keys, weights = [row.key for row in rows_of(" ".join(words))], [1 / rank for rank in range(1, 201)]
    recent = OrderedDict()
    with closing(Catalog(tmp_path)) as catalog:
        catalog.settings(max_size=20 * 100)
        catalog.put("t", "c", [(Document(word, word), rows_of(word)) for word in words])

        def hit_shares(asked):
            hits = []
            for key in asked:
                hits.append((catalog.disk.has(key), recent.pop(key, False)))
                recent[key] = True
                if len(recent) > 20:
                    recent.popitem(last=False)
                catalog.disk.note_use(key)
                if not hits[-1][0]:
                    owner = Owner(place_of("t"), heat=catalog.heats([key])[key])
                    with suppress(StoreFullError):
                        catalog.disk.write(key, bytes(100), owner)
            return [sum(column) / len(hits) for column in zip(*hits, strict=True)]

        hit_shares(chance.choices(keys, weights, k=500))
        hit_shares(keys[::-1][:180])
        ours, least_recent = hit_shares(chance.choices(keys, weights, k=400))
    assert ours > max(least_recent + 0.05, sum(weights[:20]) / sum(weights) - 0.1)
