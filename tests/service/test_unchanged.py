"""A sync leaves a file unread only if reading it would change nothing."""

import os
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from blender.settings import ModelSettings
from service.client import Client
from service.ingestion.batch import stamps
from service.ingestion.batch.local import LocalTarget
from service.ingestion.batch.remote import RemoteTarget
from service.ingestion.batch.settings import SyncSettings
from service.ingestion.batch.sync import Sync
from service.ingestion.readers import reading
from service.ingestion.readers.records import Fields
from storage.catalog.catalog import Catalog
from storage.errors import UserError
from storage.keys import Scope
from tests.service.test_sources import write
from tests.support.servers import serving

FILES = {"a.md": "Alpha.", "b.md": "Bravo.", "t.csv": "id,text\n1,One\n2,Two"}


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with serving(llama, store, "--no-learn") as client:
        client.store = store
        yield client


class Folder:
    def __init__(self, path, server, client, collection):
        self.path, self.marks = write(path / "docs", FILES), path / "cache" / "marks"
        self.server, self.client, self.collection = server, client, collection
        self.target, self.read = RemoteTarget(client, collection, ""), []

    def sync(self, target=None, **options):
        self.read.clear()
        settings = replace(SyncSettings([self.path], kv=False, marks_file=self.marks), **options)
        sync = Sync(target or self.target, settings, lambda _: None)
        return sync.run(sync.files_to_read())

    def get(self, name):
        return self.server.get(f"/v1/documents/{name}", params={"collection": self.collection}).json()


@pytest.fixture
def folder(server, tmp_path, request, monkeypatch):
    def read_file(file, *arguments, really=reading.read_file):
        folder.read.append(file.name)
        return really(file, *arguments)

    monkeypatch.setattr(reading, "read_file", read_file)
    monkeypatch.setattr(stamps, "_CLOCK_TICK", -1)
    with closing(Client(str(server.base_url))) as client:
        folder = Folder(tmp_path, server, client, request.node.name)
        folder.sync()
        yield folder


@pytest.mark.parametrize("is_local", [False, True])
def test_unread_files_count_as_read_ones_do_and_are_not_pruned(folder, llama, is_local):
    write(folder.path, {"a.md": "Edited.", "new.md": "New."})
    with closing(Catalog(folder.server.store)) as catalog:
        target = LocalTarget(catalog, ModelSettings(llama), Scope(), folder.collection) if is_local else None
        assert (folder.sync(target, prune=True).stored, folder.read) == (2, ["a.md", "new.md"])
        unread = folder.sync(target, prune=True)
        assert (folder.read, unread.unchanged, unread.pruned) == ([], 5, 0)
        read = folder.sync(target, prune=True, marks_file=None)
        assert replace(unread, room_bytes=0) == replace(read, room_bytes=0)
    assert re.fullmatch(r'\{("[0-9a-f]{32}": 0(, )?){4}\}', folder.marks.read_text())


@pytest.mark.parametrize("times_can_be_set_back", [False, True])
def test_an_edit_that_keeps_the_size_and_the_time_is_stored(folder, monkeypatch, times_can_be_set_back):
    file, really = folder.path / "a.md", Path.stat
    if times_can_be_set_back:
        frozen = SimpleNamespace(st_ino=1, st_size=6, st_mtime_ns=0, st_ctime_ns=0, st_mode=file.stat().st_mode)
        monkeypatch.setattr(Path, "stat", lambda path, **how: frozen if path == file else really(path, **how))
        folder.sync()
    before = os.stat(file)
    file.write_text("Omega.")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    folder.sync()
    assert (folder.read, folder.get("a.md")["text"]) == (["a.md"], "Omega.")


def test_a_file_that_was_written_just_before_it_was_read_is_read_again(folder, monkeypatch):
    monkeypatch.setattr(stamps, "_CLOCK_TICK", 10**12)
    folder.sync()
    assert (folder.sync().unchanged, folder.read) == (4, list(FILES))


@pytest.mark.parametrize(
    "options",
    [
        {"fields": Fields(metadata={"team": "ops"})},
        {"fields": Fields(id_prefix="hr/")},
        {"fields": Fields(encoding="cp1251")},
        {"source": "wiki", "prune": True},
    ],
)
def test_other_options_have_every_file_read(folder, options):
    folder.sync(**options)
    assert folder.read == list(FILES)


def test_a_new_package_has_every_file_read(folder, tmp_path, monkeypatch):
    (tmp_path / "site" / "reader-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    folder.sync()
    assert folder.read == list(FILES)


def test_what_was_deleted_or_replaced_on_the_server_is_stored_again(folder):
    replaced = folder.get("a.md") | {"text": "Omega."}
    body = {"collection": folder.collection, "documents": [replaced], "kv": False}
    folder.server.post("/v1/documents", json=body).raise_for_status()
    folder.server.delete("/v1/documents/2", params={"collection": folder.collection}).raise_for_status()
    assert (folder.sync().stored, folder.read) == (2, ["a.md", "t.csv"])
    assert (folder.get("a.md")["text"], folder.get("2")["text"]) == ("Alpha.", "Two")


def test_another_collection_tenant_salt_or_kv_dtype_has_every_file_read(folder, llama):
    with closing(Catalog(folder.server.store)) as catalog:
        for target in (
            RemoteTarget(folder.client, "another", ""),
            RemoteTarget(folder.client, folder.collection, "salt"),
            LocalTarget(catalog, ModelSettings(llama), Scope("another"), folder.collection),
            LocalTarget(catalog, ModelSettings(llama, kv_dtype="bfloat16"), Scope(), folder.collection),
        ):
            folder.sync()
            assert (folder.sync(target).stored, folder.read) == (4, list(FILES))


def test_kv_that_was_left_out_is_computed_later_if_there_is_room(folder, monkeypatch):
    write(folder.path, {"a.md": "No other test computes this."})
    left = folder.sync().tokens_left_to_demand
    with monkeypatch.context() as patch:
        patch.setattr(folder.target, "room", lambda: 0)
        assert (folder.sync(kv=True).tokens_left_to_demand, folder.read) == (left, [])
    assert (folder.sync(kv=True).tokens_to_compute, folder.get("a.md")["kv_tokens"] > 0) == (left, True)
    assert (folder.sync(kv=True).tokens_to_compute, folder.read) == (0, [])


def test_a_later_prune_takes_the_rows_that_went_earlier_and_what_git_now_ignores(folder):
    write(folder.path, {"t.csv": "id,text\n1,One", ".gitignore": "b.md"})
    assert folder.sync().pruned == 0
    assert folder.sync(prune=True).pruned_ids == ["2", "b.md"]


@pytest.mark.parametrize("name", ["s.csv", "u.csv"])
def test_a_document_that_two_files_give_stays_while_one_has_it(folder, name):
    write(folder.path, {name: "id,text\n1,One"})
    for _ in range(2):
        done = folder.sync(prune=True)
        assert (done.documents, done.errors, done.warnings) == (4, [], [])
    (folder.path / "t.csv").unlink()
    assert (folder.sync(prune=True).pruned_ids, folder.get("1")["source"]) == (["2"], str(folder.path / name))


def test_an_unread_file_keeps_its_id_from_a_new_one(folder):
    write(folder.path, {"s.csv": "id,text\n1,Other"})
    assert (len(folder.sync(prune=True).errors), folder.get("1")["text"]) == (1, "One")


def test_errors_and_warnings_are_not_forgotten(folder):
    write(folder.path, {"bad.jsonl": '{"text": "Good."}\n{"text": "Also good."}\nnot JSON\n'})
    write(folder.path, {"sum.csv": "id,text,cost\na,Paint,10\nb,Rope,20\nTotal,,30\n"})
    first, second = folder.sync(), folder.sync()
    assert (folder.read, len(first.errors), second.errors) == (["bad.jsonl"], 1, first.errors)
    assert [one["file"] for one in second.warnings] == [str(folder.path / "sum.csv")]


def test_a_dry_run_leaves_no_marks_and_damaged_ones_cost_only_time(folder):
    folder.marks.write_text("[1,")
    assert (folder.sync(dry_run=True).unchanged, folder.marks.read_text()) == (4, "[1,")
    assert folder.sync(marks_file=folder.marks / "not a folder" / "marks").unchanged == 4


def test_a_server_without_revisions_gives_one_error_before_any_file_is_read(server):
    with closing(Client(f"{server.base_url}/older")) as client, pytest.raises(UserError, match="upgrade the server"):
        RemoteTarget(client, "default", "")
