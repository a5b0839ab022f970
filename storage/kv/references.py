"""Which segment files are still wanted."""

from collections.abc import Collection

import sqlalchemy as sa

from storage.db.schema import garbage, learned, segments

_AT_ONCE = 500


def in_parts(keys: Collection[str]) -> list[list[str]]:
    """A statement can have only so many parameters."""
    listed = list(keys)
    return [listed[start : start + _AT_ONCE] for start in range(0, len(listed), _AT_ONCE)]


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
