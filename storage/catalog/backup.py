"""Copies a store's catalog, which is all of it but the KV and learned text, and makes a new store from such a copy."""

import os
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from storage.catalog.catalog import Catalog
from storage.catalog.jobs import add_job, cancel_jobs
from storage.db.schema import documents, files, garbage, segments, totals
from storage.db.sqlite import CATALOG
from storage.durable import make_folder, sync_folder
from storage.errors import NoStoreError, StoreError, UserError
from storage.keys import Scope
from storage.kv.references import in_parts
from storage.scratch import removed_afterwards, taken

_BACKUP_MARK = int.from_bytes(b"kvbk")  # SQLite's application id
_MARK_AT = 68  # in the file's header
_DOCUMENTS_A_JOB = 1000


def back_up(store: Path, file: Path) -> dict[str, int]:
    """It reads one snapshot, so writers go on meanwhile. An earlier backup stays until the new one is whole."""
    if not (store / CATALOG).is_file():
        raise NoStoreError(f"There is no store in {store}.")
    if file.exists() and not _is_backup(file):
        raise UserError(f"{file} exists, and is not an earlier backup. Choose another name.")
    with _explained(f"The backup {file} cannot be written"), _partial_copy(file) as partial:
        with closing(sqlite3.connect(_read_only(store / CATALOG), 30, uri=True)) as source:
            source.execute("VACUUM INTO CAST(? AS TEXT)", [os.fsencode(partial.absolute())])
        _leave_out_learned(partial)
        with closing(sqlite3.connect(partial)) as copy:
            copy.execute(f"PRAGMA application_id={_BACKUP_MARK}")
            (count,) = copy.execute("SELECT count(*) FROM documents").fetchone()
        _settle(partial, file)
    return {"documents": count, "backup_bytes": file.stat().st_size}


def _leave_out_learned(file: Path) -> None:
    """The copy may have any format. It is written anew, since a page can keep bytes of the rows that have left it."""
    rewritten = file.with_suffix(".rewritten")
    with closing(sqlite3.connect(file)) as copy:
        tables = {name for (name,) in copy.execute("SELECT name FROM sqlite_master")}
        if not copy.execute("SELECT 1 FROM learned LIMIT 1").fetchall():
            return
        copy.execute("PRAGMA journal_mode=OFF").fetchall()
        if "files" in tables:
            copy.execute("DELETE FROM files WHERE name IN (SELECT key FROM learned)")
        copy.executescript("""
            DELETE FROM anchors WHERE passage IN (SELECT passage FROM learned);
            DELETE FROM passages WHERE number IN (SELECT passage FROM learned);
            DELETE FROM learned;
        """)
        rewritten.touch(0o600)
        copy.execute("VACUUM INTO CAST(? AS TEXT)", [os.fsencode(rewritten.absolute())])
    rewritten.replace(file)


@contextmanager
def _partial_copy(file: Path) -> Iterator[Path]:
    """An empty file in a locked folder. On macOS a lock on the file itself would collide with SQLite's own."""
    folder = file.with_name(f"{file.name}.kvblend-partial")
    if folder.is_symlink() or folder.is_file():
        folder.unlink()
    folder.mkdir(0o700, exist_ok=True)
    with taken(folder), removed_afterwards(folder):
        folder.chmod(0o700)
        for leftover in folder.iterdir():
            leftover.unlink()
        partial = folder / CATALOG
        partial.touch(0o600)  # it holds every tenant's text
        yield partial


def _read_only(catalog: Path) -> str:
    """Even a reader makes a log beside the catalog. Where it cannot, and there is none, nobody is writing."""
    is_frozen = not os.access(catalog.parent, os.W_OK) and not catalog.with_name(f"{CATALOG}-wal").exists()
    return f"{catalog.absolute().as_uri()}?{'immutable=1' if is_frozen else 'mode=ro'}"


def restore(file: Path, store: Path) -> dict[str, int]:
    """The store appears only once it is whole, with jobs that compute its KV when a server runs on it."""
    if not _is_backup(file):
        raise UserError(f"{file} is not a backup that `kvblend store backup` wrote.")
    if any(store.glob(f"{CATALOG}*")) or any(store.glob("segments/*/*")):
        raise UserError(f"There is a store in {store} already. Restore into a new folder.")
    staging = store / ".restoring"
    try:
        with _explained(f"The backup {file} cannot be restored"):
            shutil.rmtree(staging, ignore_errors=True)
            make_folder(staging)
            shutil.copyfile(file, staging / CATALOG)
            with closing(sqlite3.connect(staging / CATALOG)) as copy:
                if (verdict := copy.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                    raise StoreError(f"The backup {file} is damaged: {' '.join(verdict.split())}.")
                copy.executescript("PRAGMA application_id=0; PRAGMA journal_mode=WAL")
            with closing(Catalog(staging)) as catalog:
                count = _plan_rebuild(catalog)
                catalog.database.scrub()  # which moves the log into the catalog's file
            _settle(staging / CATALOG, store / CATALOG)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return {"documents": count}


def _plan_rebuild(catalog: Catalog) -> int:
    groups = defaultdict(list)
    with catalog.database.writing() as connection:
        connection.execute(files.delete())
        connection.execute(garbage.delete())
        connection.execute(segments.update().values(computed=False))
        connection.execute(totals.update().values(file_bytes=0))
        cancel_jobs(connection)
        for row in connection.execute(sa.select(*documents.c["tenant", "salt", "collection", "id"])):
            groups[Scope(row.tenant, row.salt), row.collection].append(row.id)
        for (scope, collection), ids in groups.items():
            for some in in_parts(ids, _DOCUMENTS_A_JOB):
                add_job(connection, scope, collection, some)
    return sum(map(len, groups.values()))


def _is_backup(file: Path) -> bool:
    with _explained(f"{file} cannot be read"), file.open("rb") as raw:
        head = raw.read(_MARK_AT + 4)
    return head.startswith(b"SQLite format 3") and int.from_bytes(head[_MARK_AT:]) == _BACKUP_MARK


def _settle(temporary: Path, path: Path) -> None:
    with temporary.open("rb") as raw:
        os.fsync(raw.fileno())
    temporary.replace(path)
    sync_folder(path.parent)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"{what}: {getattr(error, 'strerror', None) or error}.") from error
