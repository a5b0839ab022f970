"""Documents on their way into the store: named, cut, and with their segments' keys."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from blender.kvcache.segment_keys import SegmentKeys
from service.errors import RequestError
from service.ingestion.estimate import Estimate
from service.prompts.builder import PromptBuilder
from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document
from storage.keys import Scope
from storage.kv.segment_writer import SegmentWriter

Segments = dict[str, tuple[int, ...]]
"""The tokens of each key."""


@dataclass(frozen=True)
class CutDocument:
    document: Document
    rows: list[SegmentRow]
    segments: Segments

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

    def cut(self, document: Document) -> CutDocument:
        body, rows, segments = document.body, [], {}
        for segment in self.prompts.cut(body):
            key = self.segment_keys.key(self.scope, segment.tokens)
            rows.append(SegmentRow(body[segment.start : segment.end], len(segment.tokens), key))
            segments[key] = segment.tokens
        return CutDocument(document, rows, segments)

    def missing(self, entries: Sequence[CutDocument]) -> Segments:
        stored = SegmentWriter(self.catalog.disk, self.catalog.remote)
        return {key: tokens for key, tokens in segments_of(entries).items() if not stored.holds(key)}

    def file_bytes(self, segments: Segments) -> int:
        return sum(self.segment_keys.shape(len(tokens)).file_bytes for tokens in segments.values())

    def estimate(self, document: Document) -> Estimate:
        entry = self.cut(document)
        missing = self.missing([entry])
        return Estimate(
            id=str(document.id),
            tokens=entry.tokens,
            segments=len(entry.rows),
            bytes=self.file_bytes(entry.segments),
            missing_tokens=sum(map(len, missing.values())),
            missing_bytes=self.file_bytes(missing),
            unchanged=not missing and self.catalog.has(self.scope.tenant, self.collection, document, entry.rows),
        )

    def put(self, entries: Sequence[CutDocument]) -> None:
        self.catalog.put(self.scope.tenant, self.collection, [(entry.document, entry.rows) for entry in entries])

    def lost(self, entries: Sequence[CutDocument]) -> Segments:
        """For after a commit: shared segments that a delete took before it. Past the cap, they were evicted instead."""
        cap = self.catalog.settings().max_size
        fits = cap is None or 2 * self.file_bytes(segments_of(entries)) < cap
        return self.missing(entries) if fits else {}


def segments_of(entries: Sequence[CutDocument]) -> Segments:
    return {key: tokens for entry in entries for key, tokens in entry.segments.items()}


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
