"""The catalog's account of KV that was made from traffic. It is a cache: the least lately used goes first."""

import time
from collections.abc import Collection

import sqlalchemy as sa

from storage.database import Database
from storage.document import Document, Passage
from storage.passages import add_passage, remove_passages
from storage.schema import documents, learned, passages, segments


class Learned:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, tenant: str, space: int, passage: Passage, tokens: int, key: str, size: int) -> bool:
        """Accounts for a new KV file. False if it has no place, because its document has changed or gone."""
        with self._database.transaction() as connection:
            if not unused(connection, [key]):  # the file had gone missing
                return True
            if passage.collection is None:
                owner = {"passage": add_passage(connection, passage.text, tokens, space, opening=passage.opening)}
            else:
                address = {"tenant": tenant, "collection": passage.collection, "id": passage.document_id}
                row = connection.execute(sa.select(documents).filter_by(**address)).first()
                if row is None or passage.text not in Document(row.text, title=row.title).body:
                    return False
                owner = {"document": row.number}
            connection.execute(learned.insert().values(key=key, size=size, used=time.time(), **owner))
            return True

    def touch(self, keys: Collection[str]) -> None:
        with self._database.transaction() as connection:
            connection.execute(learned.update().where(learned.c.key.in_(keys)).values(used=time.time()))

    def clear_openings(self, keys: Collection[str]) -> None:
        own = sa.select(learned.c.passage).where(learned.c.key.in_(keys))
        with self._database.transaction() as connection:
            connection.execute(passages.update().where(passages.c.number.in_(own)).values(opening=None))

    def trim(self, size: int) -> set[str]:
        """Forgets what does not fit in `size` bytes, text and all. Returns the keys of the files to remove."""
        with self._database.transaction() as connection:
            so_far = sa.func.sum(learned.c.size).over(order_by=(learned.c.used.desc(), learned.c.key))
            ranked = sa.select(learned.c.key, so_far.label("so_far")).subquery()
            return forget(connection, learned.c.key.in_(sa.select(ranked.c.key).where(ranked.c.so_far > size)))


def forget(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> set[str]:
    """Returns the keys of the rows that it removed."""
    rows = connection.execute(learned.delete().where(condition).returning(learned.c.key, learned.c.passage)).all()
    for _, passage in rows:
        remove_passages(connection, passages.c.number == passage)
    return {key for key, _ in rows}


def unused(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    """Those that neither a document nor learned text has."""

    def used(key: str) -> bool:
        return any(connection.scalar(sa.select(sa.exists().where(t.c.key == key))) for t in (segments, learned))

    return {key for key in keys if not used(key)}
