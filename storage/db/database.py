"""What the catalog needs of its database, which is SQLite in a store's folder and PostgreSQL in a cluster."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import sqlalchemy as sa

from storage.db.schema import FORMAT, store_format
from storage.db.signs import SignIndex
from storage.errors import StoreError

T = TypeVar("T")

LOCK_SECONDS = 120
POLL_SECONDS = 0.002
"""How often a writer that waits for the lock may have to ask for it."""


class Database(ABC):
    """Safe to use from several threads and processes."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """The one lock that all writers take. A thread may take it again, and it is freed if its holder is killed."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[sa.Connection]:
        """For reading, or for a caller that holds the lock."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[sa.Connection]:
        """For reading with several statements, which all see the catalog as it was at the first."""

    @abstractmethod
    def reserve(self, work: int | None) -> bool:
        """Whether this process is to do that piece of work. It gives up the one that it had."""

    @abstractmethod
    def scrub(self) -> None:
        """Clears deleted text out of the database's files, as far as a client can."""

    @abstractmethod
    def check(self) -> None:
        """Raises StoreError if the database has gone."""

    @abstractmethod
    def sign_index(self, model: int, dimensions: int) -> SignIndex:
        """Raises StoreError if this database cannot compare vectors."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def log_room(self) -> int:
        """The bytes that one transaction may write, as far as a client can tell."""
        return 1 << 40

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self.lock(), self.transaction() as connection:
            yield connection

    def in_turns(self, parts: Iterable[T]) -> Iterator[T]:
        """For a long change that takes the lock for each part. A waiting writer gets in between them."""
        for number, part in enumerate(parts):
            time.sleep(2 * POLL_SECONDS if number else 0)
            yield part

    def _version(self, name: str) -> int | None:
        """None for an empty database. `name` is for the message that refuses a newer one."""
        with self.transaction() as connection:
            names, version, revision = sa.inspect(connection).get_table_names(), None, None
            if store_format.name in names:
                version = connection.scalar(sa.select(store_format.c.version))
            if "alembic_version" in names:
                revision = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        for found in (version, revision):
            if found is not None and str(found) not in map(str, range(1, FORMAT + 1)):
                raise StoreError(f"The store {name} has format {found}, from a newer kvblend. This one reads {FORMAT}.")
        return version
