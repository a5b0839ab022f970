"""The catalog: documents' texts, and which segment files each one uses."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from storage.catalog.deletions import Deletions
from storage.catalog.jobs import Job, Jobs, add_job
from storage.catalog.learned import Learned, forget
from storage.db.database import Database
from storage.db.schema import documents, learned, passages, segments
from storage.db.settings import StoreSettings, change_settings
from storage.db.sqlite import SqliteDatabase
from storage.document import Document
from storage.errors import StoreError, StoreFullError
from storage.keys import Scope
from storage.kv.disk_tier import DiskTier
from storage.kv.references import in_parts, let_go
from storage.kv.remote_tier import RemoteTier
from storage.search import indexing
from storage.search.passages import PassageIndex, place_of

_ABANDONED_SECONDS = 600


@dataclass(frozen=True)
class SegmentRow:
    text: str
    tokens: int
    key: str


@dataclass(frozen=True)
class Listing:
    """A document without its text."""

    id: str
    title: str | None
    metadata: dict[str, Any]
    source: str | None
    tokens: int
    segments: int
    """0 while it waits for a job."""


class Catalog:
    """Any thread of any process may use it. A write also removes the files that nothing uses any more."""

    def __init__(self, store: Path) -> None:
        database = SqliteDatabase(store)
        self._attach(database, DiskTier(database))

    def _attach(self, database: Database, disk: DiskTier, remote: RemoteTier | None = None) -> None:
        self.database, self.disk, self.remote = database, disk, remote
        self._hidden = indexing.HiddenPassages(database)
        self.passages = PassageIndex(self.database)
        self.learned = Learned(self.database, self.disk)
        self.jobs = Jobs(self.database)
        self.deletions = Deletions(self.database)

    def settings(self, **changes: Any) -> StoreSettings:
        return change_settings(self.database, **changes)

    def get(self, tenant: str, collection: str, ids: Sequence[str]) -> dict[str, Document]:
        """The documents that exist among `ids`."""
        query = sa.select(documents).filter_by(tenant=tenant, collection=collection).where(documents.c.id.in_(ids))
        with self.database.transaction() as connection:
            return {row.id: _document(row) for row in connection.execute(query)}

    def has(self, tenant: str, collection: str, document: Document, rows: Sequence[SegmentRow]) -> bool:
        """Whether `put` would change nothing."""
        with self.database.transaction() as connection:
            number = _number_if_same(connection, tenant, collection, document)
            return (
                number is not None
                and _is_cut_so(connection, number, rows)
                and {row.key for row in rows} <= _keys_of(connection, number)
            )

    def page(self, tenant: str, collection: str, start: str, limit: int) -> list[Listing]:
        """In the order of their ids, from `start` on."""
        sizes = [
            sa.select(size).where(passages.c.document == documents.c.number).scalar_subquery()
            for size in (sa.func.coalesce(sa.func.sum(passages.c.tokens), 0), sa.func.count())
        ]
        query = (
            sa.select(documents.c.id, documents.c.title, documents.c.metadata, documents.c.source, *sizes)
            .where(documents.c.tenant == tenant, documents.c.collection == collection, documents.c.id >= start)
            .order_by(documents.c.id)
            .limit(limit)
        )
        with self.database.transaction() as connection:
            return [Listing(*row) for row in connection.execute(query)]

    def listings(self, tenant: str, collection: str) -> Iterator[Listing]:
        start = ""
        while page := self.page(tenant, collection, start, 1000):
            yield from page
            start = f"{page[-1].id}\0"

    def collections(self, tenant: str) -> dict[str, int]:
        """How many documents each has."""
        name = documents.c.collection
        query = sa.select(name, sa.func.count()).where(documents.c.tenant == tenant).group_by(name).order_by(name)
        with self.database.transaction() as connection:
            return {row.collection: row[1] for row in connection.execute(query)}

    def tenants(self) -> list[str]:
        with self.database.transaction() as connection:
            return list(connection.scalars(sa.select(documents.c.tenant).distinct().order_by(documents.c.tenant)))

    def put(self, tenant: str, collection: str, entries: Sequence[tuple[Document, Sequence[SegmentRow]]]) -> None:
        """Adds or replaces all of the documents or none."""
        with self._changing() as hidden:
            indexed = self._index(tenant, collection, entries, hidden)
            with self.database.writing() as connection:
                for (document, rows), numbers in zip(entries, indexed, strict=True):
                    number = _put_text(connection, tenant, collection, document, hidden)
                    _put_segments(connection, number, rows, numbers, (tenant, collection), hidden)

    def complete(
        self, tenant: str, collection: str, document: Document, rows: Sequence[SegmentRow], *, alone: bool = False
    ) -> None:
        """Gives a stored document its segments, and if `alone` takes all others from it.

        If the document has changed or gone, that is left to whoever changed it.
        """
        with self._changing() as hidden:
            (numbers,) = self._index(tenant, collection, [(document, rows)], hidden)
            with self.database.writing() as connection:
                if (number := _number_if_same(connection, tenant, collection, document)) is None:
                    let_go(connection, [row.key for row in rows])
                    return
                if alone:
                    _drop_kv(connection, number)
                _put_segments(connection, number, rows, numbers, (tenant, collection), hidden)

    def _index(
        self, tenant: str, collection: str, entries: Sequence[tuple[Document, Sequence[SegmentRow]]], hidden: list[int]
    ) -> list[list[int]]:
        """Adds hidden passages, and returns their numbers for each document. One that is indexed so gets none."""
        with self.database.transaction() as connection:
            new = [() if _is_indexed(connection, tenant, collection, *entry) else entry[1] for entry in entries]
        texts = [(row.text, row.tokens) for rows in new for row in rows]
        indexing.add_hidden(self.database, texts, place_of(tenant), place_of(tenant, collection), hidden)
        numbers = iter(hidden)
        return [list(islice(numbers, len(rows))) for rows in new]

    def claim(self, tenant: str, collection: str, document: Document, keys: Collection[str]) -> None:
        """For KV that is still to be computed. However far that gets, deleting the document takes it along."""
        with self._changing(), self.database.writing() as connection:
            if (number := _number_if_same(connection, tenant, collection, document)) is not None:
                _claim(connection, number, keys)

    def put_texts(self, scope: Scope, collection: str, texts: Sequence[Document]) -> Job:
        """Stores documents with a job to precompute them. An earlier text's KV stays until then, as most may fit."""
        with self._changing() as hidden, self.database.writing() as connection:
            for document in texts:
                _put_text(connection, scope.tenant, collection, document, hidden)
            return add_job(connection, scope, collection, [str(document.id) for document in texts])

    def delete(self, tenant: str, collection: str, name: str) -> bool:
        """Whether there was such a document."""
        address = {"tenant": tenant, "collection": collection, "id": name}
        with self._changing() as hidden, self.database.writing() as connection:
            number = connection.scalar(sa.select(documents.c.number).filter_by(**address))
            if number is None:
                return False
            _drop_kv(connection, number)
            hidden += indexing.hide(connection, number)
            connection.execute(documents.delete().filter_by(number=number))
            self.deletions.count(connection, tenant)
        with suppress(StoreFullError):
            self.database.scrub()
        return True

    def is_claimed(self, key: str) -> bool:
        """Whether a document has this segment."""
        with self.database.transaction() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(segments.c.key == key))))

    @contextmanager
    def _changing(self) -> Iterator[list[int]]:
        """Afterwards it removes unused files, and those of the passages listed here that are left hidden."""
        hidden: list[int] = []
        try:
            yield hidden
            with suppress(StoreError):  # the change stands, and the next sweep has the same list
                self.disk.sweep()
        finally:
            with suppress(StoreError):
                self._hidden.remove(hidden)

    def tidy(self, *, after_crash: bool = False) -> None:
        """Finishes what earlier changes could not. `after_crash` does not wait to see if another process finishes."""
        self.disk.tidy()
        self._hidden.tidy(patience=0 if after_crash else _ABANDONED_SECONDS)

    def close(self) -> None:
        self.database.close()


def _document(row: sa.Row[*tuple[Any, ...]]) -> Document:
    return Document(row.text, row.id, row.title, row.metadata, row.collection, row.source)


def _number_if_same(connection: sa.Connection, tenant: str, collection: str, document: Document) -> int | None:
    row = connection.execute(
        sa.select(documents).filter_by(tenant=tenant, collection=collection, id=document.id)
    ).first()
    return row.number if row and _document(row) == replace(document, collection=collection) else None


def _put_text(connection: sa.Connection, tenant: str, collection: str, document: Document, hidden: list[int]) -> int:
    """Returns the document's number. A changed text loses its passages, to `hidden`."""
    address = {"tenant": tenant, "collection": collection, "id": document.id}
    content = {"title": document.title, "text": document.text, "metadata": document.metadata, "source": document.source}
    old = connection.execute(sa.select(documents).filter_by(**address)).first()
    if old is None:
        return int(connection.execute(documents.insert().returning(documents.c.number), address | content).scalar_one())
    connection.execute(documents.update().filter_by(number=old.number).values(**content))
    if (old.title, old.text) != (document.title, document.text):
        hidden += indexing.hide(connection, old.number)
    return int(old.number)


def _put_segments(
    connection: sa.Connection,
    number: int,
    rows: Sequence[SegmentRow],
    indexed: Sequence[int],
    place: tuple[str, str],
    hidden: list[int],
) -> None:
    """`indexed` has the rows' hidden passages, and `place` is the tenant and the collection."""
    # Without passages the text is new, and any KV that the document has may be an earlier text's.
    if not connection.scalar(sa.select(sa.exists().where(passages.c.document == number))):
        _drop_kv(connection, number)
    _claim(connection, number, [row.key for row in rows])
    if _is_cut_so(connection, number, rows):
        return
    hidden += indexing.hide(connection, number)
    if not (indexed and indexing.reveal(connection, indexed, number)):  # another process has come in between
        indexing.hide(connection, number)
        for row in rows:
            passage = indexing.Indexed.of(row.text, place_of(place[0]), place_of(*place))
            passage.add(connection, row.tokens, document=number)


def _is_indexed(
    connection: sa.Connection, tenant: str, collection: str, document: Document, rows: Sequence[SegmentRow]
) -> bool:
    same = {"tenant": tenant, "collection": collection, "id": document.id, "title": document.title}
    number = connection.scalar(sa.select(documents.c.number).filter_by(**same, text=document.text))
    return number is not None and _is_cut_so(connection, number, rows)


def _is_cut_so(connection: sa.Connection, number: int, rows: Sequence[SegmentRow]) -> bool:
    cut = sa.select(passages.c.text, passages.c.tokens).filter_by(document=number).order_by(passages.c.number)
    return [tuple(row) for row in connection.execute(cut)] == [(row.text, row.tokens) for row in rows]


def _keys_of(connection: sa.Connection, number: int) -> set[str]:
    return set(connection.scalars(sa.select(segments.c.key).filter_by(document=number)))


def _claim(connection: sa.Connection, number: int, keys: Collection[str]) -> None:
    for some in in_parts(set(keys) - _keys_of(connection, number)):
        connection.execute(segments.insert(), [{"document": number, "key": key} for key in some])
        forget(connection, learned.c.key.in_(some))  # the document takes the files over, and along when it is deleted


def _drop_kv(connection: sa.Connection, number: int) -> None:
    let_go(connection, connection.scalars(segments.delete().filter_by(document=number).returning(segments.c.key)).all())
    forget(connection, learned.c.document == number)
