"""Opens the catalog's database."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from storage.durable import make_folder
from storage.errors import StoreError, StoreFullError
from storage.schema import FORMAT, store_format, tables


class Database:
    """Safe to use from several threads."""

    def __init__(self, store: Path) -> None:
        self._store = store
        try:
            make_folder(store)
        except OSError as error:
            raise StoreError(f"The store {store} cannot be opened: {error.strerror}.") from error
        url = sa.URL.create("sqlite", database=str(store / "catalog.sqlite"))
        # Parameters are users' text, which must not reach a log through an error.
        self._engine = sa.create_engine(url, connect_args={"timeout": 30}, hide_parameters=True)
        sa.event.listen(self._engine, "connect", _configure)
        with self.transaction() as connection:
            version = None
            if sa.inspect(connection).has_table(store_format.name):
                version = connection.scalar(sa.select(store_format.c.version))
            if version is None:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                tables.create_all(connection)
                connection.execute(store_format.insert().values(version=FORMAT))
            elif version != FORMAT:
                raise StoreError(
                    f"The store {store} has format {version}, from a newer kvblend. This one reads {FORMAT}."
                )

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            full = getattr(error.orig, "sqlite_errorname", None) == "SQLITE_FULL"
            kind = StoreFullError if full else StoreError
            raise kind(f"The catalog of the store {self._store} cannot be used: {error.orig}.") from error

    def scrub(self) -> None:
        """Empties the write-ahead log, which still holds deleted text."""
        with self.transaction() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._engine.dispose()


def _configure(connection: Any, _: object) -> None:
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute("PRAGMA secure_delete=ON")
    connection.execute("PRAGMA cache_size=-16384")  # KiB
