"""The database in a store's folder, and the file lock that all who write there take."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import filelock
import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from storage.db import migrations
from storage.db.database import LOCK_SECONDS, POLL_SECONDS, Database
from storage.db.schema import FORMAT
from storage.db.signs import SignIndex, SqliteSigns
from storage.durable import make_folder
from storage.errors import StoreError, StoreFullError, writing_to_disk
from storage.headroom import Headroom

CATALOG = "catalog.sqlite"
_BUSY_SECONDS = 30
_PAGE_BYTES, _CHECKPOINT_PAGES = 4096, 1000
_PAGES_A_TURN = 64
_OLDEST_SQLITE = (3, 27)  # for VACUUM INTO


def _check_sqlite() -> None:
    needed = f"This Python has SQLite {sqlite3.sqlite_version}, and a store needs 3.27 with the JSON functions"
    refusal = StoreError(f"{needed}. Use a Python from conda-forge or python.org, or the Docker image.")
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise refusal
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute("SELECT * FROM json_each('[]')")  # before 3.38 a build may leave them out
        except sqlite3.DatabaseError as error:
            raise refusal from error


class SqliteDatabase(Database):
    def __init__(self, store: Path, reindex: migrations.Reindex | None = None) -> None:
        _check_sqlite()
        self.root, self.needs_scrub, self._reindex = store, False, reindex
        self.evict: Callable[[], None] = lambda: None
        """Called under the lock before a write, when the disk is nearly full."""
        self._identity: os.stat_result | None = None
        try:
            make_folder(store)
            self.headroom = Headroom(store / CATALOG)
        except OSError as error:
            raise StoreError(f"The store {store} cannot be opened: {error.strerror}.") from error
        self.headroom.release_reserve_if_exhausted()
        self._lock = filelock.FileLock(store.absolute() / "lock")
        url = sa.URL.create("sqlite", database=str(store / CATALOG))
        # Parameters are users' text, which must not reach a log through an error.
        # A cached statement would keep its last ones, which may be a whole document on each connection.
        options = {"timeout": _BUSY_SECONDS, "cached_statements": 0}
        self._engine = sa.create_engine(url, connect_args=options, hide_parameters=True, max_overflow=-1)
        sa.event.listen(self._engine, "connect", self._configure)
        try:
            try:
                self._open()
            except StoreFullError:
                self.headroom.rescue()
                self._open()
            self._identity = os.stat(store / CATALOG)
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        if self._version(str(self.root)) != FORMAT:
            self._migrate()

    def _configure(self, connection: Any, _: object) -> None:
        pages = min(_CHECKPOINT_PAGES, self.headroom.margin // 8 // _PAGE_BYTES + 1)  # the log must fit a small disk
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA secure_delete=ON")
        connection.execute("PRAGMA cache_size=-16384")  # KiB
        connection.execute(f"PRAGMA wal_autocheckpoint={pages}")
        connection.execute(f"PRAGMA journal_size_limit={2 * pages * _PAGE_BYTES}")

    def _migrate(self) -> None:
        with self.lock():
            if (version := self._version(str(self.root))) is None and self._was_catalogued():
                raise StoreError(
                    f"The store {self.root} has lost its catalog: restore {CATALOG}, or use another folder."
                )
            if version != FORMAT:
                with self.transaction() as connection:
                    connection.exec_driver_sql("PRAGMA auto_vacuum=INCREMENTAL")  # it takes only in a new file
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                    connection.exec_driver_sql("BEGIN IMMEDIATE")  # the driver would leave DDL outside a transaction
                    migrations.migrate(connection, self.root, version, self._reindex)

    def _was_catalogued(self) -> bool:
        """Only a store that has had a catalog has this folder. Taken for a new one, it would lose its KV to `gc`."""
        return (self.root / "incoming").is_dir() and any(self.root.glob("segments/*/*"))

    @contextmanager
    def lock(self) -> Iterator[None]:
        self.check()  # or taking the lock would make the folder anew
        with writing_to_disk():
            try:
                self._lock.acquire(LOCK_SECONDS, poll_interval=POLL_SECONDS)
            except filelock.Timeout as error:
                raise StoreError(f"Another process has held the store {self.root} for {LOCK_SECONDS} s.") from error
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Writes to a file that has been removed succeed, so one counts only if the catalog is still there after it."""
        self.check()
        try:
            with self._engine.begin() as connection:
                yield connection
            self.check()
        except (DBAPIError, sqlite3.Error) as error:
            name = getattr(cause := getattr(error, "orig", error), "sqlite_errorname", "")
            full = name == "SQLITE_FULL" or (name.startswith("SQLITE_IOERR") and self.headroom.is_exhausted)
            kind = StoreFullError if full else StoreError
            raise kind(f"The catalog of the store {self.root} cannot be used: {cause}.") from error

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        with self.transaction() as connection:
            connection.exec_driver_sql("BEGIN")  # the driver begins only before a write
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self.lock():
            if self.headroom.free < self.headroom.margin // 2:
                self.evict()
            self.headroom.release_reserve_if_exhausted()
            if self.headroom.is_exhausted:  # a write that fills the log would leave the catalog no room to take it in
                with suppress(StoreFullError):
                    self._checkpoint()
            with self.transaction() as connection:
                yield connection

    @property
    def log_room(self) -> int:
        return self.headroom.free - self.headroom.margin

    def sign_index(self, model: int, dimensions: int) -> SignIndex:
        return SqliteSigns()

    def reserve(self, work: int | None) -> bool:
        """A folder has one server as a rule, and work that two do twice comes to no harm."""
        return True

    def check(self) -> None:
        """Open connections keep the file's inode from being used again."""
        with suppress(OSError):
            if self._identity is None or os.path.samestat(self._identity, os.stat(self.root / CATALOG)):
                return
        raise StoreError("The store's catalog has been removed or replaced. Put it back, or restart the server.")

    def scrub(self) -> None:
        """Gives free pages back, and empties the log, which still holds deleted text. A long read can put that off."""
        self._empty_log()
        for _ in self.in_turns(range(self._pragma("freelist_count") // _PAGES_A_TURN * self._is_shrinkable)):
            if self.needs_scrub:
                return
            self._run(f"PRAGMA incremental_vacuum({_PAGES_A_TURN})")
            self._empty_log()

    def compact(self) -> None:
        """Rewrites a catalog that an older version made, if much of it is free and the disk has room for a copy."""
        pages = self._pragma("page_count")
        is_sparse = self._pragma("freelist_count") > pages // 4
        if is_sparse and not self._is_shrinkable and not self.headroom.lacking(2 * pages * _PAGE_BYTES):
            self._run("PRAGMA auto_vacuum=INCREMENTAL; VACUUM")

    @property
    def _is_shrinkable(self) -> bool:
        return bool(self._pragma("auto_vacuum"))

    def _pragma(self, name: str) -> int:
        with self.transaction() as connection:
            return int(connection.exec_driver_sql(f"PRAGMA {name}").scalar_one())

    def _run(self, script: str) -> None:
        """As a script, since the driver would stop a vacuum after its first page."""
        with self.writing() as connection:
            cast(sqlite3.Connection, connection.connection.driver_connection).executescript(script)

    def _empty_log(self) -> None:
        self.needs_scrub = True
        with self.writing():
            self._checkpoint()

    def _checkpoint(self) -> None:
        with self.transaction() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout=500")
            try:
                self.needs_scrub = bool(connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar())
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout={1000 * _BUSY_SECONDS}")

    def close(self) -> None:
        self._engine.dispose()
