"""Finds the vectors whose signs differ least from a query's. Each database has its own means for that."""

import ctypes
import sqlite3
from collections.abc import Sequence
from typing import Any, Protocol

import sqlalchemy as sa

from storage.db.schema import vectors
from storage.errors import StoreError


class SignIndex(Protocol):
    name: str

    def nearest(
        self, connection: sa.Connection, select: sa.Select[Any], signs: bytes, count: int, *, narrow: bool
    ) -> Sequence[int]:
        """The first `count` results of a select from `vectors`. It is `narrow` if it lists its passages."""


class SqliteVec:
    """sqlite-vec's distance, over an index that holds the signs. The catalog still opens without the extension."""

    name = "sqlite-vec"

    def __init__(self, engine: sa.Engine) -> None:
        import _sqlite3

        import sqlite_vec

        try:
            if hasattr(sqlite3.Connection, "enable_load_extension"):
                sa.event.listen(engine, "connect", _load)
            else:  # many builds of Python leave it out, though their SQLite takes extensions
                self._library = ctypes.PyDLL(f"{sqlite_vec.loadable_path()}.so")
                ctypes.CDLL(_sqlite3.__file__).sqlite3_auto_extension(self._library.sqlite3_vec_init)
            with engine.connect():  # one stays open, or SQLite would take this process for the last and end its log
                engine.dispose()
                with engine.connect() as connection:
                    connection.execute(sa.select(sa.func.vec_version()).select_from(vectors).limit(0))
        except (OSError, AttributeError, sqlite3.Error, sa.exc.DBAPIError) as error:
            if sa.event.contains(engine, "connect", _load):
                sa.event.remove(engine, "connect", _load)
            raise StoreError(f"This Python's SQLite cannot load sqlite-vec: {error}") from error

    def nearest(
        self, connection: sa.Connection, select: sa.Select[Any], signs: bytes, count: int, *, narrow: bool
    ) -> Sequence[int]:
        distance = sa.func.vec_distance_hamming(sa.func.vec_bit(vectors.c.signs), sa.func.vec_bit(signs))
        return connection.scalars(select.order_by(distance).limit(count)).all()


def _load(connection: Any, _: object) -> None:
    import sqlite_vec

    connection.enable_load_extension(True)
    sqlite_vec.load(connection)
    connection.enable_load_extension(False)
