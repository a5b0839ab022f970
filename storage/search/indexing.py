"""Adds passages to the indexes and removes them, with the slow part done outside the store's lock."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.numbers import inserted
from storage.db.schema import anchors, passages, postings, vectors
from storage.errors import StoreError, StoreFullError
from storage.kv.references import in_parts
from storage.outline import Location
from storage.search.anchors import anchors_of
from storage.search.passages import HIDDEN
from storage.search.terms import term_key, terms_of
from storage.search.vectors import with_heading

_PASSAGES_A_TURN = 16
_BYTES_A_CHARACTER = 8  # in the catalog, with the indexes


@dataclass(frozen=True, slots=True)
class PassageRow:
    text: str
    tokens: int
    location: Location = field(default_factory=Location)


@dataclass(frozen=True)
class Indexed:
    """A passage with its index entries. Removing one works them out again, which saves an index on each table."""

    row: PassageRow
    space: int
    shelf: int | None
    """It can be retrieved only if it has one."""
    anchors: dict[int, int]
    terms: Counter[str]

    @classmethod
    def of(cls, row: PassageRow, space: int, shelf: int | None = None) -> Self:
        terms = Counter[str]() if shelf is None else Counter(terms_of(with_heading(row.location.heading, row.text)))
        return cls(row, space, shelf, dict(reversed(anchors_of(row.text))), terms)

    @classmethod
    def stored(cls, row: sa.Row[*tuple[Any, ...]]) -> Self:
        return cls.of(PassageRow(row.text, row.tokens, Location(heading=row.heading)), row.space, row.shelf)

    def add(self, connection: sa.Connection, **columns: Any) -> int:
        """Returns its number."""
        columns |= {"space": self.space, "shelf": self.shelf, "terms": self.terms.total()}
        columns |= {"text": self.row.text, "tokens": self.row.tokens, **vars(self.row.location)}
        self.index(connection, number := inserted(connection, passages, columns))
        return number

    def index(self, connection: sa.Connection, number: int) -> None:
        shelf, length = self.shelf or 0, self.terms.total()
        _insert(connection, anchors, [(self.space, anchor, number, at) for anchor, at in self.anchors.items()])
        _insert(connection, postings, [(term_key(shelf, term), number, n, length) for term, n in self.terms.items()])

    def remove(self, connection: sa.Connection, number: int) -> None:
        connection.execute(passages.delete().filter_by(number=number))
        connection.execute(vectors.delete().filter_by(passage=number))
        _delete(connection, anchors, [(self.space, anchor, number) for anchor in self.anchors])
        _delete(connection, postings, [(term_key(self.shelf or 0, term), number) for term in self.terms])


def add_hidden(
    database: Database,
    rows: Sequence[PassageRow],
    place: tuple[int, int],
    added: list[int],
    make_room: Callable[[int], None],
) -> None:
    """`place` is the space and the shelf. The rows' numbers go to `added`, also if it fails half way."""
    for some in database.in_turns(in_parts(rows, _PASSAGES_A_TURN)):
        indexed = [Indexed.of(row, *place) for row in some]
        make_room(_BYTES_A_CHARACTER * sum(len(row.text) for row in some))
        with database.writing() as connection:
            numbers = [passage.add(connection) for passage in indexed]
        added += numbers


def reveal(connection: sa.Connection, numbers: Collection[int], document: int) -> bool:
    """Gives hidden passages to a document. False if another process has cleared some of them away."""
    hidden = passages.update().where(HIDDEN).values(document=document)
    found = (connection.execute(hidden.where(passages.c.number.in_(some))).rowcount for some in in_parts(numbers))
    return sum(found) == len(numbers)


def hide(connection: sa.Connection, document: int) -> Sequence[int]:
    """Takes a document's passages from it, and returns their numbers."""
    numbers = connection.scalars(sa.select(passages.c.number).filter_by(document=document)).all()
    connection.execute(passages.update().filter_by(document=document).values(document=None))
    return numbers


class HiddenPassages:
    """Clears away hidden passages: this process's own, and those that a killed one has left."""

    def __init__(self, database: Database, removing: Callable[[sa.Connection, Sequence[Indexed]], None]) -> None:
        """`removing` hears of them in the transaction that removes them."""
        self._database, self._removing = database, removing
        self._since: dict[int, float] = {}

    def remove(self, numbers: Collection[int]) -> None:
        try:
            for some in self._database.in_turns(in_parts(numbers, _PASSAGES_A_TURN)):
                self._remove_in_any_room(some)
        except StoreError:
            self._since |= dict.fromkeys(numbers, -math.inf)
            raise

    def _remove_in_any_room(self, numbers: Collection[int]) -> None:
        try:
            self._remove(numbers)
        except StoreFullError:
            for number in numbers:
                self._database.scrub()
                self._remove([number])

    def _remove(self, numbers: Collection[int]) -> None:
        """Those of the passages that are still hidden."""
        own = (HIDDEN, passages.c.number.in_(numbers))
        with self._database.transaction() as connection:
            rows = connection.execute(sa.select(passages).where(*own)).all()
        if indexed := {row.number: Indexed.stored(row) for row in rows}:
            with self._database.writing() as connection:
                left = indexed.keys() & connection.scalars(sa.select(passages.c.number).where(*own))
                self._removing(connection, [indexed[number] for number in left])
                for number in left:
                    indexed[number].remove(connection, number)

    def tidy(self, patience: float) -> None:
        """Takes what `remove` could not, and what has been seen hidden for `patience` seconds."""
        with self._database.transaction() as connection:
            hidden, now = connection.scalars(sa.select(passages.c.number).where(HIDDEN)).all(), time.monotonic()
        self._since = since = {number: self._since.get(number, now) for number in hidden}
        if numbers := [number for number in hidden if now - since[number] >= patience]:
            self.remove(numbers)
            self._database.scrub()


def remove_passage(connection: sa.Connection, number: int) -> None:
    for row in connection.execute(sa.select(passages).filter_by(number=number)).all():
        Indexed.stored(row).remove(connection, number)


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
