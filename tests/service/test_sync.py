"""`kvblend precompute`, run again and again."""

import json
import shutil
from contextlib import closing

import pytest

from storage.catalog.catalog import Catalog
from storage.document import Document
from tests.service.test_demand import NOTES, room_for, use, with_kv
from tests.support.commands import Forked, command, command_json
from tests.support.servers import serving, until
from tests.support.synthetic import on_disk


def write(folder, notes=NOTES[:6]):
    folder.mkdir()
    for note in notes:
        (folder / f"{note.id}.txt").write_text(note.text)
    return folder


def stored(folder):
    with closing(Catalog(folder)) as catalog:
        return {one.id: one.source for one in catalog.listings("default", "default")}


@pytest.fixture
def sync(llama, tmp_path):
    return lambda *given: command_json("precompute", *given, "--store", tmp_path / "store", "--model", llama)


def test_past_the_cap_an_unchanged_corpus_computes_nothing_whatever_was_evicted(llama, tmp_path):
    corpus = write(tmp_path / "corpus")
    with serving(llama, tmp_path / "sizing") as client:
        cap = room_for(client, 2)
    with serving(llama, tmp_path / "store", "--max-store-size", cap) as client:
        first = command_json("precompute", corpus, "--url", client.base_url)
        assert (first["stored"], with_kv(client)) == (6, {"n10.txt", "n11.txt"})
        assert first["tokens_to_compute"] + first["tokens_left_to_demand"] == first["tokens"]
        use(client, [Document("", "n15.txt")])
        files = on_disk(tmp_path / "store")
        again = command_json("precompute", corpus, "--url", client.base_url)
        assert (again["unchanged"], again["stored"], again["tokens_to_compute"]) == (6, 0, 0)
        assert (on_disk(tmp_path / "store"), "n15.txt" in with_kv(client)) == (files, True)


def test_no_kv_indexes_a_later_run_computes_and_what_was_evicted_is_left_to_demand(sync, llama, tmp_path):
    corpus, store = write(tmp_path / "corpus"), tmp_path / "store"
    (corpus / "photo.png").write_bytes(b"PNG")
    first = sync(corpus, "--no-kv")
    assert (first["stored"], first["skipped"], on_disk(store)) == (6, [str(corpus / "photo.png")], {})
    said = command("precompute", corpus, "--store", store, "--model", llama, "--dry-run").stdout
    assert all(part in said for part in ("Skipped", "photo.png", "in about", "MB of text", "pages"))
    assert (sync(corpus)["tokens_to_compute"], len(on_disk(store))) == (first["tokens"], 6)
    command_json("store", "gc", "--store", store, "--max-store-size", "0")
    assert (sync(corpus, "--max-store-size", "1GB")["tokens_to_compute"], on_disk(store)) == (0, {})


@pytest.mark.parametrize("old_stays", [False, True])
def test_a_new_checkout_of_a_named_folder_is_the_same_corpus_and_is_pruned(sync, tmp_path, old_stays):
    sync(old := write(tmp_path / "old"), "--no-kv", "--source", "notes")
    new = (shutil.copytree if old_stays else shutil.move)(old, tmp_path / "new")
    (new / "n10.txt").unlink()
    (new / "n11.txt").write_text("Edited.")
    done = sync(new, "--prune", "--no-kv", "--source", "notes")
    assert (done["stored"], done["unchanged"], done["pruned_ids"], done["errors"]) == (1, 4, ["n10.txt"], [])
    assert stored(tmp_path / "store") == {path.name: str(path) for path in new.iterdir()}


def test_another_folder_with_one_file_in_common_prunes_nothing_and_says_so(sync, tmp_path):
    sync(old := write(tmp_path / "old"), "--no-kv")
    shutil.rmtree(old)
    done = sync(write(tmp_path / "other", NOTES[5:9]), "--prune", "--no-kv")
    assert (done["pruned"], len(stored(tmp_path / "store"))) == (0, 9)
    assert f"still belongs to {old}" in done["warnings"][0]["message"]


@pytest.mark.slow
def test_watch_syncs_what_changes(llama, tmp_path):
    corpus, store = write(tmp_path / "corpus"), tmp_path / "store"
    process = Forked("precompute", corpus, "--store", store, "--model", llama, "--watch", "--prune", "--json")

    def runs():
        return list(map(json.loads, process.stdout.read_text().split("\n")[:-1]))

    try:
        until(runs)
        (corpus / "n10.txt").rename(corpus / "renamed.txt")
        until(lambda: runs()[1:])
    finally:
        process.terminate()
        process.wait()
    assert [(run["documents"], run["stored"], run["pruned"]) for run in runs()] == [(6, 6, 0), (1, 1, 1)]
    assert stored(store).keys() == {path.name for path in corpus.iterdir()}


def test_prune_takes_what_git_now_ignores_unless_that_is_everything(sync, tmp_path):
    sync(corpus := write(tmp_path / "corpus", NOTES[:2]), "--no-kv")
    (corpus / ".gitignore").write_text("n10.txt")
    assert sync(corpus, "--no-kv", "--prune")["pruned_ids"] == ["n10.txt"]
    (corpus / ".gitignore").write_text("*")
    with pytest.raises(AssertionError, match="no documents"):
        sync(corpus, "--no-kv", "--prune")
    assert list(stored(tmp_path / "store")) == ["n11.txt"]
    assert sync(corpus, "--no-kv", "--no-gitignore")["documents"] == 2
