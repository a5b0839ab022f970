"""The catalog: documents' texts, and which segment files each one uses."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from storage.catalog import documents as rows_of
from storage.catalog.deletions import Deletions, count_deletion_of_learned
from storage.catalog.documents import Change, SegmentRow
from storage.catalog.jobs import Job, Jobs, add_job, cancel_jobs, jobs_within
from storage.catalog.learned import Learned, forget, forget_copies
from storage.catalog.listing import Listing, page_of
from storage.catalog.prefixes import SavedPrefixes
from storage.catalog.profiles import Profiles
from storage.catalog.reindexing import reindex
from storage.catalog.texts import size_of_text
from storage.db.database import Database
from storage.db.numbers import among
from storage.db.schema import documents, files, jobs, learned, segments
from storage.db.settings import StoreSettings, change_settings
from storage.db.sqlite import SqliteDatabase
from storage.document import Cuts, Document
from storage.errors import StoreError, StoreFullError
from storage.keys import Scope, place_of
from storage.kv.disk_tier import DiskTier
from storage.kv.heat import heats_of
from storage.kv.references import in_parts
from storage.kv.remote_tier import RemoteTier
from storage.search import indexing
from storage.search.bounds import UNBOUNDED, Bounds, parse_bounds
from storage.search.filters import Filter, matching
from storage.search.indexing import Indexed, PassageRow
from storage.search.passages import PassageIndex
from storage.search.vectors import EarlierVectors

__all__ = ["Catalog", "SegmentRow"]

_ABANDONED_SECONDS = 600
_DELETED_AT_ONCE = 64
_BYTES_A_CHARACTER = 3  # a text is in the log and then in the catalog

Entry = tuple[Document, Sequence[SegmentRow]]


class Catalog:
    """Any thread of any process may use it. A write also removes the files that nothing uses any more."""

    cleared_at_once: int | None = None
    """Of the passages that a change has dropped. A server, which goes on with `clear_more`, sets it."""

    def __init__(self, store: Path) -> None:
        database = SqliteDatabase(store, reindex)
        self._attach(database, DiskTier(database))
        self.profiles = Profiles(store)

    def _attach(self, database: Database, disk: DiskTier, remote: RemoteTier | None = None) -> None:
        self.database, self.disk, self.remote = database, disk, remote
        self._hidden = indexing.HiddenPassages(database, _forget_learned)
        self.passages = PassageIndex(self.database)
        self.deletions = Deletions(self.database)
        self.learned = Learned(self.database, self.disk)
        self.prefixes = SavedPrefixes(self.database, self.disk)
        self.jobs = Jobs(self.database)

    def settings(self, **changes: Any) -> StoreSettings:
        return change_settings(self.database, **changes)

    def check(self) -> None:
        """Raises StoreError if the store has gone."""
        self.database.check()
        self.disk.check()

    def get(self, tenant: str, collection: str, ids: Sequence[str]) -> dict[str, Document]:
        """The documents that exist among `ids`."""
        query = sa.select(documents).filter_by(tenant=tenant, collection=collection)
        with self.database.transaction() as connection:
            return {row.id: rows_of.document_of(row) for row in rows_of.with_ids(connection, query, ids)}

    def describe(
        self, tenant: str, collection: str, name: str, model: int | None = None
    ) -> tuple[Listing, Document] | None:
        """Both are of one version."""
        with self.database.snapshot() as connection:
            own = sa.select(documents).filter_by(tenant=tenant, collection=collection, id=name)
            if (row := connection.execute(own).first()) is None:
                return None
            return page_of(connection, (tenant, collection), name, 1, self._with_kv(model))[0][0], rows_of.document_of(
                row
            )

    def sizes(self, tenant: str, collection: str, ids: Sequence[str]) -> dict[str, int]:
        """Their texts' bytes."""
        with self.database.transaction() as connection:
            query = sa.select(documents.c.id, size_of_text(connection)).filter_by(tenant=tenant, collection=collection)
            return {row[0]: row[1] for row in rows_of.with_ids(connection, query, ids)}

    def origins(self, tenant: str, collection: str, ids: Collection[str]) -> dict[str, str | None]:
        """Of the documents that exist among `ids`."""
        with self.database.transaction() as connection:
            return rows_of.origins_of(connection, tenant, collection, ids)

    def cuts_for(self, tenant: str, collection: str, document: Document) -> Cuts:
        """Those that are stored with this title and text, if any."""
        with self.database.transaction() as connection:
            number = rows_of.number_of_text(connection, tenant, collection, document)
            return connection.scalar(sa.select(documents.c.cuts).filter_by(number=number)) or ()

    def has(self, tenant: str, collection: str, document: Document, rows: Sequence[SegmentRow]) -> bool:
        """Whether `put` would change nothing but its source."""
        with self.database.transaction() as connection:
            number = rows_of.number_if_same(connection, tenant, collection, document)
            return (
                number is not None
                and rows_of.is_cut_so(connection, number, rows_of.passage_rows(document, rows))
                and {row.key for row in rows} <= rows_of.keys_of(connection, number)
            )

    def page(
        self,
        tenant: str,
        collection: str,
        start: str,
        limit: int,
        model: int | None = None,
        wanted: Filter | None = None,
    ) -> tuple[list[Listing], bool]:
        """With a `model`, only its KV counts."""
        with self.database.snapshot() as connection:
            only = []
            if wanted is not None:
                only.append(among(connection, documents.c.number, matching(connection, wanted, tenant, [collection])))
            return page_of(connection, (tenant, collection), start, limit, self._with_kv(model), *only)

    def _with_kv(self, model: int | None) -> sa.ColumnElement[bool]:
        """Which segments have it now. An object store evicts nothing."""
        same = segments.alias()
        there = (same.c.key == segments.c.key, same.c.computed) if self.remote else (files.c.name == segments.c.key,)
        is_there = sa.exists().where(*there).correlate(segments)
        return sa.and_(is_there, sa.true() if model is None else sa.func.coalesce(segments.c.model, model) == model)

    def listings(self, tenant: str, collection: str) -> Iterator[Listing]:
        start = ""
        while page := self.page(tenant, collection, start, 1000)[0]:
            yield from page
            start = f"{page[-1].id}\0"

    def collections(self, tenant: str, after: str = "", limit: int | None = None) -> dict[str, int]:
        """How many documents each has, in the order of their names."""
        name = documents.c.collection
        query = sa.select(name, sa.func.count()).where(documents.c.tenant == tenant, name > after)
        with self.database.transaction() as connection:
            return {row[0]: row[1] for row in connection.execute(query.group_by(name).order_by(name).limit(limit))}

    def has_collection(self, tenant: str, collection: str) -> bool:
        own = sa.exists().where(documents.c.tenant == tenant, documents.c.collection == collection)
        with self.database.transaction() as connection:
            return bool(connection.scalar(sa.select(own)))

    def tenants(self) -> list[str]:
        with self.database.transaction() as connection:
            return list(connection.scalars(sa.select(documents.c.tenant).distinct().order_by(documents.c.tenant)))

    def put(
        self, tenant: str, collection: str, entries: Sequence[Entry], salt: str = "", bounds: str = ""
    ) -> list[int]:
        """Adds or replaces all of the documents or none. Returns numbers among which are those of new passages."""
        return self.put_with_tables(Scope(tenant, salt, bounds), collection, entries, ()).hidden

    def put_with_tables(
        self, scope: Scope, collection: str, entries: Sequence[Entry], tables: Collection[str]
    ) -> Change:
        """The same. `tables` are origins whose documents are all among the entries, so any others of theirs go."""
        with self._putting(scope, collection, entries, tables) as (_, change):
            return change

    def put_with_job(
        self, scope: Scope, collection: str, entries: Sequence[Entry], tables: Collection[str] = (), *, kv: bool = True
    ) -> tuple[Job, Change]:
        """The same, with a job to compute their KV. Without `kv` it has nothing left to do."""
        with self._putting(scope, collection, entries, tables) as (connection, change):
            job = add_job(connection, scope, collection, [str(one.id) for one, _ in entries], done=not kv)
        return job, change

    @contextmanager
    def _putting(
        self, scope: Scope, collection: str, entries: Sequence[Entry], tables: Collection[str]
    ) -> Iterator[tuple[sa.Connection, Change]]:
        """An earlier version stays searchable until the new one has been indexed."""
        with self._changing() as change:
            indexed = self._index(scope.tenant, collection, entries, change)
            self._make_room(_BYTES_A_CHARACTER * sum(len(one.text) + len(str(one.metadata)) for one, _ in entries))
            with self.database.writing() as connection:
                new = [document for document, _ in entries]
                parse_bounds(scope.bounds).check_writes(connection, scope.tenant, collection, new)
                rows_of.check_origins(connection, scope.tenant, collection, new)
                for (document, rows), own in zip(entries, indexed, strict=True):
                    number = rows_of.put_text(connection, scope, collection, document, change)
                    rows_of.put_segments(connection, number, rows, *own, (scope.tenant, collection), change)
                if tables:
                    kept = {str(document.id) for document in new}
                    for number in rows_of.rows_lacking(connection, scope, collection, tables, kept):
                        rows_of.delete(connection, number, scope.tenant, change)
                        change.removed += 1
                yield connection, change

    def complete(
        self, tenant: str, collection: str, document: Document, rows: Sequence[SegmentRow], *, alone: bool = False
    ) -> bool:
        """Gives a stored document these segments, and if `alone` takes all others from it.

        False if the document has changed or gone.
        """
        with self._changing() as change:
            (own,), keys = self._index(tenant, collection, [(document, rows)], change), [row.key for row in rows]
            with self.database.writing() as connection:
                if (number := rows_of.number_if_same(connection, tenant, collection, document)) is None:
                    return False
                if alone:
                    rows_of.drop_kv(connection, number, change, keep=keys)
                rows_of.put_segments(connection, number, rows, *own, (tenant, collection), change)
        return True

    def _index(
        self, tenant: str, collection: str, entries: Sequence[Entry], change: Change
    ) -> list[tuple[list[PassageRow], list[int]]]:
        """Adds hidden passages. Returns each document's, with their numbers unless it is indexed so already."""
        located, new = [rows_of.passage_rows(*entry) for entry in entries], []
        with self.database.transaction() as connection:
            for (document, _), rows in zip(entries, located, strict=True):
                number = rows_of.number_of_text(connection, tenant, collection, document)
                new.append([] if number is not None and rows_of.is_cut_so(connection, number, rows) else rows)
            changed = [str(document.id) for (document, _), rows in zip(entries, new, strict=True) if rows]
            stored = sa.select(documents.c.number).filter_by(tenant=tenant, collection=collection)
            earlier = EarlierVectors(connection, [row.number for row in rows_of.with_ids(connection, stored, changed)])
        place = (place_of(tenant), place_of(tenant, collection))
        added = [row for rows in new for row in rows]
        indexing.add_hidden(self.database, added, place, change.hidden, self._make_room, earlier)
        numbers = iter(change.hidden)
        return [(rows, list(islice(numbers, len(own)))) for rows, own in zip(located, new, strict=True)]

    def _make_room(self, size: int) -> None:
        if self.remote is None:  # a cluster's catalog is not on this disk
            self.disk.make_free(size)

    def note_computed(self, keys: Collection[str]) -> None:
        with self.database.writing() as connection:
            for some in in_parts(keys):
                connection.execute(segments.update().where(segments.c.key.in_(some)).values(computed=True))

    def ever_computed(self, keys: Collection[str]) -> set[str]:
        own = sa.select(segments.c.key).where(segments.c.computed)
        with self.database.transaction() as connection:
            return {key for some in in_parts(keys) for key in connection.scalars(own.where(segments.c.key.in_(some)))}

    def heats(self, keys: Collection[str]) -> dict[str, float]:
        """Of those that a document has, with the uses that this process has noted."""
        if self.remote is None:
            with suppress(StoreFullError), self.database.lock():
                self.disk.settle()
        with self.database.transaction() as connection:
            return heats_of(connection, keys)

    def add_job(self, scope: Scope, collection: str, ids: Sequence[str]) -> Job:
        """To compute the KV of stored documents."""
        with self.database.writing() as connection:
            return add_job(connection, scope, collection, ids)

    def cancel_job(self, tenant: str, name: str) -> None:
        """A finished job stays as it is."""
        with self.database.writing() as connection:
            cancel_jobs(connection, jobs.c.tenant == tenant, jobs.c.id == name)

    def delete_learned(self, tenant: str) -> int:
        """Returns how many segments there were."""
        with self._changing() as change, self.database.writing() as connection:
            count_deletion_of_learned(connection, tenant)
            change.drops_text = True
            return forget(connection, learned.c.owner == place_of(tenant))

    def delete(
        self, tenant: str, collection: str, name: str, bounds: Bounds = UNBOUNDED, *, origin: str | None = None
    ) -> bool:
        """Whether there was such a document, with that `origin` if one is given."""
        from_there = sa.true() if origin is None else documents.c.origin == origin
        return bool(
            self._delete(tenant, bounds, documents.c.collection == collection, documents.c.id == name, from_there)
        )

    def delete_collection(self, tenant: str, collection: str, bounds: Bounds = UNBOUNDED) -> int:
        """A few documents at a time, each whole. Returns how many there were."""
        own = (documents.c.tenant == tenant, documents.c.collection == collection)
        with self.database.writing() as connection:
            cancel_jobs(connection, jobs.c.tenant == tenant, jobs.c.collection == collection, jobs_within(bounds))
            numbers = connection.scalars(sa.select(documents.c.number).where(*own)).all()
        return self._delete_many(tenant, collection, numbers, bounds)

    def _delete_many(self, tenant: str, collection: str, numbers: Sequence[int], bounds: Bounds) -> int:
        """On a full disk it takes one at a time, which needs the least room in the log."""
        deleted, own = 0, documents.c.collection == collection
        for some in self.database.in_turns(in_parts(numbers, _DELETED_AT_ONCE)):
            try:
                deleted += self._delete(tenant, bounds, own, documents.c.number.in_(some))
            except StoreFullError:
                self.database.scrub()
                deleted += sum(self._delete(tenant, bounds, own, documents.c.number == number) for number in some)
        return deleted

    def _delete(self, tenant: str, bounds: Bounds, *conditions: sa.ColumnElement[bool]) -> int:
        with self._changing() as change, self.database.writing() as connection:
            numbers = bounds.numbers(connection, documents.c.tenant == tenant, *conditions)
            for number in numbers:
                rows_of.delete(connection, number, tenant, change)
        return len(numbers)

    def is_claimed(self, key: str) -> bool:
        """Whether a document has this segment."""
        with self.database.transaction() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(segments.c.key == key))))

    @contextmanager
    def _changing(self) -> Iterator[Change]:
        """Afterwards it removes unused files, passages that are left hidden, and dropped text from the log."""
        change = Change()
        try:
            yield change
            with suppress(StoreError):  # the change stands, and the next sweep has the same list
                self.disk.sweep(awaiting=change.keys)
        finally:
            with suppress(StoreError):
                self._hidden.remove(change.hidden, most=self.cleared_at_once)
        if change.drops_text:
            with suppress(StoreError):
                self.disk.sweep()  # for learned copies, which went with the passages
            with suppress(StoreFullError):
                self.database.scrub()

    def tidy(self, *, after_crash: bool = False) -> None:
        """Finishes what earlier changes could not. `after_crash` does not wait to see if another process finishes."""
        self.disk.tidy()
        self._hidden.tidy(0 if after_crash else _ABANDONED_SECONDS, self.cleared_at_once)
        self.jobs.prune()
        self.learned.expire()
        if after_crash:
            self.disk.sweep()
            self.database.scrub()

    def clear_more(self) -> bool:
        """One turn on the dropped passages that are left, which no route shows. False if there were none."""
        if cleared := self._hidden.remove_next():
            self.disk.sweep()
            if not self._hidden.left:
                self.database.scrub()
        return cleared

    def close(self) -> None:
        self.database.close()


def _forget_learned(connection: sa.Connection, removed: Sequence[Indexed]) -> None:
    """A document's passage has its tenant for its space."""
    for owner in {passage.space for passage in removed}:
        forget_copies(connection, owner, (passage.row.text for passage in removed if passage.space == owner))
