"""Documents on their way into the store: named, cut, and with their segments' keys."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from blender.kvcache.segment_keys import SegmentKeys
from service.errors import RequestError
from service.ingestion.estimate import Estimate
from service.prompts.builder import PromptBuilder
from storage.catalog.catalog import Catalog, SegmentRow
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
class Stored:
    id: str
    tokens: int
    segments: int


@dataclass(frozen=True)
class CollectionWriter:
    """A collection, as one model sees it in one scope. Any thread may use it."""

    catalog: Catalog
    prompts: PromptBuilder
    segment_keys: SegmentKeys
    scope: Scope
    collection: str

    @property
    def files(self) -> SegmentWriter:
        return SegmentWriter(self.catalog.disk, self.catalog.remote, Owner(place_of(self.scope.tenant)))

    def rows(self, document: Document) -> Iterator[SegmentRow]:
        body, key = document.body, partial(self.segment_keys.key, self.scope)
        return (SegmentRow(body[s.start : s.end], len(s.tokens), key(s.tokens)) for s in self.prompts.cut(document))

    def cut(self, document: Document) -> CutDocument:
        document = replace(document, cuts=self.catalog.cuts_for(self.scope.tenant, self.collection, document))
        return CutDocument(document, list(self.rows(document)))

    def missing(self, entries: Sequence[CutDocument]) -> Segments:
        return {key: row for key, row in segments_of(entries).items() if not self.files.holds(key)}

    def file_bytes(self, segments: Segments) -> int:
        return sum(self.segment_keys.shape(row.tokens).file_bytes for row in segments.values())

    def estimate(self, document: Document) -> Estimate:
        entry = self.cut(document)
        missing = self.missing([entry])
        return Estimate(
            id=str(document.id),
            tokens=entry.tokens,
            segments=len(entry.rows),
            bytes=self.file_bytes(entry.segments),
            missing_tokens=sum(row.tokens for row in missing.values()),
            missing_bytes=self.file_bytes(missing),
            unchanged=not missing and self.catalog.has(self.scope.tenant, self.collection, document, entry.rows),
        )

    def put(self, entries: Sequence[CutDocument]) -> list[int]:
        """Returns what `Catalog.put` does."""
        pairs = [(entry.document, entry.rows) for entry in entries]
        return self.catalog.put(self.scope.tenant, self.collection, pairs, self.scope.salt)

    def lost(self, entries: Sequence[CutDocument]) -> Segments:
        """For after a commit: shared segments that a delete took before it. Past a cap, they were evicted instead."""
        if not (missing := self.missing(entries)):
            return {}
        return (
            missing if self.catalog.disk.has_room(2 * self.file_bytes(segments_of(entries)), self.files.owner) else {}
        )


def segments_of(entries: Sequence[CutDocument]) -> Segments:
    return {row.key: row for entry in entries for row in entry.rows}


def distinct(documents: Sequence[Document]) -> tuple[list[str], list[Document]]:
    """Each document's id, which defaults to a hash of its content; and the documents without repeats."""
    ids, named = [], dict[str, Document]()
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
