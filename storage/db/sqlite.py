"""The database in a store's folder, and the file lock that all who write there take."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from storage.db.database import LOCK_SECONDS, POLL_SECONDS, Database
from storage.db.schema import FORMAT
from storage.durable import make_folder
from storage.errors import StoreError, StoreFullError, writing_to_disk

CATALOG = "catalog.sqlite"
_BUSY_SECONDS = 30
_NO_ROOM_BYTES = 1 << 20


class SqliteDatabase(Database):
    def __init__(self, store: Path) -> None:
        self.root, self.needs_scrub = store, False
        try:
            make_folder(store)
        except OSError as error:
            raise StoreError(f"The store {store} cannot be opened: {error.strerror}.") from error
        self._lock = filelock.FileLock(store.absolute() / "lock")
        url = sa.URL.create("sqlite", database=str(store / CATALOG))
        # Parameters are users' text, which must not reach a log through an error.
        self._engine = sa.create_engine(
            url, connect_args={"timeout": _BUSY_SECONDS}, hide_parameters=True, max_overflow=-1
        )
        sa.event.listen(self._engine, "connect", _configure)
        try:
            if self._version(str(self.root)) != FORMAT:
                self._migrate()
        except BaseException:
            self.close()
            raise

    def _migrate(self) -> None:
        from storage.db.migrations import migrate  # Alembic takes a while to import

        with self.lock():
            if (version := self._version(str(self.root))) is None and self._was_catalogued():
                raise StoreError(
                    f"The store {self.root} has lost its catalog: restore {CATALOG}, or use another folder."
                )
            if version != FORMAT:
                with self.transaction() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                    connection.exec_driver_sql("BEGIN IMMEDIATE")  # the driver would leave DDL outside a transaction
                    migrate(connection, self.root, version)

    def _was_catalogued(self) -> bool:
        """Only a store that has had a catalog has this folder. Taken for a new one, it would lose its KV to `gc`."""
        return (self.root / "incoming").is_dir() and any(self.root.glob("segments/*/*"))

    @contextmanager
    def lock(self) -> Iterator[None]:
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
        try:
            with self._engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            name = getattr(error.orig, "sqlite_errorname", "")
            full = name == "SQLITE_FULL" or (name.startswith("SQLITE_IOERR") and self._has_no_room())
            kind = StoreFullError if full else StoreError
            raise kind(f"The catalog of the store {self.root} cannot be used: {error.orig}.") from error

    def reserve(self, work: int | None) -> bool:
        """A folder has one server as a rule, and work that two do twice comes to no harm."""
        return True

    def check(self) -> None:
        if not (self.root / CATALOG).is_file():
            raise StoreError("The store's folder has gone.")

    def _has_no_room(self) -> bool:
        with suppress(OSError):
            return shutil.disk_usage(self.root).free < _NO_ROOM_BYTES
        return False

    def scrub(self) -> None:
        """Empties the write-ahead log, which still holds deleted text. A long read can put that off."""
        self.needs_scrub = True
        with self.writing() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout=500")
            try:
                self.needs_scrub = bool(connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar())
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout={1000 * _BUSY_SECONDS}")

    def close(self) -> None:
        self._engine.dispose()


def _configure(connection: Any, _: object) -> None:
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute("PRAGMA secure_delete=ON")
    connection.execute("PRAGMA cache_size=-16384")  # KiB
