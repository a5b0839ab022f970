"""Backups, a store that goes away, a disk that fills, what a delete leaves, and whose KV is evicted."""

import fcntl
import random
import shutil
import sqlite3
import struct
import subprocess
import sys
import threading
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa

from storage.catalog import jobs, upkeep
from storage.catalog.backup import back_up, restore
from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document, Passage
from storage.errors import StoreError, StoreFullError, UserError
from storage.keys import Scope, place_of
from storage.kv.ledger import Owner
from storage.kv.segment_store import SegmentStore
from storage.kv.segment_writer import SegmentWriter
from storage.scratch import taken
from tests.support.files import holds
from tests.support.servers import until
from tests.support.synthetic import FILE_BYTES, key_of, kv_of, on_disk, put, put_job, texts

SECRET = "The night watchman keeps the zebracode under the third flowerpot from the door of the harbour office."
OTHER = "Bicycles travel free on every crossing in winter, provided that their owners lash them to the rail."


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def catalog(folder):
    with closing(Catalog(folder)) as catalog:
        yield catalog


def keep(catalog, name, text, tenant="t"):
    catalog.put(
        tenant, "c", [(Document(text, name, metadata={"about": text[:60]}), [SegmentRow(text, 1, key_of(text))])]
    )


def write(catalog, word, tenant="t", *, learned=False):
    SegmentWriter(catalog.disk, owner=Owner(place_of(tenant), learned)).write(key_of(word), kv_of(key_of(word)))


def learn(catalog, text, tenant="t", space=1):
    write(catalog, name := f"{space}{text}", tenant, learned=True)
    catalog.learned.add(tenant, space, Passage(text), 1, key_of(name), FILE_BYTES, catalog.deletions.known(tenant))


def test_a_backup_during_writes_restores_all_that_was_acknowledged_with_jobs_for_the_kv(catalog, folder, tmp_path):
    store, done, stop = SegmentStore(catalog.disk, 0), [], threading.Event()

    def keep_writing():
        while not stop.is_set():
            put(catalog, store, str(len(done)), f"word{len(done)}")
            done.append(str(len(done)))

    put_job(catalog, Scope("u", "pepper"), "d", [Document("Waiting.", "w")])
    put(catalog, store, "first", "word")
    (writer := threading.Thread(target=keep_writing, daemon=True)).start()
    for _ in range(3):
        acknowledged = {"first", *done}
        back_up(folder, tmp_path / "backup")
    stop.set()
    writer.join()
    restore(tmp_path / "backup", tmp_path / "new")
    with closing(Catalog(tmp_path / "new")) as new:
        assert acknowledged <= texts(new).keys()
        assert (new.disk.used_bytes(), list(upkeep.verify(new, None, iter))) == (0, [])
        assert [job.total for job in new.jobs.page("t", 5)[0]] == [len(texts(new))]
        assert {new.jobs.start_step().scope for _ in range(2)} == {Scope("t"), Scope("u", "pepper")}


def test_backup_and_restore_overwrite_nothing_else_and_refuse_damage(catalog, folder, tmp_path):
    keep(catalog, "a", SECRET)
    back_up(folder, file := tmp_path / "backup")
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:20_000])
    (notes := tmp_path / "notes").write_text("Mine.")
    for action, arguments, cause in [
        (back_up, (folder, notes), "not an earlier backup"),
        (back_up, (folder, tmp_path / "absent/backup"), "cannot be written"),
        (back_up, (tmp_path / "absent", file), "no store"),
        (restore, (file, folder), "already"),
        (restore, (notes, tmp_path / "new"), "not a backup"),
        (restore, (cut, tmp_path / "new"), "malformed|damaged"),
    ]:
        with pytest.raises(UserError, match=cause):
            action(*arguments)
    assert (notes.read_text(), list(tmp_path.glob("new/*")), texts(catalog)) == ("Mine.", [], {"a": SECRET})


def test_stats_count_no_file_that_is_gone(catalog):
    put(catalog, SegmentStore(catalog.disk, 0), "a", "one two")
    catalog.disk.path(key_of("one")).unlink()
    stats = upkeep.stats(catalog, None)
    assert (stats["files"], stats["kv_bytes"], stats["segments_without_kv"]) == (1, FILE_BYTES, 1)


@pytest.mark.parametrize("replaced", [False, True])
def test_nothing_is_acknowledged_or_made_anew_once_the_store_has_gone(catalog, folder, replaced):
    keep(catalog, "a", SECRET)
    shutil.rmtree(folder)
    if replaced:
        Catalog(folder).close()
    for action in (
        lambda: keep(catalog, "b", OTHER),
        lambda: write(catalog, "word"),
        lambda: put_job(catalog, Scope(), "c", [Document("Text.", "c")]),
        catalog.tidy,
        catalog.check,
    ):
        with pytest.raises(StoreError, match="removed or replaced"):
            action()
    assert folder.exists() == replaced


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path], check=False).returncode:
        pytest.skip("It needs the right to mount a tmpfs.")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill_up(path):
    with suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_kv_makes_way_on_a_small_disk_and_text_is_refused_before_the_way_out_is_blocked(small_disk):
    chance = random.Random(0)
    with closing(Catalog(small_disk / "store")) as catalog:
        for number in range(30):
            catalog.disk.write(key_of(str(number)), bytes(300_000))
        assert catalog.disk.evictions == 30 - len(on_disk(small_disk / "store")) > 15
        with pytest.raises(StoreFullError, match="disk"):  # noqa: PT012
            for number in range(1000):
                keep(catalog, str(number), chance.randbytes(8000).hex(" "))
        assert number > 5
        assert catalog.delete_collection("t", "c") == number


@pytest.mark.parametrize("with_reserve", [True, False])
def test_every_way_out_works_on_a_disk_that_something_else_has_filled(small_disk, with_reserve):
    folder, filler = small_disk / "store", small_disk / "filler"
    with closing(Catalog(folder)) as catalog:
        for name in "ab":
            keep(catalog, name, f"{name} {SECRET}")
        job = put_job(catalog, Scope("t"), "c", [Document(OTHER, "c")])
        for number in range(0 if with_reserve else 8):
            catalog.disk.write(key_of(str(number)), bytes(200_000))
        catalog.tidy()
        if not with_reserve:
            (folder / "reserve").unlink()
        fill_up(filler)
        catalog.cancel_job("t", job.id)
        assert catalog.delete("t", "c", "a")
    if not with_reserve:
        fill_up(filler)
    with closing(Catalog(folder)) as catalog:
        catalog.settings(max_size=1)
        upkeep.collect_garbage(catalog)
        assert (texts(catalog).keys(), catalog.jobs.page("t", 1)[0][0].status) == ({"b", "c"}, "cancelled")
        assert catalog.disk.used_bytes() == 0


@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize("replacing", [False, True])
def test_no_file_keeps_a_deleted_or_replaced_text_or_what_was_learned_of_it(catalog, folder, pending, replacing):
    for space, text in enumerate([SECRET, f"As I said: {SECRET[4:70]}".replace(" ", "\n"), "the zebracode", OTHER]):
        learn(catalog, text, space=space)
    put_job(catalog, Scope("t"), "c", [Document(SECRET, "a")]) if pending else keep(catalog, "a", SECRET)
    keep(catalog, "a", "New.") if replacing else catalog.delete("t", "c", "a")
    assert (holds(folder, "zebracod"), holds(folder, OTHER)) == (False, True)
    assert on_disk(folder).keys() == {key_of(f"3{OTHER}")}


def test_a_delete_spares_other_tenants_and_bars_learning_that_was_under_way(catalog, folder):
    learn(catalog, SECRET, tenant="u")
    keep(catalog, "a", SECRET)
    catalog.delete("t", "c", "a")
    learn(catalog, SECRET, space=2)
    catalog.learned.trim(1 << 30)
    assert on_disk(folder).keys() == {key_of(f"1{SECRET}")}


def test_deleted_texts_leave_nothing_behind_as_pages_are_split_and_merged(catalog, folder):
    chance, alive = random.Random(0), set()
    for step in range(200):
        if len(alive) > 40 and chance.random() < 0.6:
            alive.remove(number := chance.choice(sorted(alive)))
            catalog.delete("t", "c", str(number))
        else:
            alive.add(step)
            keep(catalog, str(step), f"marker{step:04} " * chance.choice([1, 4, 20, 60]))
    found = subprocess.run(["grep", "-rhoaE", "marker[0-9]{4}", folder], capture_output=True, check=True).stdout
    assert {int(word[6:]) for word in found.split()} == alive


def test_learned_kv_goes_first_and_evicts_no_stored_kv(catalog, folder):
    catalog.settings(max_size=3 * FILE_BYTES)
    write(catalog, "stored")
    for word in ("one", "two", "three"):
        write(catalog, word, "u", learned=True)
    assert on_disk(folder).keys() == set(map(key_of, ["stored", "two", "three"]))
    for word in ("second", "third"):
        write(catalog, word)
    assert not catalog.disk.has_room(FILE_BYTES, Owner(place_of("u"), expendable=True))
    with pytest.raises(StoreFullError):
        write(catalog, "four", "u", learned=True)
    assert on_disk(folder).keys() == set(map(key_of, ["stored", "second", "third"]))


def test_a_tenant_over_its_cap_evicts_only_its_own(catalog, folder):
    catalog.settings(max_tenant_size=2 * FILE_BYTES)
    write(catalog, "theirs", "u")
    for word in ("one", "two", "three"):
        write(catalog, word)
    assert on_disk(folder).keys() == set(map(key_of, ["theirs", "two", "three"]))
    catalog.settings(max_tenant_size=FILE_BYTES)
    catalog.disk.trim(each_tenant=True)
    assert on_disk(folder).keys() == set(map(key_of, ["theirs", "three"]))


def test_finished_jobs_are_pruned_by_count_and_by_age(catalog, monkeypatch):
    monkeypatch.setattr(jobs, "_KEPT_JOBS", 2)
    made = [put_job(catalog, Scope("t"), "c", [Document("Text.", "a")]).id for _ in range(5)]
    for name in made[1:]:
        catalog.cancel_job("t", name)
    made.append(put_job(catalog, Scope("t"), "c", [Document("Text.", "a")]).id)
    assert [job.id for job in catalog.jobs.page("t", 10)[0]] == [made[n] for n in (5, 4, 3, 0)]
    monkeypatch.setattr(jobs, "_KEPT_SECONDS", -1)
    catalog.tidy()
    assert [job.id for job in catalog.jobs.page("t", 10)[0]] == [made[5], made[0]]


def test_no_statement_needs_a_newer_sqlite_than_rhel_9_has(catalog, folder, monkeypatch):
    statements = []
    sa.event.listen(catalog.database._engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    put(catalog, SegmentStore(catalog.disk, 0), "a", "one two")
    learn(catalog, SECRET)
    put_job(catalog, Scope("t"), "c", [Document(SECRET, "a")])
    catalog.jobs.finish_step(catalog.jobs.start_step(), None)
    assert catalog.delete_collection("t", "c") == 1
    assert statements
    assert not [text for text in statements if "RETURNING" in text.upper() or "->>" in text]
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    with pytest.raises(StoreError, match=r"needs 3\.27 with"):
        Catalog(folder)


def fill_collection(catalog, count):
    chance = random.Random(0)
    for number in range(count):
        keep(catalog, str(number), " ".join(chance.choices(SECRET.split(), k=1500)))


def test_a_collection_is_deleted_on_a_full_disk_and_its_space_comes_back(small_disk):
    with closing(Catalog(small_disk / "store")) as catalog:
        fill_collection(catalog, 30)
        catalog.tidy()
        fill_up(small_disk / "filler")
        assert catalog.delete_collection("t", "c") == 30
        catalog.tidy()  # as a server does every few seconds
        assert shutil.disk_usage(small_disk).free > 700_000
    assert b"zebracode" not in (small_disk / "store" / "catalog.sqlite").read_bytes()


def test_gc_shrinks_a_catalog_that_an_older_version_made(folder):
    Catalog(folder).close()
    with closing(sqlite3.connect(folder / "catalog.sqlite")) as raw:
        raw.executescript("PRAGMA auto_vacuum=NONE; VACUUM")
    with closing(Catalog(folder)) as catalog:
        fill_collection(catalog, 50)
        catalog.delete_collection("t", "c")
        before = upkeep.catalog_bytes(catalog)
        upkeep.collect_garbage(catalog)
        assert upkeep.catalog_bytes(catalog) < before / 3


def test_a_read_only_store_is_backed_up(small_disk, tmp_path_factory):
    with closing(Catalog(small_disk / "store")) as catalog:
        keep(catalog, "a", SECRET)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert back_up(small_disk / "store", tmp_path_factory.mktemp("backups") / "b")["documents"] == 1


def test_a_killed_backup_leaves_nothing_beside_its_target(catalog, folder, tmp_path):
    keep(catalog, "a", SECRET)
    script = """if True:
        import os, pathlib, sys
        from storage.catalog import backup
        backup._settle = lambda *_: os.kill(os.getpid(), 9)
        backup.back_up(*map(pathlib.Path, sys.argv[1:]))"""
    assert subprocess.run([sys.executable, "-c", script, folder, tmp_path / "b"], check=False).returncode == -9
    until(lambda: list(tmp_path.iterdir()) == [folder])


def test_a_replacement_leaves_no_kv_of_the_old_text_even_if_its_job_never_runs(catalog, folder):
    write(catalog, SECRET)
    keep(catalog, "a", SECRET)
    assert len(on_disk(folder)) == 1
    put_job(catalog, Scope("t"), "c", [Document(OTHER, "a")])
    assert not on_disk(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="It stands in for macOS with a kind of lock that only Linux has.")
def test_a_store_is_backed_up_where_flock_and_sqlites_locks_collide(folder, tmp_path, monkeypatch):
    """They do on macOS. On Linux an open file's own lock collides with SQLite's in the same way."""
    flock = fcntl.flock

    def colliding_flock(file, operation):
        flock(file, operation)
        if operation != fcntl.LOCK_UN:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_RDLCK, 0, 0, 0, 0))

    monkeypatch.setattr(fcntl, "flock", colliding_flock)
    with closing(Catalog(folder)) as catalog:
        keep(catalog, "a", SECRET)
        back_up(folder, tmp_path / "backup")
    assert restore(tmp_path / "backup", tmp_path / "new") == {"documents": 1}
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o600


def test_a_backup_replaces_what_a_power_cut_left_but_not_one_that_is_being_written(catalog, folder, tmp_path):
    keep(catalog, "a", SECRET)
    partial = tmp_path / "b.kvblend-partial"
    partial.mkdir()
    (partial / "catalog.sqlite").write_text("Half a copy.")
    with taken(partial), pytest.raises(StoreError, match="cannot be written"):
        back_up(folder, tmp_path / "b")
    assert (partial / "catalog.sqlite").exists()
    assert back_up(folder, tmp_path / "b")["documents"] == 1
    partial.write_text("Half a copy.")
    assert back_up(folder, tmp_path / "b")["documents"] == 1
    assert not partial.exists()
