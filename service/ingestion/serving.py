"""A server's ways to precompute documents and enter them in the catalog."""

from collections.abc import Collection, Sequence
from itertools import islice

from blender.method.precompute import in_passes
from service.engine import EngineClient
from service.errors import RequestError
from service.ingestion.committing import Committer, Progress
from service.ingestion.entries import CollectionWriter, CutDocument, distinct, segments_of
from service.ingestion.estimate import Ingested
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.keys import Scope

_CUT_AT_ONCE = 256
_SHORT_BYTES = 1024  # of a job's documents that may share a pass


class Ingestor(Committer):
    def __init__(self, engine: EngineClient, catalog: Catalog) -> None:
        super().__init__(engine, catalog)
        self.engine = engine

    def collection(self, scope: Scope, name: str) -> CollectionWriter:
        return CollectionWriter(self.catalog, self.engine.prompts, self.engine.info.segment_keys, scope, name)

    async def ingest(
        self,
        writer: CollectionWriter,
        documents: Sequence[Document],
        tables: Collection[str],
        max_tokens: int,
        *,
        kv: bool,
    ) -> Ingested:
        """Returns an entry for each of `documents` once all are durable."""
        ids, named = await self.write(distinct, documents)
        if kv:
            entries = await self.write(_cut_all, writer, named, max_tokens)
            change = await self.put(writer, entries, tables)
        else:
            with self.vectorizer.giving_way():
                entries = await self.cut(writer, named)
                change = await self.write(writer.put, entries, tables)
        by_id = await self.write(lambda: {entry.document.id: writer.stored(entry) for entry in entries})
        return Ingested([by_id[name] for name in ids], change.removed)

    async def cut(self, writer: CollectionWriter, documents: Sequence[Document]) -> list[CutDocument]:
        """A few segments at a time, so that cancelling stops it. A long text takes a minute."""
        entries = await self.write(lambda: [CutDocument(writer.with_cuts(document), []) for document in documents])
        rows = ((entry, row) for entry in entries for row in writer.rows(entry.document))
        while True:
            some = await self.write(lambda: list(islice(rows, _CUT_AT_ONCE)))
            if not some:
                return entries
            for entry, row in some:
                entry.rows.append(row)

    async def take_step(
        self, writer: CollectionWriter, name: str, following: Sequence[str], on_progress: Progress
    ) -> None:
        """Gives a job's document its KV, after all vectors. Short ones that follow each other share a pass."""
        tenant, collection = writer.scope.tenant, writer.collection
        found = await self.write(self.catalog.get, tenant, collection, [name])
        document = found.get(name)
        if document is None:
            return  # it was deleted before its turn came
        (entry,) = await self.cut(writer, [document])

        def with_those_ahead() -> list[CutDocument]:
            if len(document.text) > _SHORT_BYTES or not writer.lacking(entry.segments):
                return [entry]
            sizes = self.catalog.sizes(tenant, collection, following)
            short = [other for other, size in sizes.items() if size <= _SHORT_BYTES]
            entries = [entry, *map(writer.cut, self.catalog.get(tenant, collection, short).values())]
            return next(in_passes(entries, lambda one: one.tokens))

        if await self.write(writer.complete, entry):  # a restored document, or one of another model, lacks its keys
            await self.vectorizer.catch_up()
            sharing_a_pass = await self.write(with_those_ahead)
            await self.fill(writer, segments_of(sharing_a_pass), on_progress)


def _cut_all(writer: CollectionWriter, documents: Sequence[Document], max_tokens: int) -> list[CutDocument]:
    entries, total = [], 0
    for document in documents:
        if writer.prompts.far_over([document.text], max_tokens - total):
            raise _too_many_tokens(max_tokens)
        entries.append(writer.cut(document))
        total += entries[-1].tokens
        if total > max_tokens:
            raise _too_many_tokens(max_tokens)
    return entries


def _too_many_tokens(limit: int) -> RequestError:
    message = f'The documents are over the limit of {limit} tokens a call (--max-precompute-tokens). Use "wait": false.'
    return RequestError(message, param="documents", code="too_many_tokens")
