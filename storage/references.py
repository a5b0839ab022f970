"""Which segment files are still wanted."""

from collections.abc import Collection

import sqlalchemy as sa

from storage.schema import garbage, learned, segments


def unused(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    """Those that neither a document nor learned text has."""

    def used(key: str) -> bool:
        return any(connection.scalar(sa.select(sa.exists().where(t.c.key == key))) for t in (segments, learned))

    return {key for key in keys if not used(key)}


def let_go(connection: sa.Connection, keys: Collection[str]) -> None:
    """Lists keys for the next sweep. That is part of the transaction, so a crash cannot leave deleted KV behind."""
    if keys:
        connection.execute(garbage.insert(), [{"key": key} for key in keys])
