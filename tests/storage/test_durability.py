import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from storage.catalog import upkeep
from storage.catalog.catalog import Catalog
from storage.errors import DamagedSegmentError, StoreError, StoreFullError
from storage.kv.segment_store import SegmentStore
from storage.kv.segment_writer import SegmentWriter
from tests.support.synthetic import FILE_BYTES, is_right, key_of, kv_of, on_disk, put, read, texts

NAMES, WORDS = st.sampled_from("abc"), st.sampled_from("uvwxyz")


@pytest.mark.slow
def test_no_kill_loses_a_document_or_leaves_wrong_kv():
    command = [sys.executable, "-m", "tests.storage.crashes", "24"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert done.returncode == 0, done.stderr
    assert sum(json.loads(done.stdout).values()) == 24


class StoreAgainstDictionaries(RuleBasedStateMachine):
    """The model: texts by name, and the keys on disk from the least lately used on."""

    def __init__(self):
        super().__init__()
        self.folder, self.texts, self.files, self.room = Path(tempfile.mkdtemp()), {}, [], 100
        self.open()

    def open(self):
        self.catalog = Catalog(self.folder)
        self.store = SegmentStore(self.catalog.disk, 2 * FILE_BYTES)

    def teardown(self):
        self.catalog.close()
        shutil.rmtree(self.folder)

    def drop_unused(self):
        used = {key_of(word) for text in self.texts.values() for word in text.split()}
        self.files = [name for name in self.files if name.removesuffix(".damaged") in used]

    @rule(name=NAMES, words=st.lists(WORDS, min_size=1, max_size=3))
    def put(self, name, words):
        put(self.catalog, self.store, name, " ".join(words))
        for key in map(key_of, words):
            self.files = self.files if key in self.files else [*self.files, key][-self.room :]
        self.texts[name] = " ".join(words)
        self.drop_unused()

    @rule(name=NAMES)
    def delete(self, name):
        assert self.catalog.delete("t", "c", name) == bool(self.texts.pop(name, None))
        self.drop_unused()

    @rule(word=WORDS)
    def read(self, word):
        key = key_of(word)
        assert (self.store.locate(key) != "miss") == (key in self.files)
        if key in self.files:
            assert is_right(read(self.store, key), key)
            self.files.sort(key=key.__eq__)

    @rule(word=WORDS)
    def corrupt(self, word):
        if (key := key_of(word)) in self.files and not any(name.endswith(".damaged") for name in self.files):
            path, cold = self.catalog.disk.path(key), SegmentStore(self.catalog.disk, 0)
            path.write_bytes(path.read_bytes()[:-4] + b"oops")
            with pytest.raises(DamagedSegmentError) as raised:
                read(cold, key)
            cold.discard(raised.value)
            cold._discarding.shutdown()
            self.files = [f"{key}.damaged", *(name for name in self.files if name != key)]

    @rule(room=st.integers(1, 5))
    def restart(self, room):
        self.catalog.disk.tidy()
        self.catalog.close()
        self.open()
        self.catalog.settings(max_size=room * FILE_BYTES)
        self.catalog.disk.tidy()
        self.room, self.files = room, self.files[-room:]

    @rule()
    def collect_garbage(self):
        upkeep.collect_garbage(self.catalog)
        self.files = [name for name in self.files if not name.endswith(".damaged")]

    @invariant()
    def agrees(self):
        assert texts(self.catalog) == self.texts
        assert on_disk(self.folder) == dict.fromkeys(self.files, FILE_BYTES)
        assert upkeep.stats(self.catalog, None)["kv_bytes"] == len(self.files) * FILE_BYTES


TestStoreAgainstDictionaries = pytest.mark.slow(StoreAgainstDictionaries.TestCase)
TestStoreAgainstDictionaries.settings = settings(max_examples=20, stateful_step_count=25)


@pytest.fixture
def catalog(tmp_path):
    with closing(Catalog(tmp_path)) as opened:
        yield opened


def test_eviction_passes_over_a_file_that_is_being_read(catalog, tmp_path):
    store = SegmentStore(catalog.disk, 0)
    catalog.settings(max_size=2 * FILE_BYTES)
    put(catalog, store, "a", "old new")
    with closing(Catalog(tmp_path)) as other, other.disk.open(key_of("old")):
        put(catalog, store, "b", "newest")
        assert on_disk(tmp_path).keys() == {key_of("old"), key_of("newest")}
        catalog.settings(max_size=FILE_BYTES)
        with pytest.raises(StoreFullError, match="max-store-size"):
            put(catalog, store, "c", "late")
    assert on_disk(tmp_path).keys() == {key_of("old"), key_of("newest")}
    assert texts(catalog) == {"a": "old new", "b": "newest"}


def test_gc_spares_what_a_running_precompute_has_not_yet_claimed(catalog, tmp_path):
    SegmentWriter(catalog.disk).write(key_of("a"), kv_of(key_of("a")))
    with catalog.disk.filling():
        assert upkeep.collect_garbage(catalog)["removed_files"] == 0
    assert upkeep.collect_garbage(catalog) == {"removed_files": 1, "freed_bytes": FILE_BYTES}


def test_writers_that_share_a_new_store_keep_its_cap_and_its_account(tmp_path):
    def fill(writer):
        with closing(Catalog(tmp_path)) as own:
            own.settings(max_size=5 * FILE_BYTES)
            for n in range(10):
                put(own, SegmentStore(own.disk, 0), f"{writer}{n % 4}", f"shared{n} {writer}{n}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, "abc"))
    with closing(Catalog(tmp_path)) as catalog:
        assert texts(catalog) == {f"{w}{n % 4}": f"shared{n} {w}{n}" for w in "abc" for n in range(10)}
        assert upkeep.stats(catalog, None)["kv_bytes"] == sum(on_disk(tmp_path).values()) <= 5 * FILE_BYTES


def test_a_store_that_has_lost_its_catalog_is_not_taken_for_a_new_one(catalog, tmp_path):
    put(catalog, SegmentStore(catalog.disk, 0), "a", "word")
    catalog.close()
    (tmp_path / "catalog.sqlite").write_bytes(b"")
    with pytest.raises(StoreError, match="lost its catalog"):
        Catalog(tmp_path)


def test_files_can_be_removed_while_the_catalog_has_no_room(catalog, tmp_path, monkeypatch):
    for key in map(key_of, "ab"):
        SegmentWriter(catalog.disk).write(key, kv_of(key))
    with monkeypatch.context() as patch:
        patch.setattr("storage.kv.ledger.record", Mock(side_effect=StoreFullError))
        for key in map(key_of, "ab"):
            with pytest.raises(StoreFullError):
                catalog.disk.abandon([key])
    catalog.disk.tidy()
    assert (on_disk(tmp_path), upkeep.stats(catalog, None)["kv_bytes"]) == ({}, 0)


def test_a_long_read_does_not_hold_up_a_delete_and_the_text_is_scrubbed_afterwards(catalog, tmp_path):
    put(catalog, SegmentStore(catalog.disk, 0), "a", "confidential")
    with closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as reader:
        reader.executescript("BEGIN; SELECT * FROM documents")
        assert catalog.delete("t", "c", "a")
        assert catalog.database.needs_scrub
    catalog.disk.tidy()
    assert not any(b"confidential" in path.read_bytes() for path in tmp_path.glob("catalog*"))
