"""The catalog's account of KV that was made from traffic. It is a cache: the least lately used goes first."""

import time
from collections.abc import Collection

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.schema import documents, learned, passages
from storage.document import Document, Passage
from storage.kv.disk_tier import DiskTier
from storage.kv.references import let_go, unused
from storage.search.folding import fold
from storage.search.indexing import Indexed, remove_passage


class Learned:
    def __init__(self, database: Database, disk: DiskTier) -> None:
        self._database, self._disk = database, disk

    def add(self, tenant: str, space: int, passage: Passage, tokens: int, key: str, size: int) -> None:
        """Accounts for a new KV file. If its document has changed or gone, the next `trim` removes it."""
        with self._database.writing() as connection:
            if not unused(connection, [key]):  # the file had gone missing
                return
            if passage.collection is None:
                owner = {"passage": Indexed.of(passage.text, space).add(connection, tokens, opening=passage.opening)}
            else:
                address = {"tenant": tenant, "collection": passage.collection, "id": passage.document_id}
                row = connection.execute(sa.select(documents).filter_by(**address)).first()
                if row is None or fold(Document(row.text, title=row.title).body).find(fold(passage.text)) < 0:
                    let_go(connection, [key])
                    return
                owner = {"document": row.number}
            connection.execute(learned.insert().values(key=key, size=size, used=time.time(), **owner))

    def has(self, key: str) -> bool:
        with self._database.transaction() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(learned.c.key == key))))

    def touch(self, keys: Collection[str]) -> None:
        with self._database.writing() as connection:
            connection.execute(learned.update().where(learned.c.key.in_(keys)).values(used=time.time()))

    def clear_openings(self, keys: Collection[str]) -> None:
        own = sa.select(learned.c.passage).where(learned.c.key.in_(keys))
        with self._database.writing() as connection:
            connection.execute(passages.update().where(passages.c.number.in_(own)).values(opening=None))

    def trim(self, size: int) -> None:
        """Forgets what does not fit in `size` bytes, text and all."""
        with self._database.writing() as connection:
            so_far = sa.func.sum(learned.c.size).over(order_by=(learned.c.used.desc(), learned.c.key))
            ranked = sa.select(learned.c.key, so_far.label("so_far")).subquery()
            forget(connection, learned.c.key.in_(sa.select(ranked.c.key).where(ranked.c.so_far > size)))
        self._disk.sweep()


def forget(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> None:
    rows = connection.execute(learned.delete().where(condition).returning(learned.c.key, learned.c.passage)).all()
    for _, passage in rows:
        if passage is not None:
            remove_passage(connection, passage)
    let_go(connection, [key for key, _ in rows])
