"""What two replicas share, and what happens when a part of the cluster fails."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from storage.cluster.catalog import SharedCatalog
from storage.db import schema
from storage.document import Document
from tests.service import test_safety
from tests.service.test_jobs import MANY, finished
from tests.service.test_liveness import last_event
from tests.service.test_safety import endless_model  # noqa: F401
from tests.support.clusters import cluster, flags, objects, stopped
from tests.support.commands import command_json
from tests.support.servers import by_id, chat, sources, store, terminate_unnoticed, text, until

pytestmark = pytest.mark.slow

BLEND = {"mode": "blend", "ratio": 0.25}

test_keys = test_safety.test_every_route_but_the_polled_ones_needs_a_valid_key
test_tenants = test_safety.test_tenants_share_no_document_kv_search_result_prefix_or_learned_text
test_metrics = test_safety.test_metrics_count_what_the_answer_reports


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def keyed(backends, endless_model, folder, tmp_path_factory):  # noqa: F811
    config = tmp_path_factory.mktemp("config") / "kvblend.yaml"
    config.write_text("keys: [{name: ann, key: anns-key, collections: [teams], filter: {team: ops}}]")
    keys = ["--config", str(config), "--api-key", "red:one", "--api-key", "blue:two", "--api-key", "three"]
    with cluster(
        backends, endless_model, folder, *keys, "--spill-at", "3", "--dtype", "float32", "--audit-share", "1"
    ) as client:
        yield client


@pytest.fixture
def client(keyed):
    test_safety.use(keyed, "three")
    return keyed


def test_a_tenants_audits_are_listed_whichever_replica_made_them(client):
    test_safety.use(client, "two")
    before, documents = client.get("/v1/audits").json()["audits"], MANY[:6]
    store(client, documents, collection="audited").raise_for_status()
    for document in documents:
        chat(client, documents=by_id([document]), collection="audited", blend=BLEND).raise_for_status()
    until(lambda: client.get("/v1/audits").json()["audits"] >= before + len(documents))
    assert {client.get("/v1/audits").json()["data"][0]["collection"] for _ in range(6)} == {"audited"}


def test_a_response_is_known_to_its_tenant_on_every_replica(client):
    def follow(previous):
        body = {"input": "So?", "max_output_tokens": 1, "previous_response_id": previous}
        return client.post("/v1/responses", json=body)

    last = None
    for _ in range(8):
        last = follow(last).raise_for_status().json()["id"]
    assert {client.get(f"/v1/responses/{last}").json()["id"] for _ in range(6)} == {last}
    for deleted in [follow(None).json()["id"] for _ in range(4)]:
        client.delete(f"/v1/responses/{deleted}").raise_for_status()
        assert {client.get(f"/v1/responses/{deleted}").status_code for _ in range(4)} == {404}
    store(client, [Document("Soon gone.", "held")], collection="responses").raise_for_status()
    body = {"input": "So?", "max_output_tokens": 1, "documents": [{"id": "held"}], "collection": "responses"}
    holding = [client.post("/v1/responses", json=body).json()["id"] for _ in range(4)]
    client.delete("/v1/collections/responses").raise_for_status()
    assert {client.get(f"/v1/responses/{one}").status_code for one in holding} == {404}
    assert follow(last).status_code == 200
    test_safety.use(client, "two")
    assert follow(last).json()["error"]["code"] == "previous_response_not_found"


def test_a_keys_bounds_hold_on_every_replica(client):
    def put(name, team, document, **fields):
        given = {"id": name, "text": document.text, "metadata": {"team": team}}
        return client.post("/v1/documents", json={"documents": [given], "collection": "teams", **fields})

    put("theirs", "hr", MANY[7]).raise_for_status()
    test_safety.use(client, "anns-key")
    put("ours", "ops", MANY[8]).raise_for_status()
    job = put("later", "ops", MANY[9], wait=False).json()["id"]
    asked = {"collection": "teams", "blend": BLEND | {"prefix_cache": False}}
    for _ in range(4):
        assert put("theirs", "ops", MANY[8]).status_code == 403
        assert chat(client, documents=[{"id": "theirs"}], **asked).status_code == 404
        assert "miss" not in sources(chat(client, documents=[{"id": "ours"}], **asked))
        assert [one["id"] for one in client.get("/v1/jobs").json()["data"]] == [job]
    assert set(sources(chat(client, documents=[MANY[7].text], **asked))) == {"miss"}
    assert {one["collection"] for one in client.get("/v1/audits").json()["data"]} <= {"teams"}
    assert client.delete("/v1/collections/teams").json()["documents"] == 2


def answered(client):
    """How many answers each replica has finished."""
    families = {family.name: family.samples for family in text_string_to_metric_families(client.get("/metrics").text)}
    counts = {sample.labels["replica"]: 0 for sample in families.get("kvblend:kv_blocks", ())}
    for sample in families.get("kvblend:request_success", ()):
        counts[sample.labels["replica"]] += sample.value
    return counts


def copies(folder, key):
    return list(folder.glob(f"**/{key}.*"))


def stored_key(backends, client, document):
    """It asks the catalog, since what an earlier test left to be learned may add objects meanwhile."""
    store(client, [document]).raise_for_status()
    query = sa.select(schema.segments.c.key).join(schema.documents).where(schema.documents.c.id == document.id)
    with closing(SharedCatalog(client.address, None)) as catalog, catalog.database.transaction() as connection:
        key = connection.scalars(query).one()
    assert key in objects(backends, client.address)
    return key


def replica_processes(folder):
    """Those that hold a replica's folder."""
    taken, found = set(folder.glob("replicas/*/*/taken")), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found += [int(process.name) for link in list(process.glob("fd/*")) if link.resolve() in taken]
    return found


def test_requests_go_to_the_holder_until_it_is_overloaded_and_a_delete_reaches_every_copy(backends, client, folder):
    document = Document("The harbour master keeps the tide tables.", "tides")
    key, request = stored_key(backends, client, document), {"documents": by_id([document]), "blend": BLEND}
    before = answered(client)
    alone = [chat(client, f"Question {number}?", **request) for number in range(8)]
    assert sorted(count - before[replica] for replica, count in answered(client).items()) == [0, 8]
    assert len(copies(folder, key)) == 1

    with ThreadPoolExecutor(8) as pool:
        busy = list(pool.map(lambda n: chat(client, f"Question {n}?", max_tokens=300, **request), range(8)))
    assert {source for answer in busy for source in sources(answer)} - {"disk", "prefix"} == {"memory", "remote"}
    assert all(text(long)[:4] == text(short)[:4] for long, short in zip(busy, alone, strict=True))
    assert len(copies(folder, key)) == 2

    client.delete("/v1/documents/tides").raise_for_status()
    assert (copies(folder, key), key in objects(backends, client.address)) == ([], False)
    assert all(chat(client, **request).status_code == 404 for _ in range(4))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_replica(client, stream):
    test_safety.test_a_client_that_leaves_frees_the_engine(client, "/v1/chat/completions", stream)


def test_a_damaged_object_is_a_miss_and_is_rebuilt(backends, client, folder):
    document = Document("Gulls are not to be fed.", "gulls")
    key = stored_key(backends, client, document)
    (copy,), place = copies(folder, key), objects(backends, client.address)[key]
    sound = copy.read_bytes()
    backends.s3.put_object(Body=sound[:-9] + bytes(9), **place)
    copy.unlink()
    assert sources(chat(client, documents=by_id([document]), blend=BLEND)) == ["miss"]
    until(lambda: key in objects(backends, client.address))
    assert backends.s3.get_object(**place)["Body"].read()[-9:] == sound[-9:]


def test_both_replicas_work_on_a_job_and_compute_nothing_twice(client, folder):
    def on_disks():
        return [set(disk.glob("segments/*/*")) for disk in sorted(folder.glob("replicas/*/*"))]

    before = on_disks()
    job = finished(client, store(client, MANY, wait=False, collection="job").json())
    assert (job["status"], job["completed"]) == ("completed", len(MANY))
    first, second = ({path.name for path in now - old} for now, old in zip(on_disks(), before, strict=True))
    assert min(len(first), len(second)) > 10 * len(first & second)
    assert "miss" not in sources(chat(client, MANY[7].text[:80], collection="job", retrieve={"top_k": 2}, blend=BLEND))


def test_without_the_object_store_queries_answer_and_only_durable_writes_are_acknowledged(backends, client, folder):
    local, remote, new, late, gone = (Document(f"Notice {name}.", name) for name in ("a", "b", "c", "d", "e"))
    _, remote_key, gone_key = (stored_key(backends, client, document) for document in (local, remote, gone))
    copies(folder, remote_key)[0].unlink()
    with stopped(backends.objects):
        assert sources(chat(client, documents=by_id([local]), blend=BLEND)) == ["disk"]
        missed = chat(client, documents=by_id([remote]), blend=BLEND)
        assert sources(missed) == ["miss"]
        assert text(missed) == text(chat(client, documents=by_id([remote]), blend={"mode": "full"}))
        refused = store(client, [new])
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "store_unavailable")
        assert client.get("/v1/documents/c").status_code == 404
        job = store(client, [late], wait=False).json()
        client.delete("/v1/documents/e").raise_for_status()
        assert copies(folder, gone_key) == []
    assert finished(client, job)["status"] == "completed"
    until(lambda: gone_key not in objects(backends, client.address))
    until(lambda: store(client, [new]).status_code == 200)
    until(lambda: all(client.post("/v1/estimates", json={"documents": ["Any."]}).is_success for _ in range(12)))


def test_without_the_catalog_requests_get_503_until_it_is_back(backends, client):
    with stopped(backends.postgres):
        assert [store(client, [Document("Lost?", "f")]).status_code, client.get("/ready").status_code] == [503, 503]
        assert client.get("/health").status_code == 200
    assert store(client, [Document("Kept.", "f")]).status_code == 200


def test_a_replica_killed_under_load_loses_nothing_and_is_replaced(client, folder):
    acknowledged, done, numbers = [], threading.Event(), itertools.count()

    def load():
        while not done.is_set():
            document = Document(f"Crossing {(number := next(numbers))} left on time.", f"log/{number}")
            try:
                if store(client, [document], collection="log").status_code == 200:
                    acknowledged.append(document)
                    chat(client, documents=by_id([document]), collection="log", blend=BLEND)
            except httpx.TransportError:
                continue  # it was on the killed replica

    victim, _ = replica_processes(folder)
    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(load) for _ in range(3)]
        try:
            until(lambda: len(acknowledged) >= 12)
            os.kill(victim, signal.SIGKILL)
            until(lambda: len(acknowledged) >= 30)
        finally:
            done.set()
    for worker in workers:
        worker.result()
    for document in acknowledged:
        assert client.get(f"/v1/documents/{document.id}?collection=log").json()["text"] == document.text
        assert "miss" not in sources(chat(client, documents=by_id([document]), collection="log", blend=BLEND))
    until(lambda: len(answered(client)) == 2)
    assert len(list(folder.glob("replicas/*/*"))) == 2
    assert command_json("store", "verify", *flags(client.address))["ok"]


def test_no_log_line_has_users_text_and_sigterm_lets_an_answer_finish_or_gives_it_an_error(client, folder):
    client.get("/v1/documents/zebra?collection=zebra")
    chat(client, "zebra", documents=[{"id": "zebra"}])
    body = test_safety.HI | {"max_tokens": 600, "stream": True}
    with (
        client.stream("POST", "/v1/chat/completions", json=body | {"max_tokens": 999_000}) as endless,
        client.stream("POST", "/v1/chat/completions", json=body) as answer,
        ThreadPoolExecutor() as pool,
    ):
        ended = pool.submit(last_event, endless.iter_lines())
        terminate_unnoticed(client.process)
        *_, last, _ = filter(None, answer.iter_lines())
        assert ended.result()["error"]["code"] == "server_stopping"
    assert '"completion_tokens": 600' in last
    assert client.process.wait(120) == 0
    assert "zebra" not in "".join(client.log())
    assert replica_processes(folder) == []
