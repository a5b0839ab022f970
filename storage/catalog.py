"""The catalog: documents' texts, and which segment files each one uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from storage.database import Database
from storage.document import Document
from storage.learned import Learned, forget, unused
from storage.passages import PassageIndex, add_passage, place_of, remove_passages
from storage.schema import documents, learned, passages, segments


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


class Catalog:
    """Any thread may read, and one at a time may write. A write returns the keys that nothing uses any more."""

    def __init__(self, store: Path) -> None:
        self._database = Database(store)
        self.passages = PassageIndex(self._database)
        self.learned = Learned(self._database)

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
                address = {"tenant": tenant, "collection": collection, "id": document.id}
                number, freed = _put_text(connection, address, document)
                _put_segments(connection, number, rows, place_of(tenant), place_of(tenant, collection))
                dropped |= freed
            return unused(connection, dropped)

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

    def close(self) -> None:
        self._database.close()


def _put_text(connection: sa.Connection, address: Mapping[str, Any], document: Document) -> tuple[int, set[str]]:
    """Returns the document's number, and the keys of an earlier text's KV."""
    content = {"title": document.title, "text": document.text, "metadata": document.metadata}
    old = connection.execute(sa.select(documents).filter_by(**address)).first()
    if old is None:
        added = connection.execute(documents.insert().returning(documents.c.number), {**address, **content})
        return added.scalar_one(), set()
    connection.execute(documents.update().filter_by(number=old.number).values(**content))
    changed = (old.title, old.text) != (document.title, document.text)
    return old.number, _drop_kv(connection, old.number) if changed else set()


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
