"""`kvblend precompute --watch`."""

import json
from contextlib import closing

import pytest

from blender.settings import ModelSettings
from service.ingestion.batch import watching
from service.ingestion.batch.local import LocalTarget
from service.ingestion.batch.settings import SyncSettings
from storage.catalog.catalog import Catalog
from storage.keys import Scope
from tests.service.test_sources import write
from tests.support.commands import Forked
from tests.support.servers import serving, until


def test_edits_and_deletes_are_synced_before_the_rest_of_the_kv_is_computed(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_POLL_SECONDS", 0)
    monkeypatch.setattr(watching, "_WORK_PER_LOOK", 0)
    corpus = write(tmp_path / "corpus", {f"{n}.txt": f"Note {n} is long. " * 150 for n in range(4)})
    runs = []

    def show(summary):
        runs.append((summary.stored, summary.pruned_ids))
        if len(runs) == 2:
            raise KeyboardInterrupt

    with closing(Catalog(tmp_path / "store")) as catalog:
        target = LocalTarget(catalog, ModelSettings(llama), Scope(), "default")
        precompute = target.precompute

        async def edit_meanwhile(segments, *, awaited):
            (write(corpus, {"2.txt": "Edited."}) / "3.txt").unlink()
            return await precompute(segments, awaited=awaited)

        monkeypatch.setattr(target, "precompute", edit_meanwhile)
        with pytest.raises(KeyboardInterrupt):
            watching.Watch(target, SyncSettings([corpus], prune=True), print, show).run()
        has_kv = {one.id: one.kv_tokens > 0 for one in catalog.listings("default", "default")}
    assert runs == [(4, []), (1, ["3.txt"])]
    assert has_kv == {"0.txt": True, "1.txt": False, "2.txt": False}


def test_it_prunes_an_emptied_subfolder_once_that_is_removed(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_POLL_SECONDS", 0)
    corpus = write(tmp_path / "corpus", {"a.txt": "A.", "sub/b.txt": "B.", "sub/c.txt": "C."})
    runs = []

    def show(summary):
        runs.append(summary.pruned)
        if len(runs) == 1:
            for file in (corpus / "sub").iterdir():
                file.unlink()
        elif len(runs) == 2:
            (corpus / "sub").rmdir()
        else:
            raise KeyboardInterrupt

    with closing(Catalog(tmp_path / "store")) as catalog:
        target = LocalTarget(catalog, ModelSettings(llama), Scope(), "default")
        with pytest.raises(KeyboardInterrupt):
            watching.Watch(target, SyncSettings([corpus], prune=True, kv=False), print, show).run()
    assert runs == [0, 0, 2]


@pytest.mark.slow
def test_it_outlasts_a_restart_of_the_server(llama, tmp_path):
    corpus, store = write(tmp_path / "corpus", {"a.txt": "Old.", "b.txt": "Gone."}), tmp_path / "store"
    with serving(llama, store) as client:
        port = str(client.base_url.port)
        process = Forked("precompute", corpus, "--url", client.base_url, "--watch", "--prune", "--json")
        until(lambda: process.stdout.read_text() or process.wait(0) is not None)
    try:
        (write(corpus, {"a.txt": "New."}) / "b.txt").unlink()
        until(lambda: "Waiting for the server" in process.stderr.read_text() or process.wait(0) is not None)
        with serving(llama, store, "--port", port) as client:
            until(lambda: process.stdout.read_text().count("\n") == 2 or process.wait(0) is not None)
            assert json.loads(process.stdout.read_text().splitlines()[1])["pruned_ids"] == ["b.txt"]
            until(lambda: client.get("/v1/documents/a.txt").json()["kv_tokens"])
            assert client.get("/v1/documents/a.txt").json()["text"] == "New."
    finally:
        process.terminate()
        process.wait()
