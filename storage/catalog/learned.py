"""The catalog's account of KV that was made from traffic. It is a cache: the least lately used goes first."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from storage.catalog.deletions import deletions_of
from storage.catalog.texts import body_in_pieces
from storage.db.database import Database
from storage.db.numbers import among
from storage.db.schema import anchors, documents, learned, passages
from storage.document import Passage
from storage.keys import place_of
from storage.kv.disk_tier import DiskTier
from storage.kv.references import in_parts, let_go, unused
from storage.search.anchors import SURE_RUN, anchors_of
from storage.search.folding import fold
from storage.search.indexing import Indexed, PassageRow, remove_passage

_SHORT = 96  # characters. Such a text may have no anchors.
_TRIVIAL = 6
_UNUSED_SECONDS = 7 * 24 * 3600
_EXPIRED_AT_ONCE = 64

IS_OF_PREFIX = passages.c.tokens == 0
"""A saved prefix's passage is the only kind that counts no tokens."""

_Row = sa.Row[*tuple[Any, ...]]


class Learned:
    def __init__(self, database: Database, disk: DiskTier) -> None:
        self._database, self._disk = database, disk

    def add(self, tenant: str, space: int, passage: Passage, tokens: int, key: str, size: int, deletions: int) -> None:
        """Accounts for a new KV file. The next `trim` removes it if its document has changed or gone.

        So it does if the tenant has had more than `deletions`, since the text may be that of a deleted document.
        """
        with self._database.writing() as connection:
            if not unused(connection, [key]):  # the file had gone missing
                return
            holder: dict[str, int] = {}
            if passage.collection is not None:
                address = {"tenant": tenant, "collection": passage.collection, "id": passage.document_id}
                number = connection.scalar(sa.select(documents.c.number).filter_by(**address))
                if number is not None and _holds(connection, number, passage.text):
                    holder["document"] = number
            elif deletions_of(connection, tenant) == deletions:
                indexed = Indexed.of(PassageRow(passage.text, tokens), space)
                holder["passage"] = indexed.add(connection, opening=passage.opening)
            if holder:
                entry = {"key": key, "size": size, "used": time.time(), "owner": place_of(tenant)}
                connection.execute(learned.insert().values(**entry, **holder))
            else:
                let_go(connection, [key])

    def has(self, key: str) -> bool:
        with self._database.transaction() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(learned.c.key == key))))

    def touch(self, keys: Collection[str]) -> None:
        with self._database.writing() as connection:
            for some in in_parts(keys):
                connection.execute(learned.update().where(learned.c.key.in_(some)).values(used=time.time()))

    def clear_openings(self, keys: Collection[str]) -> None:
        with self._database.writing() as connection:
            for some in in_parts(keys):
                own = sa.select(learned.c.passage).where(learned.c.key.in_(some))
                connection.execute(passages.update().where(passages.c.number.in_(own)).values(opening=None))

    def trim(self, size: int) -> None:
        """Forgets what does not fit in `size` bytes, text and all."""
        with self._database.writing() as connection:
            so_far = sa.func.sum(learned.c.size).over(order_by=(learned.c.used.desc(), learned.c.key))
            ranked = sa.select(learned.c.key, so_far.label("so_far")).subquery()
            forget(connection, learned.c.key.in_(sa.select(ranked.c.key).where(ranked.c.so_far > size)))
        self._disk.sweep()

    def expire(self) -> None:
        """Forgets what has not been used for a week."""
        is_unused = learned.c.used < time.time() - _UNUSED_SECONDS
        with self._database.transaction() as connection:
            keys = connection.scalars(sa.select(learned.c.key).where(is_unused)).all()
        if not keys:
            return
        for some in self._database.in_turns(in_parts(keys, _EXPIRED_AT_ONCE)):
            with self._database.writing() as connection:
                forget(connection, sa.and_(is_unused, learned.c.key.in_(some)))
        self._disk.sweep()
        self._database.scrub()


def forget(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> int:
    """Returns how many files went. A part of a saved prefix takes along all that follow it."""
    rows = connection.execute(sa.select(learned).where(condition)).all()
    if any(row.passage is not None for row in rows):
        rows = _with_dependents(connection, rows)
    for some in in_parts(rows):
        connection.execute(learned.delete().where(learned.c.key.in_([row.key for row in some])))
    for passage in {row.passage for row in rows} - {None}:
        remove_passage(connection, passage)
    keys = [row.key for row in rows if row.passage is None or row.document is None]  # a row with both has no file
    let_go(connection, keys)
    return len(keys)


def _with_dependents(connection: sa.Connection, rows: Sequence[_Row]) -> list[_Row]:
    """And the rows that share a passage with one of them, or whose opening is the key of one, and so on."""
    by_passage, by_opening = defaultdict(list), defaultdict(list)
    for row in connection.execute(sa.select(learned, passages.c.opening).join(passages).where(IS_OF_PREFIX)):
        by_passage[row.passage].append(row)
        by_opening[row.opening].append(row)
    found, waiting = {}, list(rows)
    while waiting:
        row = waiting.pop()
        found[row.key] = row
        waiting += by_passage.pop(row.passage, [])
        waiting += by_opening.pop(row.key, [])
    return list(found.values())


def forget_copies(connection: sa.Connection, owner: int, texts: Iterable[str]) -> None:
    """Forgets the tenant's learned text, under any salt or model, that shares an anchor with these or lies in them."""
    own = sa.select(passages).join(learned).where(learned.c.owner == owner)
    if not (spaces := connection.scalars(own.with_only_columns(passages.c.space).distinct()).all()):
        return
    rows, copies = connection.execute(own.where(sa.func.length(passages.c.text) < _SHORT)), set[int]()
    short = {row.number: "".join(row.text.split()) for row in rows}
    for text in texts:
        shared = (among(connection, anchors.c.space, spaces), among(connection, anchors.c.hash, dict(anchors_of(text))))
        copies.update(connection.scalars(sa.select(anchors.c.passage).where(*shared)))
        bare = "".join(text.split())
        copies.update(number for number, part in short.items() if part in bare)
        if _TRIVIAL < len(bare) < SURE_RUN:
            holding = own.with_only_columns(passages.c.number).where(passages.c.text.contains(text, autoescape=True))
            copies.update(connection.scalars(holding))
    forget(connection, among(connection, learned.c.passage, copies))


def _holds(connection: sa.Connection, document: int, text: str) -> bool:
    """Whatever its white space and escapes. Folding is slow, so it comes second."""
    pieces = list(body_in_pieces(connection, document, 4 * len(text)))
    if any(text in piece for piece in pieces):
        return True
    wanted = fold(text)
    return any(fold(piece).find(wanted) >= 0 for piece in pieces)
