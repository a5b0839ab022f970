"""The catalog's database in PostgreSQL. Its locks belong to a session, so they go when their holder does."""

import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError, SQLAlchemyError

from storage.cluster import schema
from storage.cluster.signs import PostgresSigns
from storage.db import migrations
from storage.db.database import LOCK_SECONDS, Database
from storage.db.schema import FORMAT
from storage.db.settings import StoreSettings, write_settings
from storage.db.signs import SignIndex
from storage.errors import NameTooLongError, NoStoreError, StoreError, StoreFullError, UnreachableError

_WRITERS = "1802920556, 0"  # a pair, because the locks on work are single numbers
_OBJECTS = 1802920557
_DISK_FULL, _INDEX_ROW_TOO_LARGE = "53100", "54000"
_CONNECTING = {"connect_timeout": "5", "keepalives_idle": "10", "keepalives_interval": "3", "keepalives_count": "3"}
# With the keepalives, the server frees a lost machine's locks within half a minute.
_SESSION = f"""
    SET search_path = kvblend; SET lock_timeout = '{LOCK_SECONDS}s'; SET jit = off;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 3; SET tcp_keepalives_count = 3
"""


class PostgresDatabase(Database):
    def __init__(self, address: str, reindex: migrations.Reindex, *, create: bool = True) -> None:
        url = _parse(address)
        self._name = url.set(query={}).render_as_string(hide_password=True)
        # Parameters are users' text, which must not reach a log through an error.
        url = url.set(drivername="postgresql+psycopg", query=_CONNECTING | dict(url.query))
        # Those who wait for an object store must not use up the connections that queries need.
        self._engine, self._lockers = engines = [
            sa.create_engine(url, client_encoding="utf8", hide_parameters=True, pool_pre_ping=True, pool_size=size)
            for size in (5, 1)
        ]
        for engine in engines:
            sa.event.listen(engine, "connect", _configure, insert=True)
        self._turn, self._holder = threading.RLock(), threading.local()
        self._reservation: sa.Connection | None = None
        try:
            if (version := self._version(self._name)) is None and not create:
                raise NoStoreError(f"There is no store in {self._name}.")
            if version != FORMAT:
                self._migrate(reindex)
            with self.transaction() as connection:
                self.id: str = connection.execute(sa.select(schema.cluster.c.id)).scalar_one()
        except BaseException:
            self.close()
            raise

    def _migrate(self, reindex: migrations.Reindex) -> None:
        with self.lock():
            if (version := self._version(self._name)) == FORMAT:
                return
            with self.transaction() as connection:
                if connection.scalar(sa.text("SELECT to_regnamespace('kvblend') IS NULL")):
                    connection.execute(sa.text("CREATE SCHEMA kvblend"))
                migrations.migrate(connection, None, version, reindex)
                if version is None:
                    schema.tables.create_all(connection)
                    connection.execute(schema.cluster.insert(), {"id": uuid.uuid4().hex})
                    write_settings(connection, StoreSettings(max_size=None))

    @contextmanager
    def lock(self) -> Iterator[None]:
        if getattr(self._holder, "connection", None):
            yield
            return
        with self._turn, self._explained(), self._engine.connect() as connection:
            try:
                connection.execute(sa.text(f"SELECT pg_advisory_lock({_WRITERS})"))
                connection.commit()
                self._holder.connection = connection
                yield
            finally:
                self._holder.connection = None
                _unlock(connection)

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """The lock's holder works in the lock's session, so it cannot go on writing after it has lost that."""
        held: sa.Connection | None = getattr(self._holder, "connection", None)
        if held and held.invalidated:
            raise UnreachableError(f"The connection to the catalog {self._name} was lost.")
        with self._explained(), held.begin() if held else self._engine.begin() as begun:
            yield begun if isinstance(begun, sa.Connection) else begun.connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        with self.transaction() as connection:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            state = getattr(error.orig, "sqlstate", None)
            if state == _INDEX_ROW_TOO_LARGE:
                raise NameTooLongError("A tenant, collection and id may have 2,600 bytes together at most.") from None
            passing = UnreachableError if isinstance(error, OperationalError) else StoreError
            cause = str(error.orig).partition("\n")[0]  # the lines after it can quote users' text
            message = f"The catalog {self._name} cannot be used: {cause}."
            raise (StoreFullError if state == _DISK_FULL else passing)(message) from None
        except sa.exc.TimeoutError:
            raise UnreachableError(f"The catalog {self._name} is too busy.") from None

    def reserve(self, work: int | None) -> bool:
        if self._reservation:
            _unlock(self._reservation)
            self._reservation.close()
            self._reservation = None
        if work is None:
            return False
        with self._explained():
            self._reservation = connection = self._engine.connect()
            with connection.begin():
                return bool(connection.scalar(sa.select(sa.func.pg_try_advisory_lock(sa.cast(work, sa.BigInteger)))))

    @contextmanager
    def holding(self, keys: Collection[str], *, wait: bool) -> Iterator[list[str]]:
        """Locks the segments' objects, apart from the writers' lock. Unless it may `wait`, it gives those it got."""
        function = sa.func.pg_advisory_lock if wait else sa.func.pg_try_advisory_lock
        key = sa.func.unnest(sa.literal(sorted(keys), sa.ARRAY(sa.Text))).column_valued()
        with self._explained(), self._lockers.connect() as connection:
            try:
                taken = connection.execute(sa.select(key, function(_OBJECTS, sa.func.hashtext(key)))).all()
                connection.commit()
                yield [row[0] for row in taken if wait or row[1]]
            finally:
                _unlock(connection)

    def sign_index(self, model: int, dimensions: int) -> SignIndex:
        return PostgresSigns(self, model, dimensions)

    def scrub(self) -> None:
        """That is up to the server's vacuum, and to how long it keeps its log."""

    def check(self) -> None:
        with self.transaction() as connection:
            connection.execute(sa.select(schema.cluster))

    def close(self) -> None:
        self.reserve(None)
        self._engine.dispose()
        self._lockers.dispose()


def _parse(address: str) -> sa.URL:
    with suppress(ArgumentError, ValueError):
        url = sa.make_url(address)
        if url.get_backend_name() in ("postgres", "postgresql") and "@" not in (url.host or ""):
            return url.set(drivername="postgresql")
    raise StoreError("--catalog takes postgresql://USER:PASSWORD@HOST:PORT/DATABASE. Percent-encode the password.")


def _configure(connection: Any, _: object) -> None:
    connection.execute(_SESSION)
    connection.commit()


def _unlock(connection: sa.Connection) -> None:
    """If that fails, the session is ended, which frees its locks as well."""
    try:
        connection.rollback()
        connection.execute(sa.text("SELECT pg_advisory_unlock_all()"))
        connection.commit()
    except SQLAlchemyError:
        connection.invalidate()
