"""The catalog in PostgreSQL beside the one in SQLite, and the commands on a cluster's store."""

import asyncio
import json
import logging
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from botocore.exceptions import ClientError

from benchmarks.backends import program
from blender.work import finish
from service.ingestion.committing import Committer
from service.measure.questions.question import sample_documents
from storage.catalog.catalog import Catalog, SegmentRow
from storage.catalog.view import View
from storage.cluster import signs, upkeep
from storage.cluster.catalog import SharedCatalog
from storage.document import Document, Passage
from storage.errors import IdTakenError, NameTooLongError, StoreError, UnreachableError
from storage.keys import Scope, place_of
from storage.kv.ledger import Owner
from storage.search.anchors import anchors_of
from storage.search.filters import parse_filter
from tests.service import test_saved_prefixes as saved_prefixes
from tests.service.test_access import check_catalog
from tests.service.test_tuning import few_questions, state, stranger  # noqa: F401
from tests.storage.test_search import check_cells, check_one_snapshot, check_vectors
from tests.storage.test_vectors import check_edits
from tests.support.clusters import flags, objects
from tests.support.commands import command, command_json, fresh_command
from tests.support.rig import Rig
from tests.support.servers import chat, serving, sources, until
from tests.support.synthetic import put_job, search

pytestmark = pytest.mark.slow


def entry(document):
    return document, [SegmentRow(document.body, 5, f"{abs(hash(document.body)):064x}")]


def test_a_search_sees_one_version_of_a_document_that_is_being_rewritten(address, monkeypatch):
    with closing(SharedCatalog(address, None)) as catalog:
        check_one_snapshot(catalog, monkeypatch)


def test_it_answers_as_a_folders_catalog_does(address, tmp_path):
    chance = random.Random(0)
    odd = {"".join(chance.choices("aB\0\1\2é%'\\", k=chance.randint(1, 4))) for _ in range(60)}
    documents = sample_documents() + [
        Document(f"{name} ferry", name, name, {name: [name, 10**30]}) for name in sorted(odd)
    ]
    hashes = [anchor for anchor, _ in anchors_of(documents[1].text + documents[4].text)]

    def story(catalog):
        catalog.put("t\0", "c", list(map(entry, documents)))
        catalog.put("t\0", "c", [entry(Document("The Petrel was sold.", documents[0].id))])
        deleted = [catalog.delete("t\0", "c", name) for name in (documents[2].id, documents[-1].id, "absent")]
        put_job(catalog, Scope("t\0"), "later", documents[:2])
        catalog.jobs.finish_step(catalog.jobs.start_step(), "It\0failed.")
        (job,) = catalog.jobs.page("t\0", 5)[0]
        return [
            deleted,
            [catalog.page("t\0", "c", f"{name}\0", 3) for name in sorted(odd)],
            list(catalog.listings("t\0", "c")),
            catalog.get("t\0", "c", sorted(odd)),
            [catalog.has("t\0", "c", *entry(document)) for document in documents],
            sorted(View(catalog, Scope("t\0")).contents("c", sorted(odd), 0), key=repr),
            catalog.collections("t\0"),
            [search(catalog, text, 4, ("t\0", ["c"])) for text in ("How many cars fit the Petrel?", "ferry", "?")],
            sorted(catalog.passages.anchored([place_of("t\0")], hashes), key=repr),
            (job.status, job.errors, catalog.jobs.start_step().document),
        ]

    with closing(Catalog(tmp_path)) as local, closing(SharedCatalog(address, None)) as shared:
        assert story(shared) == (expected := story(local))
        assert all(expected)


def test_replicas_that_start_and_write_at_once_get_a_folder_each_and_lose_nothing(address, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        catalogs = list(pool.map(lambda _: SharedCatalog(address, tmp_path), range(3)))
        list(pool.map(lambda n: catalogs[n % 3].put("t", "c", [entry(Document(f"Text {n}", str(n % 5)))]), range(60)))
    assert len({catalog.disk.root for catalog in catalogs}) == 3
    assert [one.segments for one in catalogs[0].listings("t", "c")] == [1] * 5
    for catalog in catalogs:
        catalog.close()


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_replica_that_was_away_during_a_delete_removes_its_copy(address, tmp_path, forgotten):
    (_, (gone,)), (_, (kept,)) = entries = [entry(Document(name, name)) for name in ("gone", "kept")]
    with closing(SharedCatalog(address, tmp_path)) as replica:
        replica.disk.tidy()
        for row in (gone, kept):
            replica.disk.write(row.key, b"KV")
        replica.put("t", "c", entries)
    with closing(SharedCatalog(address, None)) as other:
        other.delete("t", "c", "gone")
        with other.database.writing() as connection:
            connection.execute(sa.text(f"UPDATE disks SET seen = now() - interval '{30 * forgotten} days'"))
        upkeep.collect_garbage(other)
    with closing(SharedCatalog(address, tmp_path)) as replica:
        replica.disk.tidy()
        assert [replica.disk.has(row.key) for row in (gone, kept)] == [False, True]


def test_nothing_waits_for_an_object_store_that_has_failed_until_it_is_checked(backends, address):
    absent = type(address)(address.catalog, "s3://later")
    with closing(SharedCatalog(absent, None)) as catalog:
        with pytest.raises(UnreachableError, match="NoSuchBucket"):
            catalog.objects.check()
        backends.s3.create_bucket(Bucket="later")
        with pytest.raises(UnreachableError, match="is down"):
            catalog.disk.holds("key")
        catalog.disk.tidy()
        assert not catalog.disk.holds("key")


def test_a_fetch_evicts_nothing_that_its_own_query_needs(address, tmp_path):
    entries = [entry(Document(name, name)) for name in ("oldest", "idle", "below")]
    oldest, idle, below = (rows[0].key for _, rows in entries)
    with closing(SharedCatalog(address, tmp_path)) as replica:
        replica.settings(max_size=4)
        for key in (oldest, idle):
            replica.disk.write(key, b"KV")
        replica.objects.put(below, b"KV")
        replica.put("t", "c", entries)
        replica.disk.fetch([oldest, below])[below].result()
        assert [replica.disk.has(key) for key in (oldest, idle)] == [True, False]


def test_a_replica_fetches_what_another_has_learned_and_does_not_compute_it(address, llama, tmp_path):
    runtime = Rig(llama, tmp_path / "rig").runtime
    scope, tokens = Scope(), tuple(range(5, 45))
    key = runtime.segment_keys.key(scope, tokens)
    computed = []

    async def precompute(segments, *, awaited):
        computed.extend(segments)
        return finish(runtime.precomputer.compute(*segments))

    def learn(replica):
        def enter(_):
            replica.learned.add(scope.tenant, 1, Passage("Learned text."), len(tokens), key, 1, 0)

        committer = Committer(SimpleNamespace(precompute=precompute), replica)
        asyncio.run(committer.fill_learned(key, tokens, Owner(place_of(scope.tenant), expendable=True), enter))
        return replica.disk.path(key).read_bytes()

    with closing(SharedCatalog(address, tmp_path / "a")) as one, closing(SharedCatalog(address, tmp_path / "b")) as two:
        assert learn(one) == learn(two)
    assert computed == [tokens]


def test_a_process_hears_once_of_its_own_deletes_and_of_others(address):
    with closing(SharedCatalog(address, None)) as one, closing(SharedCatalog(address, None)) as other:
        one.put("t", "c", [entry(Document("Gone.", "gone"))])
        one.delete("t", "c", "gone")
        assert [catalog.deletions.news() for catalog in (one, other, one, other)] == [["t"], ["t"], [], []]


def test_gc_removes_only_this_catalogs_old_unused_objects(backends, address, monkeypatch):
    elsewhere = type(address)(backends.new_store()[0], address.object_store)
    with closing(SharedCatalog(address, None)) as catalog, closing(SharedCatalog(elsewhere, None)) as other:
        catalog.put("t", "c", [used := entry(Document("Used.", "used"))])
        for owner, key in ((catalog, used[1][0].key), (catalog, "unused"), (other, "foreign")):
            owner.objects.put(key, b"KV")
        assert upkeep.collect_garbage(catalog)["removed_files"] == 0
        monkeypatch.setattr(upkeep, "UNCLAIMED_FOR", timedelta(minutes=-1))
        assert upkeep.collect_garbage(catalog) == {"removed_files": 1, "freed_bytes": 2}
    assert objects(backends, address).keys() == {used[1][0].key, "foreign"}


def test_an_id_too_long_for_the_index_and_a_newer_format_are_refused(address):
    name = "".join(map(chr, random.Random(0).sample(range(0x20000, 0x2A000), 1000)))
    with closing(SharedCatalog(address, None)) as catalog:
        with pytest.raises(NameTooLongError):
            catalog.put("t", "c", [entry(Document("Short.", "short")), entry(Document("Long.", name))])
        assert catalog.collections("t") == {}
        with catalog.database.writing() as connection:
            connection.execute(sa.text("UPDATE store_format SET version = 99"))
    with pytest.raises(StoreError, match="format 99"):
        SharedCatalog(address, None)


def test_a_wrong_address_gets_one_line_without_the_password(address):
    with_password = address.catalog.replace("kvblend@", "kvblend:hunter2@")
    for catalog, place, cause in [
        (f"{with_password}_absent", address.object_store, "does not exist"),
        (with_password, address.object_store, "There is no store"),
        ("mysql://me:hunter2@127.0.0.1/x", address.object_store, "--catalog takes"),
        (with_password, "", "go together"),
    ]:
        done = command("store", "stats", "--catalog", catalog, "--object-store", place)
        assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (1, 1, True), done.stderr
        assert "hunter2" not in done.stderr


def test_a_corpus_from_ray_workers_is_a_hit_and_the_store_commands_look_after_it(backends, address, llama, tmp_path):
    rows = [json.dumps({"id": f"row{n}", "text": f"Crossing {n} left on time."}) for n in range(70)]
    (corpus := tmp_path / "log.jsonl").write_text("\n".join([*rows, "{"]))
    where = [*flags(address), "--model", llama]
    done = fresh_command("precompute", corpus, *where, "--ray", "--ray-workers", 2, "--json")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["stored"], [one["line"] for one in summary["errors"]]) == (1, 70, [71])
    found = objects(backends, address)
    assert len(found) == 70

    damaged, missing, *_ = found.values()
    backends.s3.put_object(Body=b"damaged", **damaged)
    backends.s3.delete_object(**missing)
    assert command_json("store", "stats", *flags(address))["segments_without_kv"] == 1
    assert len(json.loads(command("store", "verify", *flags(address), "--json").stdout)["damaged"]) == 2
    assert 0 < command_json("store", "rebuild", *where)["computed_tokens"] < summary["tokens"] / 20
    assert command_json("store", "verify", *flags(address))["ok"]

    with serving(llama, tmp_path / "store", *flags(address)) as client:
        request = {"documents": [{"id": "row0"}, {"id": "row69"}], "blend": {"mode": "blend", "ratio": 0.5}}
        assert [sources(chat(client, f"{n}?", **request)) for n in range(2)] == [["remote"] * 2, ["memory"] * 2]
        for path in tmp_path.glob("store/**/segments/*/*"):
            path.unlink()
        assert sources(chat(client, "Again?", **request)) == ["remote"] * 2


def test_a_saved_prefix_is_on_its_replicas_disk_until_any_replica_deletes_it(address, llama, tmp_path):
    def files():
        return list(tmp_path.glob("first/**/segments/*/*"))

    with serving(llama, tmp_path / "first", *flags(address)) as client:
        saved_prefixes.twice(client, blend={"mode": "full"})
    with (
        serving(llama, tmp_path / "first", *flags(address)) as client,
        serving(llama, tmp_path / "second", *flags(address)) as other,
    ):
        assert saved_prefixes.is_mostly_cached(saved_prefixes.ask(client, blend={"mode": "full"}))
        assert saved_prefixes.cached(saved_prefixes.ask(other, store=False)) == 0
        assert command_json("store", "stats", *flags(address))["files"] == 0
        count = len(files())
        assert other.delete("/v1/learned").json()["segments"] == count > 8
        until(lambda: not files())


_BACK_TO_FORMAT_2 = """
    ALTER TABLE segments DROP model, DROP tokens, DROP computed, DROP heat;
    DROP TABLE vectors, attributes; TRUNCATE postings; UPDATE anchors SET hash = hash + 1;
    ALTER TABLE documents DROP own_title, DROP page_starts, DROP cuts, DROP salt, DROP origin, DROP since;
    ALTER TABLE passages DROP start, DROP heading, DROP page, DROP context, DROP subject;
    ALTER TABLE learned DROP owner;
    ALTER TABLE jobs DROP finished, DROP bounds; ALTER TABLE deletions DROP of_learned;
    ALTER TABLE job_documents DROP attempts; ALTER TABLE settings DROP max_tenant_size;
    ALTER TABLE files DROP owner, DROP priority; CREATE INDEX files_by_use ON files (used, name);
    UPDATE store_format SET version = 2
"""


def test_a_catalog_of_format_2_is_indexed_anew(address):
    document = replace(sample_documents()[0], metadata={"a\0": "b\0"})
    with closing(SharedCatalog(address, None)) as catalog:
        catalog.put("t", "c", [entry(document)])
        with catalog.database.writing() as connection:
            connection.exec_driver_sql(_BACK_TO_FORMAT_2)
    with closing(SharedCatalog(address, None)) as catalog:
        found = catalog.passages.anchored([place_of("t")], [anchor for anchor, _ in anchors_of(document.text)])
        (hit,) = search(catalog, document.text, wanted=parse_filter(document.metadata))
    assert {passage.document_id for _, passage, _ in found} == {hit.document_id} == {document.id}


def test_a_migrated_document_is_replaced_and_deleted_only_through_its_own_file(address):
    row = Document("Ann", "1", source="/\1/customers.csv")
    with closing(SharedCatalog(address, None)) as catalog:
        catalog.put("t", "c", [entry(row)])
        with catalog.database.writing() as connection:
            connection.exec_driver_sql(_BACK_TO_FORMAT_2)
    with closing(SharedCatalog(address, None)) as catalog:
        with pytest.raises(IdTakenError, match="customers"):
            catalog.put("t", "c", [entry(replace(row, text="Nut", origin="/products.csv"))])
        assert not catalog.delete("t", "c", "1", origin="/products.csv")
        catalog.put("t", "c", [entry(replace(row, text="Bo", origin=row.source))])
        assert catalog.get("t", "c", ["1"])["1"].text == "Bo"
        assert catalog.put_with_tables(Scope("t"), "c", [], [row.source]).removed == 1


@pytest.mark.parametrize("index", ["pgvector", "a scan"])
def test_vector_search_works_with_and_without_pgvector(address, monkeypatch, index):
    if index != "pgvector":
        monkeypatch.setattr(signs, "_OLDEST", (1000,))
    with closing(SharedCatalog(address, None)) as catalog:
        check_edits(catalog)
        if check_vectors(catalog, monkeypatch).signs.name != index:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs pgvector.")


def test_a_filter_compares_ids_and_a_tables_numbers(address):
    with closing(SharedCatalog(address, None)) as catalog:
        check_cells(catalog)


def test_the_shared_catalog_keeps_to_a_keys_bounds(address):
    with closing(SharedCatalog(address, None)) as catalog:
        check_catalog(catalog)


def test_objects_are_deleted_in_one_call_outside_the_lock_and_a_refusal_stops_no_read(backends, address):
    rows, calls = [SegmentRow(f"Part {n}", 1, f"{n:064x}") for n in range(30)], []
    with closing(SharedCatalog(address, None)) as catalog, closing(SharedCatalog(address, None)) as other:
        for row in rows:
            catalog.objects.put(row.key, b"KV")
        catalog.put("t", "c", [(Document("Parts", "a"), rows)])

        def refuse_once(**_):
            calls.append(other.put("t", "c", [entry(Document(f"Meanwhile {len(calls)}.", "b"))]))  # it takes the lock
            if len(calls) == 1:
                error = {"Error": {"Code": "AccessDenied"}, "ResponseMetadata": {"HTTPStatusCode": 403}}
                raise ClientError(error, "DeleteObjects")

        catalog.objects._client.meta.events.register("before-call.s3.DeleteObjects", refuse_once)
        assert catalog.delete("t", "c", "a")
        assert (catalog.objects.down, catalog.objects.get(rows[0].key), len(calls)) == (False, b"KV", 1)
        other.tidy()
    assert not objects(backends, address)


def test_a_dump_of_the_schema_restores_the_catalog_with_its_objects(backends, address, tmp_path):
    new, (document, rows) = replace(address, catalog=backends.new_store()[0]), entry(sample_documents()[0])
    with closing(SharedCatalog(address, None)) as catalog:
        catalog.objects.put(rows[0].key, b"KV")
        catalog.put("t", "c", [(document, rows)])
        catalog.database.sign_index(7, 64)
    dump = ["--format=custom", f"--file={tmp_path / 'dump'}", address.catalog]
    subprocess.run([program("pg_dump"), *dump], check=True)
    subprocess.run([program("pg_restore"), f"--dbname={new.catalog}", tmp_path / "dump"], check=True)
    with closing(SharedCatalog(new, None)) as catalog:
        assert (search(catalog, document.text)[0].document_id, catalog.disk.holds(rows[0].key)) == (document.id, True)


def test_one_server_tunes_for_all_and_gc_spares_the_profile(address, stranger, tmp_path, few_questions, caplog):  # noqa: F811
    caplog.set_level(logging.INFO)
    with ExitStack() as stack:
        clients = [stack.enter_context(serving(stranger, tmp_path, "--tune", *flags(address))) for _ in range(2)]
        until(lambda: [state(client) for client in clients] == ["tuned"] * 2)
    assert caplog.text.count("Tuning, step 1 of") == 1
    assert command_json("store", "gc", *flags(address))["removed_files"] == 0
    with serving(stranger, tmp_path / "another machine", "--no-tune", *flags(address)) as client:
        assert state(client) == "tuned"
