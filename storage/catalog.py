"""The catalog: documents' texts, and which segment files each one uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from storage.database import Database
from storage.document import Document
from storage.jobs import Job, Jobs, add_job
from storage.learned import Learned, forget, unused
from storage.passages import PassageIndex, add_passage, place_of, remove_passages
from storage.schema import documents, learned, passages, segments
from storage.segment import Scope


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
    tokens: int
    segments: int
    """0 while it waits for a job."""


class Catalog:
    """Any thread may read, and one at a time may write. A write returns the keys that nothing uses any more."""

    def __init__(self, store: Path) -> None:
        self._database = Database(store)
        self.passages = PassageIndex(self._database)
        self.learned = Learned(self._database)
        self.jobs = Jobs(self._database)

    def get(self, tenant: str, collection: str, ids: Sequence[str]) -> dict[str, Document]:
        """The documents that exist among `ids`."""
        query = sa.select(documents).filter_by(tenant=tenant, collection=collection).where(documents.c.id.in_(ids))
        with self._database.transaction() as connection:
            rows = connection.execute(query)
            return {row.id: Document(row.text, row.id, row.title, row.metadata, collection) for row in rows}

    def page(self, tenant: str, collection: str, start: str, limit: int) -> list[Listing]:
        """In the order of their ids, from `start` on."""
        sizes = [
            sa.select(size).where(passages.c.document == documents.c.number).scalar_subquery()
            for size in (sa.func.coalesce(sa.func.sum(passages.c.tokens), 0), sa.func.count())
        ]
        query = (
            sa.select(documents.c.id, documents.c.title, documents.c.metadata, *sizes)
            .where(documents.c.tenant == tenant, documents.c.collection == collection, documents.c.id >= start)
            .order_by(documents.c.id)
            .limit(limit)
        )
        with self._database.transaction() as connection:
            return [Listing(*row) for row in connection.execute(query)]

    def collections(self, tenant: str) -> dict[str, int]:
        """How many documents each has."""
        name = documents.c.collection
        query = sa.select(name, sa.func.count()).where(documents.c.tenant == tenant).group_by(name).order_by(name)
        with self._database.transaction() as connection:
            return {row.collection: row[1] for row in connection.execute(query)}

    def put(self, tenant: str, collection: str, entries: Sequence[tuple[Document, Sequence[SegmentRow]]]) -> set[str]:
        """Adds or replaces all of the documents or none."""
        with self._database.transaction() as connection:
            dropped: set[str] = set()
            for document, rows in entries:
                number = _put_text(connection, tenant, collection, document)
                # Without passages the text is new, and any KV that the document has is an earlier text's.
                if not connection.scalar(sa.select(sa.exists().where(passages.c.document == number))):
                    dropped |= _drop_kv(connection, number)
                _put_segments(connection, number, rows, place_of(tenant), place_of(tenant, collection))
            return unused(connection, dropped)

    def put_texts(self, scope: Scope, collection: str, texts: Sequence[Document]) -> Job:
        """Stores documents with a job to precompute them. An earlier text's KV stays until then, as most may fit."""
        with self._database.transaction() as connection:
            for document in texts:
                _put_text(connection, scope.tenant, collection, document)
            return add_job(connection, scope, collection, [str(document.id) for document in texts])

    def delete(self, tenant: str, collection: str, name: str) -> set[str] | None:
        """None if there is no such document."""
        address = {"tenant": tenant, "collection": collection, "id": name}
        with self._database.transaction() as connection:
            number = connection.scalar(sa.select(documents.c.number).filter_by(**address))
            if number is None:
                return None
            freed = unused(connection, _drop_kv(connection, number))
            remove_passages(connection, passages.c.document == number)
            connection.execute(documents.delete().filter_by(number=number))
        self._database.scrub()
        return freed

    def unused(self, keys: set[str]) -> set[str]:
        with self._database.transaction() as connection:
            return unused(connection, keys)

    def close(self) -> None:
        self._database.close()


def _put_text(connection: sa.Connection, tenant: str, collection: str, document: Document) -> int:
    """Returns the document's number. A changed text loses its passages."""
    address = {"tenant": tenant, "collection": collection, "id": document.id}
    content = {"title": document.title, "text": document.text, "metadata": document.metadata}
    old = connection.execute(sa.select(documents).filter_by(**address)).first()
    if old is None:
        return int(connection.execute(documents.insert().returning(documents.c.number), address | content).scalar_one())
    connection.execute(documents.update().filter_by(number=old.number).values(**content))
    if (old.title, old.text) != (document.title, document.text):
        remove_passages(connection, passages.c.document == old.number)
    return int(old.number)


def _put_segments(connection: sa.Connection, number: int, rows: Sequence[SegmentRow], space: int, shelf: int) -> None:
    known = set(connection.scalars(sa.select(segments.c.key).filter_by(document=number)))
    for key in {row.key for row in rows} - known:
        connection.execute(segments.insert(), {"document": number, "key": key})
        forget(connection, learned.c.key == key)  # the document takes the file over, and takes it along when deleted
    cut = sa.select(passages.c.text, passages.c.tokens).filter_by(document=number).order_by(passages.c.number)
    if [tuple(row) for row in connection.execute(cut)] != [(row.text, row.tokens) for row in rows]:
        remove_passages(connection, passages.c.document == number)
        for row in rows:
            add_passage(connection, row.text, row.tokens, space, document=number, shelf=shelf)


def _drop_kv(connection: sa.Connection, number: int) -> set[str]:
    own = set(connection.scalars(segments.delete().filter_by(document=number).returning(segments.c.key)))
    return own | forget(connection, learned.c.document == number)
