"""Adds passages to the indexes and removes them, with the slow part done outside the store's lock."""

import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.schema import anchors, passages, postings
from storage.errors import StoreError
from storage.kv.references import in_parts
from storage.search.anchors import anchors_of
from storage.search.passages import HIDDEN
from storage.search.terms import terms_of

_PASSAGES_A_TURN = 16


@dataclass(frozen=True)
class Indexed:
    """A passage with its index entries. Removing one works them out again, which saves an index on each table."""

    text: str
    space: int
    shelf: int | None
    """It can be retrieved only if it has one."""
    anchors: dict[int, int]
    terms: Counter[str]

    @classmethod
    def of(cls, text: str, space: int, shelf: int | None = None) -> Self:
        terms = Counter(() if shelf is None else terms_of(text))
        return cls(text, space, shelf, dict(reversed(anchors_of(text))), terms)

    def add(self, connection: sa.Connection, tokens: int, **columns: Any) -> int:
        """Returns its number."""
        row = {"text": self.text, "space": self.space, "shelf": self.shelf, "terms": self.terms.total(), **columns}
        insert = passages.insert().returning(passages.c.number)
        number: int = connection.execute(insert, row | {"tokens": tokens}).scalar_one()
        _insert(connection, anchors, [(self.space, anchor, number, at) for anchor, at in self.anchors.items()])
        _insert(connection, postings, [(self.shelf, term, number, count) for term, count in self.terms.items()])
        return number

    def remove(self, connection: sa.Connection, number: int) -> None:
        connection.execute(passages.delete().filter_by(number=number))
        _delete(connection, anchors, [(self.space, anchor, number) for anchor in self.anchors])
        _delete(connection, postings, [(self.shelf, term, number) for term in self.terms])


def add_hidden(database: Database, texts: Sequence[tuple[str, int]], space: int, shelf: int, added: list[int]) -> None:
    """Indexes texts, each with its count of tokens. Their numbers go to `added`, also if it fails half way."""
    for some in database.in_turns(in_parts(texts, _PASSAGES_A_TURN)):
        indexed = [(Indexed.of(text, space, shelf), tokens) for text, tokens in some]
        with database.writing() as connection:
            numbers = [passage.add(connection, tokens) for passage, tokens in indexed]
        added += numbers


def reveal(connection: sa.Connection, numbers: Collection[int], document: int) -> bool:
    """Gives hidden passages to a document. False if another process has cleared some of them away."""
    hidden = passages.update().where(HIDDEN).values(document=document)
    found = (connection.execute(hidden.where(passages.c.number.in_(some))).rowcount for some in in_parts(numbers))
    return sum(found) == len(numbers)


def hide(connection: sa.Connection, document: int) -> Sequence[int]:
    """Takes a document's passages from it, and returns their numbers."""
    update = passages.update().filter_by(document=document).values(document=None)
    return connection.scalars(update.returning(passages.c.number)).all()


class HiddenPassages:
    """Clears away hidden passages: this process's own, and those that a killed one has left."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._since: dict[int, float] = {}

    def remove(self, numbers: Collection[int]) -> None:
        try:
            remove_hidden(self._database, numbers)
        except StoreError:
            self._since |= dict.fromkeys(numbers, -math.inf)
            raise

    def tidy(self, patience: float) -> None:
        """Takes what `remove` could not, and what has been seen hidden for `patience` seconds."""
        with self._database.transaction() as connection:
            hidden, now = connection.scalars(sa.select(passages.c.number).where(HIDDEN)).all(), time.monotonic()
        self._since = since = {number: self._since.get(number, now) for number in hidden}
        if numbers := [number for number in hidden if now - since[number] >= patience]:
            self.remove(numbers)
            self._database.scrub()


def remove_hidden(database: Database, numbers: Collection[int]) -> None:
    """Those of the passages that are still hidden."""
    for some in database.in_turns(in_parts(numbers, _PASSAGES_A_TURN)):
        with database.transaction() as connection:
            rows = connection.execute(sa.select(passages).where(HIDDEN, passages.c.number.in_(some))).all()
        if indexed := {row.number: Indexed.of(row.text, row.space, row.shelf) for row in rows}:
            with database.writing() as connection:
                for number in connection.scalars(
                    sa.select(passages.c.number).where(HIDDEN, passages.c.number.in_(indexed))
                ).all():
                    indexed[number].remove(connection, number)


def remove_passage(connection: sa.Connection, number: int) -> None:
    for row in connection.execute(sa.select(passages).filter_by(number=number)).all():
        Indexed.of(row.text, row.space, row.shelf).remove(connection, number)


def _insert(connection: sa.Connection, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """A passage has hundreds of index rows, and binding them by name would take longer than writing them."""
    if rows:
        marks = ", ".join([_mark(connection)] * len(table.columns))
        connection.exec_driver_sql(f"INSERT INTO {table.name} VALUES ({marks})", list(rows))


def _delete(connection: sa.Connection, table: sa.Table, keys: Sequence[tuple[Any, ...]]) -> None:
    if keys:
        matches = " AND ".join(f"{column.name} = {_mark(connection)}" for column in table.primary_key)
        connection.exec_driver_sql(f"DELETE FROM {table.name} WHERE {matches}", list(keys))


def _mark(connection: sa.Connection) -> str:
    return "?" if connection.dialect.name == "sqlite" else "%s"
