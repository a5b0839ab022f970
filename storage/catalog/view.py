"""The catalog as one caller sees it. A document outside the caller's tenant or bounds is not there."""

from collections.abc import Collection, Iterable, Sequence

import sqlalchemy as sa

from storage.catalog.catalog import Catalog
from storage.catalog.contents import Contents, contents_of
from storage.catalog.jobs import Job
from storage.catalog.listing import Listing
from storage.db.numbers import among
from storage.db.schema import documents, segments
from storage.document import Document
from storage.errors import OutOfBoundsError
from storage.keys import Scope
from storage.kv.references import in_parts
from storage.search.bounds import parse_bounds
from storage.search.filters import matching

_COLLECTIONS_A_TURN = 1000


class View:
    """The routes use it in place of the catalog, whose methods of the same names say what each does."""

    def __init__(self, catalog: Catalog, scope: Scope) -> None:
        self._catalog, self._database = catalog, catalog.database
        self._tenant, self._bounds = scope.tenant, parse_bounds(scope.bounds)

    def get(self, collection: str, ids: Sequence[str]) -> dict[str, Document]:
        found = self._catalog.get(self._tenant, collection, self.existing(collection, ids) if self._bounds else ids)
        return {name: document for name, document in found.items() if self._bounds.admits(collection, document)}

    def existing(self, collection: str, ids: Iterable[str]) -> list[str]:
        """Those of the ids that are documents'."""
        own = (documents.c.tenant == self._tenant, documents.c.collection == collection)
        found: list[str] = []
        with self._database.snapshot() as connection:
            for some in in_parts(set(ids)):
                numbers = self._bounds.numbers(connection, *own, documents.c.id.in_(some))
                visible = among(connection, documents.c.number, numbers)
                found += connection.scalars(sa.select(documents.c.id).where(visible))
        return found

    def sizes(self, collection: str, ids: Sequence[str]) -> dict[str, int]:
        return self._catalog.sizes(self._tenant, collection, self.existing(collection, ids) if self._bounds else ids)

    def contents(self, collection: str, ids: Sequence[str], model: int) -> list[Contents]:
        visible = self.existing(collection, ids) if self._bounds else ids
        with self._database.snapshot() as connection:
            return contents_of(connection, (self._tenant, collection), visible, model)

    def origins(self, collection: str, ids: Collection[str]) -> dict[str, str | None]:
        visible = self.existing(collection, ids) if self._bounds else ids
        return self._catalog.origins(self._tenant, collection, visible)

    def describe(self, collection: str, name: str, model: int | None) -> tuple[Listing, Document] | None:
        found = self._catalog.describe(self._tenant, collection, name, model)
        return found if found and self._bounds.admits(collection, found[1]) else None

    def page(self, collection: str, start: str, limit: int, model: int | None) -> tuple[list[Listing], bool]:
        if not self._bounds.covers(collection):
            return [], False
        return self._catalog.page(self._tenant, collection, start, limit, model, self._bounds.filter)

    def collections(self, after: str, limit: int) -> dict[str, int]:
        if not self._bounds:
            return self._catalog.collections(self._tenant, after, limit)
        counts: dict[str, int] = {}
        while page := self._catalog.collections(self._tenant, after, _COLLECTIONS_A_TURN):
            for name in filter(self._bounds.covers, page):
                count = page[name] if self._bounds.filter is None else self._count(name)
                if count:
                    counts[name] = count
                if len(counts) == limit:
                    return counts
            after = list(page)[-1]
        return counts

    def has_collection(self, collection: str) -> bool:
        if not self._bounds.covers(collection):
            return False
        if self._bounds.filter is None:
            return self._catalog.has_collection(self._tenant, collection)
        return self._count(collection) > 0

    def _count(self, collection: str) -> int:
        """Of the documents that pass the filter."""
        assert self._bounds.filter is not None
        with self._database.snapshot() as connection:
            return len(matching(connection, self._bounds.filter, self._tenant, [collection]))

    def withheld(self, keys: Collection[str]) -> set[str]:
        """The segments whose KV must seem to be missing, since none of the caller's documents has them."""
        if not self._bounds:
            return set()
        withheld = set(keys)
        with self._database.snapshot() as connection:
            for some in in_parts(keys):
                holders = sa.select(segments.c.document).where(segments.c.key.in_(some))
                numbers = self._bounds.numbers(connection, documents.c.number.in_(holders))
                held = sa.select(segments.c.key).where(among(connection, segments.c.document, numbers))
                withheld.difference_update(connection.scalars(held.where(segments.c.key.in_(some))))
        return withheld

    def jobs(self, limit: int, *, only: str | None = None, after: str | None = None) -> tuple[list[Job], bool]:
        return self._catalog.jobs.page(self._tenant, limit, only=only, after=after, bounds=self._bounds)

    def check_writes(self, collection: str, new: Iterable[Document]) -> None:
        """Ahead of the work. The transaction that stores them checks again."""
        with self._database.snapshot() as connection:
            self._bounds.check_writes(connection, self._tenant, collection, new)

    def delete(self, collection: str, name: str, origin: str | None = None) -> bool:
        return self._catalog.delete(self._tenant, collection, name, self._bounds, origin=origin)

    def delete_collection(self, collection: str) -> int:
        return self._catalog.delete_collection(self._tenant, collection, self._bounds)

    def delete_learned(self) -> int:
        if self._bounds:
            raise OutOfBoundsError("This forgets all that the tenant has learned, so it needs a key without bounds.")
        return self._catalog.delete_learned(self._tenant)
