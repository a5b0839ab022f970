"""Opens the catalog's database, and holds the lock that all who write to a store take."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from storage.durable import make_folder
from storage.errors import StoreError, StoreFullError, writing_to_disk
from storage.schema import FORMAT, store_format

CATALOG = "catalog.sqlite"
_WAIT_SECONDS = 120
_BUSY_SECONDS = 30
_NO_ROOM_BYTES = 1 << 20


class Database:
    """Safe to use from several threads and processes."""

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
            if self._version() != FORMAT:
                self._migrate()
        except BaseException:
            self.close()
            raise

    def _version(self) -> int | None:
        with self.transaction() as connection:
            names, version, revision = sa.inspect(connection).get_table_names(), None, None
            if store_format.name in names:
                version = connection.scalar(sa.select(store_format.c.version))
            if "alembic_version" in names:
                revision = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        for found in (version, revision):
            if found is not None and str(found) not in map(str, range(1, FORMAT + 1)):
                message = f"The store {self.root} has format {found}, from a newer kvblend. This one reads {FORMAT}."
                raise StoreError(message)
        return version

    def _migrate(self) -> None:
        from storage.migrations import migrate  # Alembic takes a while to import

        with self.lock():
            if (version := self._version()) is None and self._was_catalogued():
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
        """A thread may take it again. The system frees it when its holder is killed."""
        with writing_to_disk():
            try:
                self._lock.acquire(_WAIT_SECONDS, poll_interval=0.002)
            except filelock.Timeout as error:
                raise StoreError(f"Another process has held the store {self.root} for {_WAIT_SECONDS} s.") from error
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """For reading, or for a caller that holds the lock."""
        try:
            with self._engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            name = getattr(error.orig, "sqlite_errorname", "")
            full = name == "SQLITE_FULL" or (name.startswith("SQLITE_IOERR") and self._has_no_room())
            kind = StoreFullError if full else StoreError
            raise kind(f"The catalog of the store {self.root} cannot be used: {error.orig}.") from error

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self.lock(), self.transaction() as connection:
            yield connection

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
