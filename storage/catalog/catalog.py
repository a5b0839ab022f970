"""The catalog: documents' texts, and which segment files each one uses."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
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
from storage.kv.references import let_go
from storage.search.passages import PassageIndex, add_passage, place_of, remove_passages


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

    def _attach(self, database: Database, disk: DiskTier) -> None:
        self.database, self.disk = database, disk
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
        with self._changing() as connection:
            for document, rows in entries:
                _put_segments(connection, _put_text(connection, tenant, collection, document), rows, tenant, collection)

    def complete(
        self, tenant: str, collection: str, document: Document, rows: Sequence[SegmentRow], *, alone: bool = False
    ) -> None:
        """Gives a stored document its segments, and if `alone` takes all others from it.

        If the document has changed or gone, that is left to whoever changed it.
        """
        with self._changing() as connection:
            if (number := _number_if_same(connection, tenant, collection, document)) is None:
                let_go(connection, [row.key for row in rows])
                return
            if alone:
                _drop_kv(connection, number)
            _put_segments(connection, number, rows, tenant, collection)

    def claim(self, tenant: str, collection: str, document: Document, keys: Collection[str]) -> None:
        """For KV that is still to be computed. However far that gets, deleting the document takes it along."""
        with self._changing() as connection:
            if (number := _number_if_same(connection, tenant, collection, document)) is not None:
                _claim(connection, number, keys)

    def put_texts(self, scope: Scope, collection: str, texts: Sequence[Document]) -> Job:
        """Stores documents with a job to precompute them. An earlier text's KV stays until then, as most may fit."""
        with self.database.writing() as connection:
            for document in texts:
                _put_text(connection, scope.tenant, collection, document)
            return add_job(connection, scope, collection, [str(document.id) for document in texts])

    def delete(self, tenant: str, collection: str, name: str) -> bool:
        """Whether there was such a document."""
        address = {"tenant": tenant, "collection": collection, "id": name}
        with self._changing() as connection:
            number = connection.scalar(sa.select(documents.c.number).filter_by(**address))
            if number is None:
                return False
            _drop_kv(connection, number)
            remove_passages(connection, passages.c.document == number)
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
    def _changing(self) -> Iterator[sa.Connection]:
        with self.database.writing() as connection:
            yield connection
        with suppress(StoreError):  # the change stands, and the next sweep has the same list
            self.disk.sweep()

    def close(self) -> None:
        self.database.close()


def _document(row: sa.Row[*tuple[Any, ...]]) -> Document:
    return Document(row.text, row.id, row.title, row.metadata, row.collection, row.source)


def _number_if_same(connection: sa.Connection, tenant: str, collection: str, document: Document) -> int | None:
    row = connection.execute(
        sa.select(documents).filter_by(tenant=tenant, collection=collection, id=document.id)
    ).first()
    return row.number if row and _document(row) == replace(document, collection=collection) else None


def _put_text(connection: sa.Connection, tenant: str, collection: str, document: Document) -> int:
    """Returns the document's number. A changed text loses its passages."""
    address = {"tenant": tenant, "collection": collection, "id": document.id}
    content = {"title": document.title, "text": document.text, "metadata": document.metadata, "source": document.source}
    old = connection.execute(sa.select(documents).filter_by(**address)).first()
    if old is None:
        return int(connection.execute(documents.insert().returning(documents.c.number), address | content).scalar_one())
    connection.execute(documents.update().filter_by(number=old.number).values(**content))
    if (old.title, old.text) != (document.title, document.text):
        remove_passages(connection, passages.c.document == old.number)
    return int(old.number)


def _put_segments(
    connection: sa.Connection, number: int, rows: Sequence[SegmentRow], tenant: str, collection: str
) -> None:
    # Without passages the text is new, and any KV that the document has may be an earlier text's.
    if not connection.scalar(sa.select(sa.exists().where(passages.c.document == number))):
        _drop_kv(connection, number)
    _claim(connection, number, [row.key for row in rows])
    if not _is_cut_so(connection, number, rows):
        remove_passages(connection, passages.c.document == number)
        space, shelf = place_of(tenant), place_of(tenant, collection)
        for row in rows:
            add_passage(connection, row.text, row.tokens, space, document=number, shelf=shelf)


def _is_cut_so(connection: sa.Connection, number: int, rows: Sequence[SegmentRow]) -> bool:
    cut = sa.select(passages.c.text, passages.c.tokens).filter_by(document=number).order_by(passages.c.number)
    return [tuple(row) for row in connection.execute(cut)] == [(row.text, row.tokens) for row in rows]


def _keys_of(connection: sa.Connection, number: int) -> set[str]:
    return set(connection.scalars(sa.select(segments.c.key).filter_by(document=number)))


def _claim(connection: sa.Connection, number: int, keys: Collection[str]) -> None:
    for key in set(keys) - _keys_of(connection, number):
        connection.execute(segments.insert(), {"document": number, "key": key})
        forget(connection, learned.c.key == key)  # the document takes the file over, and takes it along when deleted


def _drop_kv(connection: sa.Connection, number: int) -> None:
    let_go(connection, connection.scalars(segments.delete().filter_by(document=number).returning(segments.c.key)).all())
    forget(connection, learned.c.document == number)
