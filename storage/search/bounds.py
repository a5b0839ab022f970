"""The part of a tenant's documents to which an API key is bound."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy as sa

from storage.db.schema import documents
from storage.document import Document
from storage.errors import OutOfBoundsError
from storage.search.filters import Filter, parse_filter, passes


@dataclass(frozen=True)
class Bounds:
    spelling: str = ""
    """As a `Scope` carries them. It is empty if there are none."""
    collections: frozenset[str] | None = None
    filter: Filter | None = None

    def __bool__(self) -> bool:
        return bool(self.spelling)

    def covers(self, collection: str) -> bool:
        return self.collections is None or collection in self.collections

    def admits(self, collection: str, document: Document) -> bool:
        return self.covers(collection) and (self.filter is None or passes(self.filter, document))

    def numbers(self, connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[int]:
        """Those of the documents that meet the conditions and lie within the bounds."""
        if not self:
            return list(connection.scalars(sa.select(documents.c.number).where(*conditions)))
        described = sa.select(*documents.c["number", "collection", "id", "metadata", "source"]).where(*conditions)
        return [
            row.number
            for row in connection.execute(described)
            if self.admits(row.collection, Document("", row.id, metadata=row.metadata, source=row.source))
        ]

    def check_writes(self, connection: sa.Connection, tenant: str, collection: str, new: Iterable[Document]) -> None:
        """Each document must lie within the bounds, and so must the one that it replaces."""
        if not self.covers(collection):
            raise OutOfBoundsError(f"This key cannot write to the collection {collection!r}.")
        if self.filter is None:
            return
        for document in new:
            if not passes(self.filter, document):
                wanted = json.dumps(json.loads(self.spelling)["filter"], ensure_ascii=False)
                raise OutOfBoundsError(f"The document {document.id!r} does not pass this key's filter, {wanted:.500}.")
            address = (
                documents.c.tenant == tenant,
                documents.c.collection == collection,
                documents.c.id == document.id,
            )
            is_taken = connection.scalar(sa.select(sa.exists().where(*address)))
            if is_taken and not self.numbers(connection, *address):
                raise OutOfBoundsError(f"This key cannot use the id {document.id!r}. Choose another.")


UNBOUNDED = Bounds()


def spell_bounds(collections: Collection[str] | None, wanted: Mapping[str, Any] | None) -> str:
    if collections is None and wanted is None:
        return ""
    names = None if collections is None else sorted(set(collections))
    return json.dumps({"collections": names, "filter": wanted}, sort_keys=True)


@cache
def parse_bounds(spelling: str) -> Bounds:
    if not spelling:
        return UNBOUNDED
    given = json.loads(spelling)
    collections = None if given["collections"] is None else frozenset(given["collections"])
    wanted = None if given["filter"] is None else parse_filter(given["filter"], of_key=True)
    return Bounds(spelling, collections, wanted)
