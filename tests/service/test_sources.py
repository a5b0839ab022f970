"""A file replaces only what came from the same source."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from service.client import Client
from service.http.routes import uploads
from service.ingestion.batch.remote import RemoteTarget
from service.ingestion.batch.settings import SyncSettings
from service.ingestion.batch.sync import Sync
from service.ingestion.readers.reading import read_corpus
from storage.document import Document
from tests.support.commands import command, command_json
from tests.support.servers import serving


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    with serving(llama, tmp_path_factory.mktemp("store"), "--no-learn") as client:
        yield client


class Collection:
    def __init__(self, server, client, name):
        self.server, self.name, self.target = server, name, RemoteTarget(client, name, "")
        self.flags = ["--url", server.base_url, "--collection", name, "--no-kv"]

    def sync(self, *paths, **options):
        settings = SyncSettings(paths, kv=False, **options)
        return Sync(self.target, settings, lambda _: None).run(read_corpus(paths, settings.fields))

    def upload(self, name, content, **form):
        form = {"collection": self.name, "kv": "false"} | form
        return self.server.post("/v1/documents/upload", data=form, files={"file": (name, content)}).json()

    def post(self, document):
        body = {"collection": self.name, "documents": [document], "kv": False}
        self.server.post("/v1/documents", json=body).raise_for_status()

    def get(self, name):
        return self.server.get(f"/v1/documents/{name}", params={"collection": self.name}).json()

    def texts(self):
        return {held.id: self.get(held.id)["text"] for held in self.target.held()}


@pytest.fixture
def docs(server, request):
    with closing(Client(str(server.base_url))) as client:
        yield Collection(server, client, request.node.name)


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("first_stays", [True, False])
def test_a_folder_that_looks_like_another_takes_nothing_from_it(docs, tmp_path, first_stays):
    files = {"index.md": "A.", "install.md": "Get A.", "license.md": "MIT.", "faq.md": "Why A?"}
    docs.sync(first := write(tmp_path / "a" / "docs", files))
    if not first_stays:
        shutil.rmtree(first)
    second = write(tmp_path / "b" / "docs", {"index.md": "B.", "install.md": "Get B.", "license.md": "MIT."})
    done = docs.sync(second, prune=True)
    assert (len(done.errors), len(done.warnings), docs.texts()) == (2, 1, files)
    assert all(way in done.errors[0]["message"] for way in ("--id-prefix", f"--source '{first}'"))


@pytest.mark.parametrize("named", ["from the start", "later", "by its old path"])
def test_a_folder_with_a_name_is_continued_from_another_path(docs, tmp_path, named):
    old = write(tmp_path / "old", {"kept.md": "Kept.", "sub/edited.md": "Old.", "gone.md": "Gone."})
    name = str(old) if named == "by its old path" else "our/wiki"
    docs.sync(old, source=name if named == "from the start" else None)
    if named == "later":
        docs.sync(old, source=name)
    new = write(tmp_path / "new", {"kept.md": "Kept.", "sub/edited.md": "New."})
    assert f"--source '{name}'" in docs.sync(new, source="another", prune=True).errors[0]["message"]
    done = command_json("precompute", new, *docs.flags, "--source", name, "--prune")
    assert (done["stored"], done["unchanged"], done["pruned_ids"]) == (1, 1, ["gone.md"])
    assert docs.texts() == {"kept.md": "Kept.", "sub/edited.md": "New."}
    assert docs.sync(new / "kept.md", source=name, prune=True).pruned == 0


def test_an_id_passes_between_a_folders_files_only_once_the_first_has_let_it_go(docs, tmp_path):
    docs.sync(write(tmp_path, {"m.csv": "id,text\n1,Customer"}))
    assert docs.sync(write(tmp_path, {"a.csv": "id,text\n1,Product"})).errors
    assert docs.texts() == {"1": "Customer"}
    (tmp_path / "m.csv").unlink()
    assert (docs.sync(tmp_path).errors, docs.texts()) == ([], {"1": "Product"})


def test_the_store_refuses_what_another_writer_has_taken_since_a_sync_looked(docs, tmp_path):
    docs.sync(write(tmp_path, {"edited.md": "Old.", "gone.md": "Gone."}))
    (write(tmp_path, {"edited.md": "New.", "new.md": "New."}) / "gone.md").unlink()
    settings = SyncSettings([tmp_path], prune=True, kv=False)
    sync = Sync(docs.target, settings, lambda _: None)
    for name in ("edited.md", "gone.md", "new.md"):
        docs.post({"id": name, "text": "Mine."})
    done = sync.run(read_corpus([tmp_path], settings.fields))
    assert (len(done.errors), done.pruned, list(docs.texts().values())) == (2, 0, ["Mine."] * 3)


def test_a_clients_source_gives_no_file_a_claim_but_a_document_sent_back_stays_its_files(docs, tmp_path):
    docs.sync(write(tmp_path, {"a.md": "Old."}))
    docs.post({"id": "chunk", "text": "Mine.", "source": str(tmp_path / "a.md")})
    docs.post(docs.get("a.md") | {"metadata": {"seen": True}})
    assert not docs.sync(write(tmp_path, {"a.md": "New."}), prune=True).errors
    assert docs.texts() == {"a.md": "New.", "chunk": "Mine."}


def test_computing_kv_brings_back_no_earlier_text(docs):
    old = [Document("Old.", "edited"), Document("Old.", "deleted")]
    docs.post({"id": "edited", "text": "New."})
    docs.target.fill(old, lambda _: None)
    assert (docs.texts(), docs.get("edited")["kv_tokens"] > 0) == ({"edited": "New."}, True)


def test_an_upload_takes_no_other_files_ids_and_its_ways_out_work(docs):
    docs.upload("customers.csv", "id,text\n1,Ann\n2,Bo\n3,Cy")
    refusal = docs.upload("products.csv", "id,text\n9,Bolt\n1,Nut")["error"]
    assert all(part in refusal["message"] for part in ("'1'", "customers.csv", "id_prefix", "source"))
    docs.upload("customers.csv", "id,text\n1,Di", id_prefix="eu/")
    assert docs.upload("customers.csv", "id,text\n1,Ann\n2,Bo")["removed"] == 1
    assert "replaces 1" in docs.upload("may.csv", "id,text\n2,Bob", source="customers.csv")["warnings"][0]
    assert docs.texts() == {"1": "Ann", "2": "Bob", "eu/1": "Di"}


@pytest.mark.parametrize("form", [{"kv": "true"}, {}, {"wait": "false"}], ids=["with KV", "without", "as a job"])
def test_of_two_uploads_of_a_table_at_once_the_later_stands_whole(docs, monkeypatch, form):
    both_have_stored, store_documents = asyncio.Barrier(2), uploads.store_documents

    async def in_step(*arguments, **options):
        stored = await store_documents(*arguments, **options)
        await both_have_stored.wait()
        return stored

    monkeypatch.setattr(uploads, "store_documents", in_step)
    tables = ["id,text\n1,Old\n2,Old", "id,text\n2,New\n3,New"]
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda table: docs.upload("a.csv", table, **form), tables))
    assert docs.texts() in ({"1": "Old", "2": "Old"}, {"2": "New", "3": "New"})
    assert sorted(answer["removed"] for answer in answers) == [0, 1]


def test_a_table_that_is_uploaded_without_its_text_column_loses_its_rows(docs):
    docs.upload("a.csv", "id,text\n1,One\n2,Two")
    assert (docs.upload("a.csv", "id,price\n1,5")["removed"], list(docs.texts())) == (2, ["a.csv"])


def test_nothing_is_pruned_from_what_may_be_an_unmounted_share(docs, tmp_path):
    share, linked = write(tmp_path / "share", {"a.md": "A."}), write(tmp_path / "linked", {"b.md": "B."})
    (write(tmp_path / "local", {"c.md": "C.", "d.md": "D."}) / "link").symlink_to(linked)
    docs.sync(share, tmp_path / "local")
    (share / "a.md").rename(share / "logo.png")
    shutil.rmtree(linked)
    (tmp_path / "local" / "d.md").unlink()
    done = command("precompute", share, tmp_path / "local", *docs.flags, "--prune")
    assert (done.returncode, f"{share}: holds no documents" in done.stderr) == (1, True)
    assert list(docs.texts()) == ["a.md", "c.md", "link/b.md"]


def test_an_empty_subfolder_keeps_its_documents_until_it_is_removed(docs, tmp_path):
    write(tmp_path / "mnt" / "share", {"a.md": "A.", "deep/t.csv": "id,text\n1,One"})
    docs.sync(write(tmp_path, {"b.md": "B.", "notes/only.md": "Only."}))
    shutil.rmtree(tmp_path / "mnt" / "share")
    (tmp_path / "mnt" / "share").mkdir()
    (tmp_path / "notes" / "only.md").unlink()
    done = docs.sync(write(tmp_path, {"moved.csv": "id,text\n1,Moved"}), prune=True)
    assert docs.texts() == {"1": "One", "b.md": "B.", "mnt/share/a.md": "A."}
    assert [error["file"] for error in done.errors] == [f"{tmp_path}/moved.csv", f"{tmp_path}/mnt/share"]
    assert all("remove" in error["message"] for error in done.errors)
    (tmp_path / "mnt" / "share").rmdir()
    assert docs.sync(tmp_path, prune=True).errors  # the folder above it is empty now
    (tmp_path / "mnt").rmdir()
    assert (docs.sync(tmp_path, prune=True).errors, docs.texts()) == ([], {"1": "Moved", "b.md": "B."})


def test_an_emptied_file_loses_its_document_and_pruning_takes_emptied_rows(docs, tmp_path):
    files = {"a.txt": "A.", "b.py": "b = 1", "c.html": "<p>C.</p>", "d.csv": "id,text\n1,D", "e.csv": "text,n\nE,1"}
    docs.sync(write(tmp_path, files))
    write(tmp_path, {"a.txt": " \n", "b.py": "", "c.html": "<p></p>", "d.csv": "id,text\n"})
    done = docs.sync(tmp_path)
    assert (done.pruned_ids, done.errors) == (["a.txt", "b.py", "c.html"], [])
    assert "--prune" in done.warnings[-1]["message"]
    assert docs.sync(write(tmp_path, {"e.csv": "text,n\n,x"}), prune=True).pruned_ids == ["1", "e.csv#1"]


def test_a_tag_wins_over_a_files_own_and_a_new_one_takes_effect_on_an_unchanged_file(docs, server, tmp_path):
    write(tmp_path, {"a.md": "---\nteam: all\nyear: 2024\n---\nThe door code."})

    def found(team):
        body = {"query": "door", "collection": docs.name, "mode": "keyword", "filter": {"team": team}}
        return len(server.post("/v1/search", json=body).json()["data"])

    for team, other in [("ops", "all"), ("hr", "ops")]:
        done = command_json("precompute", tmp_path, *docs.flags, "--metadata", f"team={team}", "--metadata", "a=b=c")
        assert (done["stored"], found(team), found(other)) == (1, 1, 0)
    assert docs.get("a.md")["metadata"] == {"team": "hr", "year": 2024, "a": "b=c"}
