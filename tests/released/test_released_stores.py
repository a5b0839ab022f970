"""Stores that released versions wrote, and the tiny model that they were written with. Never rewrite one.

This fails if a change to the files, the catalog, its indexes, the keys, the cutting or the lead-in would lose
what users stored.
"""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from blender.settings import ModelSettings
from blender.tokenizer.tokenizer import Tokenizer
from service.ingestion.batch.local import LocalTarget
from service.ingestion.batch.settings import SyncSettings
from service.ingestion.batch.sync import Sync
from service.ingestion.claims import UploadSource
from service.ingestion.entries import CollectionWriter
from service.ingestion.readers.reading import read_corpus
from service.prompts.builder import PromptBuilder
from storage.catalog import upkeep
from storage.catalog.backup import back_up, restore
from storage.catalog.catalog import Catalog
from storage.db import migrations
from storage.db.schema import tables
from storage.document import Document
from storage.keys import Scope, place_of
from storage.search.vectors import Vectors
from tests.support.files import holds
from tests.support.servers import chat, serving, sources
from tests.support.synthetic import search

RELEASES = sorted(Path(__file__).parent.glob("format-*"))
MODEL = str(RELEASES[0] / "model")
LEARNED = "A notice that the server learned: the evening boat leaves from the north pier."
SAVED_SYSTEM_PROMPT = " ".join(f"Boat {number} leaves late." for number in range(48))


def copied(release, tmp_path, learned_at=None):
    """From format 6 on, learned text is forgotten after a week unused. By default it has just been used."""
    store = shutil.copytree(release / "store", tmp_path / "store")
    with closing(sqlite3.connect(store / "catalog.sqlite")) as connection, connection:
        connection.execute("UPDATE learned SET used = ?", [time.time() if learned_at is None else learned_at])
    return store


def texts(answer):
    return [segment["text"] for segment in answer.json()["blend"]["segments"]]


def check_structure(client):
    guide = chat(client, documents=[{"id": "guide"}], collection="files", blend={"mode": "blend"})
    assert sources(guide) == ["disk"] * 3
    search = {"query": "lifeboats", "collection": "files", "filter": {"year": {"$gt": 2024}, "tags": "safety"}}
    (hit,) = client.post("/v1/search", json=search).json()["data"]
    assert (hit["title"], hit["heading"], hit["page"]) == ("Guide", "Lifeboat", 2)


def check_origin(client):
    """fares.csv was uploaded with `source=harbour`."""
    row = chat(client, documents=[{"id": "sixth"}], collection="files", blend={"mode": "blend"})
    assert sources(row) == ["disk"]
    search = {"query": "bicycle", "collection": "files", "filter": {"price": {"$gt": 9}}}
    assert [hit["document_id"] for hit in client.post("/v1/search", json=search).json()["data"]] == ["sixth"]
    listed = client.get("/v1/documents?collection=files").json()["data"]
    origins = {one["id"]: one.get("origin") for one in listed}
    assert origins["sixth"] == UploadSource("harbour", "").origin_of("fares.csv")


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_store_opens_whole(release, tmp_path):
    store = copied(release, tmp_path)
    with serving(MODEL, store) as client:
        blend = {"mode": "blend", "explain": True}
        answer = chat(client, f"{LEARNED}\n\nWhen?", documents=[{"id": "long"}, {"id": "short"}], blend=blend)
        pasted = chat(client, client.get("/v1/documents/long").json()["text"], blend=blend)
        retrieved = chat(client, "cafe", retrieve={}, blend=blend)
        if release.name >= "format-4":
            check_structure(client)
        if release.name >= "format-5":
            assert sources(chat(client, documents=[{"id": "fifth"}], collection="files", blend=blend)) == ["disk"]
        if release.name >= "format-6":
            check_origin(client)
    assert sources(answer) == ["disk"] * 4
    assert texts(answer)[-2:] == ["Café\nThe soup is smoked haddock.", LEARNED]
    assert len(texts(pasted)) == len(texts(answer)) - 2
    assert texts(retrieved) == ["Café\nThe soup is smoked haddock."]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_migrating_gives_todays_tables_and_counts_the_files(release, tmp_path):
    store = shutil.copytree(release / "store", tmp_path / "store")
    with closing(Catalog(store)) as catalog, catalog.database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables) == []
        assert upkeep.stats(catalog, None)["kv_bytes"] == sum(
            path.stat().st_size for path in store.glob("segments/*/*")
        )
        assert not list(upkeep.verify(catalog, None, iter))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_learned_text_stays_out_of_a_backup_and_gets_a_week_from_the_upgrade(release, tmp_path):
    store = copied(release, tmp_path, learned_at=0)
    back_up(store, backup := tmp_path / "backup")
    assert not holds(backup, LEARNED)
    restore(backup, tmp_path / "new")
    with closing(Catalog(store)) as catalog, closing(Catalog(tmp_path / "new")) as new:
        catalog.tidy(after_crash=True)
        assert new.collections("default") == catalog.collections("default") != {}
    assert holds(store, LEARNED) == (release.name < "format-6")


def test_a_migration_that_fails_midway_is_undone_and_the_next_sets_no_cap(tmp_path, monkeypatch):
    store, migrate = shutil.copytree(RELEASES[0] / "store", tmp_path / "store"), migrations.migrate
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "migrate", lambda *arguments: [migrate(*arguments), 1 / 0])
        with pytest.raises(ZeroDivisionError):
            Catalog(store)
    with closing(Catalog(store)) as catalog:
        assert catalog.settings().max_size is None


def test_a_text_of_an_earlier_format_keeps_its_segments_until_it_changes(tmp_path):
    text = "\n\n".join(f"# Part {number}\n\n{'The boat leaves at noon. ' * 8}" for number in range(3))
    store, builder = shutil.copytree(RELEASES[2] / "store", tmp_path / "store"), PromptBuilder(Tokenizer(MODEL), 2048)
    with closing(sqlite3.connect(store / "catalog.sqlite")) as old, old:
        old.execute("UPDATE documents SET text = ?, title = NULL, source = '/a.md' WHERE id = 'short'", [text])
        old.execute(
            "UPDATE passages SET text = ? WHERE document = (SELECT number FROM documents WHERE id = 'short')", [text]
        )
    with closing(Catalog(store)) as catalog:
        writer = CollectionWriter(catalog, builder, Mock(key=lambda _, tokens: str(tokens)), Scope(), "default")
        named = catalog.get("default", "default", ["short"])["short"]
        sent_again, changed = (writer.cut(Document(own, "short")).rows for own in (text, f"{text}More."))
        assert (len(list(builder.cut(named))), len(sent_again), len(changed)) == (1, 1, 3)
        assert catalog.page("default", "default", "short", 1)[0][0].title == "Part 0"


def test_a_text_of_one_segment_stays_one_when_its_markup_gives_it_new_headings(tmp_path):
    text = "\n\n".join(f"* Part {number}\n" + "The crane is checked daily. " * 14 for number in range(2)).strip()
    store, builder = shutil.copytree(RELEASES[4] / "store", tmp_path / "store"), PromptBuilder(Tokenizer(MODEL), 2048)
    with closing(sqlite3.connect(store / "catalog.sqlite")) as old, old:
        columns = "tenant, collection, metadata, id, source, text"
        added = old.execute(f"INSERT INTO documents ({columns}) VALUES ('t', 'c', '{{}}', 'a', 'a.org', ?)", [text])
        row = [added.lastrowid, place_of("t"), place_of("t", "c"), text]
        old.execute("INSERT INTO passages (document, space, shelf, text, tokens, terms) VALUES (?, ?, ?, ?, 1, 1)", row)
    with closing(Catalog(store)) as catalog:
        stored = catalog.get("t", "c", ["a"])["a"]
    assert [len(list(builder.cut(document))) for document in (stored, Document(text, source="a.org"))] == [1, 2]


def test_a_store_of_format_5_keeps_its_cuts_and_is_found_by_its_subjects_and_dates(tmp_path):
    texts = ["Signed on 2026-03-04.\n\npump_timeout", "The default is 45."]
    store, builder = shutil.copytree(RELEASES[4] / "store", tmp_path / "store"), PromptBuilder(Tokenizer(MODEL), 2048)
    with closing(sqlite3.connect(store / "catalog.sqlite")) as old, old:
        number = old.execute(
            "INSERT INTO documents (tenant, collection, metadata, id, text) VALUES ('t', 'c', '{}', 'larch.txt', ?)",
            ["\n\n".join(texts)],
        ).lastrowid
        for text in texts:
            row = [number, place_of("t"), place_of("t", "c"), text]
            columns = "document, space, shelf, text, tokens, terms"
            passage = old.execute(f"INSERT INTO passages ({columns}) VALUES (?, ?, ?, ?, 1, 1)", row).lastrowid
            old.execute("INSERT INTO vectors VALUES (?, 1, 0, ?, x'00', x'00')", [passage, place_of("t", "c")])
    with closing(Catalog(store)) as catalog:
        document = catalog.get("t", "c", ["larch.txt"])["larch.txt"]
        assert [document.text[one.start : one.end] for one in builder.cut(document)] == texts
        assert sorted(hit.text for hit in search(catalog, "larch")) == texts
        assert [hit.text for hit in search(catalog, "March 4")] == texts[:1]
        assert Vectors(catalog.database, 1, 8).is_behind([place_of("t", "c")])


@pytest.mark.parametrize("release", RELEASES[1:5], ids=lambda path: path.name)
def test_documents_from_before_origins_stay_with_the_files_that_they_came_from(release, tmp_path):
    store, folder = shutil.copytree(release / "store", tmp_path / "store"), tmp_path / "docs"
    sources = {
        "a.md": f"{folder}/a.md",
        "caf\\xe9.md": f"{folder}/caf\\udce9.md",
        "7": f"{folder}/rows.csv",
        "8": "100%/sent.csv",
        "sent.md": "sent.md",
        "a client's chunk": f"{folder}/a.md",
        "another": "sent.md",
    }
    with closing(sqlite3.connect(store / "catalog.sqlite")) as old, old:
        columns = "tenant, collection, metadata, text, id, source"
        old.executemany(
            f"INSERT INTO documents ({columns}) VALUES ('default', 'old', '{{}}', 'Old.', ?, ?)", sources.items()
        )
    folder.mkdir()
    (folder / "a.md").write_text("New.")
    with closing(Catalog(store)) as catalog:
        target, settings = (
            LocalTarget(catalog, ModelSettings(MODEL), Scope(), "old"),
            SyncSettings([folder], prune=True, kv=False),
        )
        done = Sync(target, settings, print).run(read_corpus([folder], settings.fields))
        assert (done.stored, done.pruned_ids, done.errors) == (1, ["7", "caf\\xe9.md"], [])
        upload = UploadSource(None, "").origin_of
        assert catalog.origins("default", "old", sources) == {
            "a.md": f"{folder}/a.md",
            "8": upload("100%/sent.csv"),
            "sent.md": upload("sent.md"),
            "a client's chunk": None,
            "another": None,
        }


@pytest.mark.parametrize("tenants", [1, 2])
def test_learned_text_without_an_owner_goes_to_the_only_tenant_or_is_forgotten(tmp_path, tenants):
    store = shutil.copytree(RELEASES[2] / "store", tmp_path / "store")
    (stray := next(store.glob("segments/*")) / ".half.tmp").write_text("KV")
    with closing(sqlite3.connect(store / "catalog.sqlite")) as old, old:
        old.executemany("INSERT INTO deletions VALUES (?, 1)", [["other"]] * (tenants - 1))
    with closing(Catalog(store)) as catalog:
        assert (catalog.delete_learned("other"), catalog.delete_learned("default")) == (0, 2 - tenants)
        assert not list(upkeep.verify(catalog, None, iter))
    assert (len(list(store.glob("segments/*/*"))), stray.exists()) == (3, False)
    assert b"evening boat" not in (store / "catalog.sqlite").read_bytes()


@pytest.mark.parametrize("interrupted", [False, True])
def test_qwen2s_int8_kv_stays_a_hit_unless_its_keys_were_stored_with_their_bias(tmp_path, monkeypatch, interrupted):
    """Format 4 wrote the first document, and format 2 the second."""
    released = Path(__file__).with_name("qwen2")
    store = shutil.copytree(released / "store", tmp_path / "store")
    if interrupted:
        with monkeypatch.context() as patch:
            patch.setattr("storage.catalog.catalog.reindex", Mock(side_effect=KeyboardInterrupt))
            with pytest.raises(KeyboardInterrupt):
                Catalog(store)
    blend = {"mode": "blend", "ratio": 0}
    with serving(released / "model", store, "--no-learn", "--memory-cache-size", "0", "--dtype", "float32") as client:
        assert sources(chat(client, documents=[{"id": "sound"}, {"id": "lossy"}], blend=blend)) == ["disk", "miss"]
        text, options = client.get("/v1/documents/sound").json()["text"], {"blend": blend, "logprobs": True}
        client.post("/v1/documents", json={"documents": [text], "cache_salt": "anew"}).raise_for_status()
        old, new = (chat(client, documents=[text], cache_salt=salt, **options) for salt in ("", "anew"))
    assert sources(old) == sources(new) == ["disk"]
    first, second = ([one["logprob"] for one in own.json()["choices"][0]["logprobs"]["content"]] for own in (old, new))
    assert first == pytest.approx(second, abs=1e-3)
    with closing(Catalog(store)) as catalog:
        assert not list(upkeep.verify(catalog, None, iter))


def test_int4_kv_is_read_as_it_was_written(tmp_path):
    """It is of no use without the channels' figures, which each start measures anew."""
    store = shutil.copytree(Path(__file__).with_name("int4"), tmp_path / "store")
    options = {"blend": {"mode": "blend", "ratio": 0}, "logprobs": True, "max_tokens": 1, "top_logprobs": 20}
    with serving(MODEL, store, "--no-learn", "--dtype", "float32") as client:
        text = client.get("/v1/documents/notice").json()["text"]
        client.post("/v1/documents", json={"documents": [text], "cache_salt": "anew"}).raise_for_status()
        old, new = (chat(client, documents=[text], cache_salt=salt, **options) for salt in ("", "anew"))
    assert sources(old) == sources(new) == ["disk"]
    first, second = (own.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"] for own in (old, new))
    assert [one["logprob"] for one in first] == pytest.approx([one["logprob"] for one in second], abs=5e-3)


def test_a_saved_prefix_is_read_as_it_was_written(tmp_path):
    store = copied(Path(__file__).with_name("prefix"), tmp_path)
    messages = [{"role": "system", "content": SAVED_SYSTEM_PROMPT}, {"role": "user", "content": "When?"}]
    with serving(MODEL, store, "--dtype", "float32") as client:
        old, new = (chat(client, messages=messages, cache_salt=salt, logprobs=True).json() for salt in ("", "anew"))
    assert old["usage"]["prompt_tokens_details"]["cached_tokens"] >= 512
    first, second = ([token["logprob"] for token in own["choices"][0]["logprobs"]["content"]] for own in (old, new))
    assert first == pytest.approx(second, abs=1e-4)
