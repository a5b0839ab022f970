"""Which segment files are still wanted."""

from collections.abc import Collection, Iterator
from typing import TypeVar

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.schema import garbage, learned, segments

T = TypeVar("T")

_AT_ONCE = 500
_SWEPT_AT_ONCE = 100


def in_parts(items: Collection[T], size: int = _AT_ONCE) -> list[list[T]]:
    """A statement can have only so many parameters."""
    listed = list(items)
    return [listed[start : start + size] for start in range(0, len(listed), size)]


def unused(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    """Those that neither a document nor learned text has."""
    free = set(keys)
    for table in (segments, learned):
        for some in in_parts(free):
            free -= set(connection.scalars(sa.select(table.c.key).where(table.c.key.in_(some)).distinct()))
    return free


def let_go(connection: sa.Connection, keys: Collection[str]) -> None:
    """Lists keys for the next sweep. That is part of the transaction, so a crash cannot leave deleted KV behind."""
    if keys:
        connection.execute(garbage.insert(), [{"key": key} for key in keys])


def garbage_in_parts(database: Database) -> Iterator[list[str]]:
    """What is listed for a sweep, a few keys at a time, with a pause between them for other writers."""
    with database.transaction() as connection:
        keys = set(connection.scalars(sa.select(garbage.c.key)))
    return database.in_turns(in_parts(keys, _SWEPT_AT_ONCE))
