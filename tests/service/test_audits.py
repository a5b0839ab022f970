"""Audits over HTTP, and the budgets that follow from them."""

import asyncio
import json
import random
from dataclasses import replace
from unittest.mock import Mock

import pytest

from blender.engine.auditor import Audit
from blender.loading.checkpoint import Checkpoint
from blender.method.verdict import Verdict
from blender.prompt import Prompt
from blender.settings import BlendSettings, Rules, Sampling
from service.answers.answering import Query
from service.answers.parsing import Parsing
from service.runtime.audits import AuditList, Audits
from service.runtime.budgets import Budgets
from storage.keys import Scope
from storage.search.bounds import spell_bounds
from tests.support.rig import DOCUMENTS, half_profile
from tests.support.servers import by_id, chat, metric, serving, store, until

SCATTERED = {"mode": "blend", "selector": "leading"}
BAD, GOOD = 6, 0.3


def audits(client):
    return client.get("/v1/audits").json()


def test_audits_raise_one_collections_ratio_to_exact_prefill_and_bring_it_back(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("blender.engine.thread._SPARE_AFTER_SECONDS", 0.01)

    def ratio(collection="ferries", **blend):
        answer = chat(client, documents=by_id(DOCUMENTS), collection=collection, blend=SCATTERED | blend)
        return answer.json()["blend"]["ratio"]

    strict = half_profile(llama, Checkpoint.load(llama).origin, 4).model_copy(update={"kl_budget": 1e-6})
    (tmp_path / "strict.json").write_bytes(strict.to_bytes())
    bound = [{"name": "bound", "key": "bound-key", "tenant": "red", "collections": ["own"]}]
    (tmp_path / "config.yaml").write_text(json.dumps({"keys": bound}))
    options = [
        "--config",
        str(tmp_path / "config.yaml"),
        "--audit-share",
        "1",
        "--profile",
        str(tmp_path / "strict.json"),
    ]
    with serving(llama, tmp_path / "store", *options, "--api-key", "red:one", "--api-key", "blue:two") as client:
        for key, collection in [("two", "ferries"), ("one", "other"), ("one", "ferries")]:
            client.headers["Authorization"] = f"Bearer {key}"
            store(client, DOCUMENTS, collection=collection).raise_for_status()
        client.headers["X-Request-Id"], served = "mine", []
        until(lambda: served.append(ratio()) or served[-1] == 1)
        assert list(dict.fromkeys(served)) == [0.5, 0.6, 0.8, 1]
        found = audits(client)
        assert (found["added_ratio"], found["collections"]) == (0, {"ferries": 1})
        assert found["audits"] >= len(found["data"]) > 8
        assert found["mean_kl"] > 1e-3
        assert {(one["request_id"], one["collection"]) for one in found["data"]} == {("mine", "ferries")}
        assert not any(word in json.dumps(found) for word in (DOCUMENTS[0].id, "cars"))
        assert metric(client, "audit_kl_count") >= found["audits"] <= metric(client, "audits_total")
        assert metric(client, "audit_raised_requests_total") == sum(one > 0.5 for one in served)
        other_order = chat(client, documents=by_id(DOCUMENTS[::-1]), collection="ferries").json()["blend"]
        assert (other_order["exact"], other_order["reason"][:6]) == (True, "Audits")
        assert (ratio("other"), ratio(ratio=0.25)) == (0.5, 0.25)

        client.headers["Authorization"] = "Bearer two"
        assert (audits(client)["audits"], ratio()) == (0, 0.5)
        client.headers["Authorization"] = "Bearer one"
        monkeypatch.setattr("service.runtime.audits.cost_of", lambda *_, **__: 0)
        until(lambda: ratio() == 0.5)

        client.headers["Authorization"] = "Bearer bound-key"
        store(client, DOCUMENTS, collection="own").raise_for_status()
        assert [audits(client)[field] for field in ("data", "audits", "collections")] == [[], 0, {}]
        until(lambda: ratio("own") and audits(client)["audits"])
        assert {one["collection"] for one in audits(client)["data"]} == {"own"}


def test_no_answer_is_audited_at_share_zero(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("blender.engine.auditor.Auditor.add", pytest.fail)
    with serving(llama, tmp_path, "--audit-share", "0") as client:
        store(client, DOCUMENTS)
        assert chat(client, documents=by_id(DOCUMENTS), blend=SCATTERED).json()["blend"]["reused_tokens"]
        assert (audits(client)["data"], audits(client)["mean_kl"]) == ([], None)


def test_a_key_neither_moves_nor_feels_the_ratio_of_a_collection_outside_its_bounds():
    free, bound = Scope("red"), Scope("red", bounds=spell_bounds(["own"], None))
    keeper = Audits(share=1, kl_budget=lambda: 1, metrics=Mock())

    async def added_ratio(scope, times=1, disagrees=False):
        """Of the last of so many requests that name the collection "ferries". Each is audited."""
        query = Query([Prompt((5, 6), scope=scope)], BlendSettings(), Sampling(), [], 1, None, Rules(), Parsing(), 0)
        for _ in range(times):
            applied, order = keeper.apply(replace(query, collection="ferries"))
            order.report(Audit(2, 1, alike=False, served=Verdict(kl=0, disagrees=disagrees), milder=None))
            await asyncio.sleep(0)  # the report reaches the event loop
        return applied.blend.added

    async def requests():
        assert await added_ratio(free, times=3) == await added_ratio(bound, times=3) == 0
        assert await added_ratio(free, times=5, disagrees=True) == 0.1
        assert await added_ratio(bound) == 0
        await added_ratio(bound, times=6, disagrees=True)
        assert await added_ratio(free) == 0.1

    asyncio.run(requests())


def levels(budgets, costs_at, collections):
    """`costs_at` gives an audit's cost at a level."""
    found = []
    for collection in collections:
        found.append(level := budgets.level(collection))
        budgets.learn(collection, level, costs_at(level), costs_at(level - 1) if level else None)
    return found


def test_a_budget_settles_at_the_lowest_level_that_is_within_it_and_never_tries_one_below_on_users():
    found = levels(Budgets(), lambda level: BAD if level < 2 else GOOD, ["a"] * 300)
    assert set(found[20:]) == {2}


def test_a_rare_disagreement_seldom_raises_a_budget():
    chance = random.Random(0)
    found = levels(Budgets(), lambda _: BAD if chance.random() < 0.04 else chance.expovariate(1.4), ["a"] * 5000)
    assert sum(map(bool, found)) < 0.05 * len(found)


def test_many_small_collections_are_judged_together_and_a_proven_one_keeps_its_own_budget():
    levels(budgets := Budgets(), lambda _: GOOD, ["proven"] * 5)
    assert levels(budgets, lambda level: BAD if level < 3 else 0, map(str, range(30)))[-1] == 3
    assert (budgets.level("new"), budgets.level("proven")) == (3, 0)
    assert levels(budgets, lambda _: GOOD, map(str, range(30, 2000)))[-1] == 0
    assert len(budgets.collections) == 1024


def test_replicas_lists_add_up():
    one, other = AuditList([], 1, 1, 0.4, 0, {"a": 1, "b": 0}), AuditList([], 3, 0, 0.2, 0.1, {"a": 0.1, "b": 0.3})
    none = AuditList([], 0, 0, None, 0, {})
    assert AuditList.merged([one, other, none]) == AuditList([], 4, 1, pytest.approx(0.25), 0.1, {"a": 1, "b": 0.3})
