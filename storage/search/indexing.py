"""Adds passages to the indexes and removes them, with the slow part done outside the store's lock."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self, TypeVar

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.numbers import among, inserted, numbers_of
from storage.db.schema import anchors, passages, postings, vectors
from storage.errors import StoreError, StoreFullError
from storage.kv.references import in_parts
from storage.outline import Location
from storage.search.anchors import anchors_of
from storage.search.passages import HIDDEN
from storage.search.searched import Searched
from storage.search.terms import term_key, terms_of
from storage.search.vectors import EarlierVectors

T = TypeVar("T")

_FEWEST_A_TURN, MOST_A_TURN = 16, 512  # passages
_LOG_BYTES_A_PASSAGE = 4 << 20  # at worst a page for each of its index rows, twice
_BYTES_A_CHARACTER = 8  # in the catalog, with the indexes


@dataclass(frozen=True, slots=True)
class PassageRow:
    text: str
    tokens: int
    location: Location = field(default_factory=Location)

    @property
    def searched(self) -> Searched:
        return Searched(self.location.subject, self.location.context, self.text)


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
        terms = Counter[str]() if shelf is None else Counter(terms_of(row.searched.whole))
        return cls(row, space, shelf, dict(reversed(anchors_of(row.text))), terms)

    @classmethod
    def stored(cls, row: sa.Row[*tuple[Any, ...]]) -> Self:
        return cls.of(
            PassageRow(row.text, row.tokens, Location(context=row.context, subject=row.subject)), row.space, row.shelf
        )

    def add(self, connection: sa.Connection, **columns: Any) -> int:
        """Returns its number."""
        return add_all(connection, [self], **columns)[0]


def add_all(connection: sa.Connection, indexed: Sequence[Indexed], **columns: Any) -> list[int]:
    def add(one: Indexed) -> int:
        own = {"space": one.space, "shelf": one.shelf, "terms": one.terms.total(), "text": one.row.text}
        return inserted(connection, passages, columns | own | {"tokens": one.row.tokens, **vars(one.row.location)})

    index(connection, dict(zip(numbers := list(map(add, indexed)), indexed, strict=True)))
    return numbers


def index(connection: sa.Connection, numbered: Mapping[int, Indexed]) -> None:
    for table, rows in _index_rows(numbered):
        _insert(connection, table, rows)


def _remove_all(connection: sa.Connection, numbered: Mapping[int, Indexed]) -> None:
    connection.execute(vectors.delete().where(among(connection, vectors.c.passage, numbered)))
    connection.execute(passages.delete().where(among(connection, passages.c.number, numbered)))
    for table, rows in _index_rows(numbered):
        _delete(connection, table, [row[: len(table.primary_key)] for row in rows])


def _index_rows(numbered: Mapping[int, Indexed]) -> Iterator[tuple[sa.Table, list[tuple[int, ...]]]]:
    """In the order of their keys. In any other, a page would be read and written many times."""
    pairs, key = numbered.items(), cache(term_key)
    yield anchors, sorted((one.space, anchor, n, at) for n, one in pairs for anchor, at in one.anchors.items())
    lengths = {number: one.terms.total() for number, one in pairs}
    yield postings, sorted((key(one.shelf or 0, t), n, c, lengths[n]) for n, one in pairs for t, c in one.terms.items())


def _turns(database: Database, items: Collection[T]) -> Iterator[list[T]]:
    """A turn writes nearly all of a large index anew, so turns are as long as the disk has room for in its log."""
    size = min(max(_FEWEST_A_TURN, database.log_room // _LOG_BYTES_A_PASSAGE), MOST_A_TURN)
    return database.in_turns(in_parts(items, size))


def add_hidden(
    database: Database,
    rows: Sequence[PassageRow],
    place: tuple[int, int],
    added: list[int],
    make_room: Callable[[int], None],
    earlier: EarlierVectors,
) -> None:
    """`place` is the space and the shelf. The rows' numbers go to `added`, also if it fails half way."""
    for some in _turns(database, rows):
        indexed = [Indexed.of(row, *place) for row in some]
        make_room(_BYTES_A_CHARACTER * sum(len(row.text) for row in some))
        with database.writing() as connection:
            numbers = add_all(connection, indexed)
            earlier.pass_on(connection, {number: row.searched for number, row in zip(numbers, some, strict=True)})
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
        self.left: set[int] = set()
        """Those that wait for `remove_next`."""

    def remove(self, numbers: Collection[int], most: int | None = None) -> None:
        """If over `most` of them are hidden, it leaves them all."""
        if not numbers:
            return
        try:
            with self._database.transaction() as connection:
                own = (HIDDEN, among(connection, passages.c.number, numbers))
                hidden = numbers_of(connection, passages.c.number, *own).tolist()
            if most is not None and len(hidden) > most:
                self.left.update(hidden)
                return
            for some in _turns(self._database, hidden):
                self._remove_in_any_room(some)
        except StoreError:
            self.left.update(numbers)
            raise

    def remove_next(self) -> bool:
        if some := next(_turns(self._database, sorted(self.left.copy())), None):
            self._remove_in_any_room(some)
        return bool(some)

    def _remove_in_any_room(self, numbers: Collection[int]) -> None:
        try:
            self._remove(numbers)
        except StoreFullError:
            for number in numbers:
                self._database.scrub()
                self._remove([number])
        self.left.difference_update(numbers)

    def _remove(self, numbers: Collection[int]) -> None:
        """Those of the passages that are still hidden."""
        with self._database.transaction() as connection:
            own = (HIDDEN, among(connection, passages.c.number, numbers))
            rows = connection.execute(sa.select(passages).where(*own)).all()
        if indexed := {row.number: Indexed.stored(row) for row in rows}:
            with self._database.writing() as connection:
                left = indexed.keys() & connection.scalars(sa.select(passages.c.number).where(*own))
                self._removing(connection, [indexed[number] for number in left])
                _remove_all(connection, {number: indexed[number] for number in left})

    def tidy(self, patience: float, most: int | None = None) -> None:
        """Takes what `remove` could not, and what has been seen hidden for `patience` seconds."""
        with self._database.transaction() as connection:
            hidden, now = connection.scalars(sa.select(passages.c.number).where(HIDDEN)).all(), time.monotonic()
        self._since = since = {number: self._since.get(number, now) for number in hidden}
        if numbers := [number for number in hidden if number in self.left or now - since[number] >= patience]:
            self.remove(numbers, most)
            if not self.left:
                self._database.scrub()


def remove_passage(connection: sa.Connection, number: int) -> None:
    for row in connection.execute(sa.select(passages).filter_by(number=number)).all():
        _remove_all(connection, {number: Indexed.stored(row)})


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
