"""Documents on their way into the store: named, cut, and with their segments' keys."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from blender.kvcache.segment_keys import SegmentKeys
from blender.method.precompute import SEGMENT_TOKENS
from service.errors import RequestError
from service.ingestion.estimate import Estimate, Revision, Stored
from service.prompts.builder import PromptBuilder
from storage.catalog.catalog import Catalog, SegmentRow
from storage.catalog.contents import Contents
from storage.catalog.documents import Change
from storage.catalog.jobs import Job
from storage.catalog.view import View
from storage.document import Document
from storage.keys import Scope, place_of
from storage.kv.ledger import Owner
from storage.kv.segment_writer import SegmentWriter

Segments = dict[str, SegmentRow]
"""By their keys. Their tokens would take ten times the memory of their texts, so those are made when needed."""


@dataclass(frozen=True)
class CutDocument:
    document: Document
    rows: list[SegmentRow]

    @property
    def segments(self) -> Segments:
        return {row.key: row for row in self.rows}

    @property
    def tokens(self) -> int:
        return sum(row.tokens for row in self.rows)


@dataclass(frozen=True)
class CollectionWriter:
    """A collection, as one model sees it in one scope. Any thread may use it."""

    catalog: Catalog
    prompts: PromptBuilder
    segment_keys: SegmentKeys
    scope: Scope
    collection: str

    def files_at(self, heat: float | None) -> SegmentWriter:
        """Writes files that count as last used at `heat`, and so may evict colder ones."""
        return SegmentWriter(self.catalog.disk, self.catalog.remote, Owner(place_of(self.scope.tenant), heat=heat))

    def rows(self, document: Document) -> Iterator[SegmentRow]:
        body, scope = document.body, self.scope.shared
        for segment in self.prompts.cut(document):
            yield SegmentRow(
                text=body[segment.start : segment.end],
                tokens=len(segment.tokens),
                key=self.segment_keys.key(scope, segment.tokens),
                model=self.segment_keys.model,
            )

    def with_cuts(self, document: Document) -> Document:
        """With the cuts that the catalog keeps for it, if any."""
        return replace(document, cuts=self.catalog.cuts_for(self.scope.tenant, self.collection, document))

    def cut(self, document: Document) -> CutDocument:
        document = self.with_cuts(document)
        return CutDocument(document, list(self.rows(document)))

    def lacking(self, segments: Segments) -> Segments:
        """Those that have no KV now."""
        holds = self.files_at(None).holds
        return {key: row for key, row in segments.items() if not holds(key)}

    def file_bytes(self, segments: Segments) -> int:
        return sum(self.segment_keys.shape(row.tokens).file_bytes for row in segments.values())

    def never_computed(self, segments: Segments) -> Segments:
        evicted = self.catalog.ever_computed(segments)
        return {key: row for key, row in segments.items() if key not in evicted}

    def room(self, cap: int | None = None) -> int | None:
        """The bytes of KV that fit without evicting, if there is a limit. A gap that evicting has left is no room."""
        if self.catalog.remote:
            return None
        room = self.catalog.disk.room(place_of(self.scope.tenant), cap)
        is_gap = room < self.segment_keys.shape(SEGMENT_TOKENS).file_bytes and self.catalog.disk.used_bytes()
        return 0 if is_gap else room

    def estimate(self, document: Document) -> Estimate:
        entry = self.cut(document)
        view, segments = View(self.catalog, self.scope), entry.segments
        withheld = {key: segments[key] for key in view.withheld(segments)}
        missing = self.lacking(segments) | withheld
        new = self.never_computed(missing) | withheld
        is_visible = not self.scope.bounds or bool(view.existing(self.collection, [str(document.id)]))
        return Estimate(
            id=str(document.id),
            tokens=entry.tokens,
            segments=len(entry.rows),
            bytes=self.file_bytes(entry.segments),
            missing_tokens=sum(row.tokens for row in missing.values()),
            missing_bytes=self.file_bytes(missing),
            new_tokens=sum(row.tokens for row in new.values()),
            unchanged=is_visible and self.catalog.has(self.scope.tenant, self.collection, document, entry.rows),
        )

    def revisions(self, ids: Sequence[str]) -> list[Revision]:
        """Of the documents that exist among `ids`."""
        found = View(self.catalog, self.scope).contents(self.collection, ids, self.segment_keys.model)
        keys = {key for one in found for key in one.segment_tokens}
        holds = self.files_at(None).holds
        new = {key for key in keys - self.catalog.ever_computed(keys) if not holds(key)}
        return [self._revision(one, new) for one in found]

    def _revision(self, stored: Contents, new: Collection[str]) -> Revision:
        tokens = sum(stored.passage_tokens)
        size = sum(self.segment_keys.shape(count).file_bytes for count in stored.passage_tokens)
        new_tokens = min(tokens, sum(count for key, count in stored.segment_tokens.items() if key in new))
        model_and_scope = self.segment_keys.key(self.scope.shared, ())
        segments = json.dumps([model_and_scope, stored.passage_tokens, sorted(stored.segment_tokens)])
        return Revision(
            id=stored.id,
            digest=stored.digest,
            segments_digest=hashlib.sha256(segments.encode()).hexdigest(),
            characters=stored.characters,
            tokens=tokens,
            bytes=size,
            new_tokens=new_tokens,
            new_bytes=size * new_tokens // max(tokens, 1),
        )

    def stored(self, entry: CutDocument) -> Stored:
        segments = entry.segments
        lacking = self.never_computed(segments) if self.catalog.remote else self.lacking(segments)
        kv_tokens = sum(row.tokens for row in entry.rows if row.key not in lacking)
        return Stored(
            id=str(entry.document.id),
            tokens=entry.tokens,
            segments=len(entry.rows),
            kv_tokens=kv_tokens,
            bytes=self.file_bytes(segments),
        )

    def put(self, entries: Sequence[CutDocument], tables: Collection[str] = ()) -> Change:
        """As `Catalog.put_with_tables`."""
        pairs = [(entry.document, entry.rows) for entry in entries]
        return self.catalog.put_with_tables(self.scope, self.collection, pairs, tables)

    def put_with_job(self, entries: Sequence[CutDocument], tables: Collection[str], *, kv: bool) -> tuple[Job, Change]:
        pairs = [(entry.document, entry.rows) for entry in entries]
        return self.catalog.put_with_job(self.scope, self.collection, pairs, tables, kv=kv)

    def complete(self, entry: CutDocument, *, alone: bool = False) -> bool:
        """As `Catalog.complete`."""
        return self.catalog.complete(self.scope.tenant, self.collection, entry.document, entry.rows, alone=alone)


def segments_of(entries: Sequence[CutDocument]) -> Segments:
    return {row.key: row for entry in entries for row in entry.rows}


def distinct(documents: Sequence[Document]) -> tuple[list[str], list[Document]]:
    """Each document's id, which defaults to a hash of its content; and the documents without repeats."""
    ids = []
    named: dict[str, Document] = {}
    for index, document in enumerate(documents):
        content = [document.title, document.text, document.metadata]
        name = document.id or hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
        first = named.setdefault(name, replace(document, id=name))
        if first != replace(document, id=name, source=first.source):
            differing = "texts" if first.text != document.text else "titles or sets of metadata"
            message = f"The id {name!r} is given to two different {differing}."
            raise RequestError(message, param=f"documents[{index}].id")
        ids.append(name)
    return ids, list(named.values())
