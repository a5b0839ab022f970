"""A server's ways to precompute documents and enter them in the catalog."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

from service.engine import EngineClient
from service.errors import RequestError
from service.ingestion.embedding import Embedding
from service.ingestion.entries import CollectionWriter, CutDocument, distinct, segments_of
from storage.allocator import returning_large_blocks
from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document
from storage.errors import NameTooLongError, StoreError, StoreFullError
from storage.keys import Scope

P = ParamSpec("P")
T = TypeVar("T")

_WRITING_THREADS = 64
_CUT_AT_ONCE = 256


class Ingestor:
    """Use it on the event loop. The engine computes, and threads of the ingestor's own store the results."""

    def __init__(self, engine: EngineClient, catalog: Catalog) -> None:
        self.engine, self.catalog = engine, catalog
        self.embedding = Embedding(engine, self.write)
        self._threads = ThreadPoolExecutor(_WRITING_THREADS, "kvblend-write")
        self._computing: WeakValueDictionary[tuple[str, bool], asyncio.Lock] = WeakValueDictionary()

    async def write(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For all that may wait for the store's lock, which must not use up the threads that parse requests."""
        call = returning_large_blocks()(partial(function, *args, **kwargs))
        return await asyncio.wrap_future(self._threads.submit(copy_context().run, call))

    def collection(self, scope: Scope, name: str) -> CollectionWriter:
        return CollectionWriter(self.catalog, self.engine.prompts, self.engine.info.segment_keys, scope, name)

    async def ingest(
        self, writer: CollectionWriter, documents: Sequence[Document], max_tokens: int
    ) -> list[CutDocument]:
        """Returns an entry for each of `documents` once all are durable. Until then, queries see none of them."""
        ids, named = await self.write(distinct, documents)
        entries = await self.write(_cut_all, writer, named, max_tokens)
        segments = segments_of(entries)
        try:
            with self.catalog.disk.filling():
                await self._precompute(writer, segments.values(), awaited=True)
                passages = await self.write(writer.put, entries)
        except (StoreFullError, NameTooLongError):  # after any other failure the files stay, for the next try
            await self.write(self.catalog.disk.abandon, segments)
            raise
        with suppress(StoreError):
            await self._precompute(writer, (await self.write(writer.lost, entries)).values(), awaited=True)
        await self.embedding.fill(passages, awaited=True)
        by_id = {entry.document.id: entry for entry in entries}
        return [by_id[name] for name in ids]

    async def complete(self, writer: CollectionWriter, name: str, progressed: Callable[[], Awaitable[None]]) -> None:
        """Precomputes a document whose text is stored. `progressed` is called after each new segment."""
        catalog, place = self.catalog, (writer.scope.tenant, writer.collection)
        if (document := (await self.write(catalog.get, *place, [name])).get(name)) is None:
            raise RequestError("The document was deleted before its turn came.")
        try:
            entry = await self._cut(writer, document)
        except BaseException:  # the KV of a text that it replaced must not stay
            self._threads.submit(catalog.claim, *place, document, ())
            raise
        await self.write(catalog.claim, *place, document, entry.segments)
        for row in entry.segments.values():
            if await self._precompute(writer, [row], awaited=False):
                await progressed()
        await self.embedding.fill(await self.write(catalog.complete, *place, document, entry.rows), awaited=False)

    async def _cut(self, writer: CollectionWriter, document: Document) -> CutDocument:
        """A few segments at a time, so that cancelling the job stops it. A long text takes a minute."""
        entry, rows = CutDocument(document, []), writer.rows(document)
        while some := await self.write(lambda: list(islice(rows, _CUT_AT_ONCE))):
            entry.rows.extend(some)
        return entry

    async def _precompute(self, writer: CollectionWriter, rows: Iterable[SegmentRow], *, awaited: bool) -> int:
        """Returns how many were new."""
        files, new = writer.files, 0
        for row in rows:
            # Two calls with one text compute it once. A client does not wait for a job, whose share may be nothing.
            async with self._computing.setdefault((row.key, awaited), asyncio.Lock()):
                if not await self.write(files.reuse, row.key):
                    tokens = await self.write(writer.prompts.encode, row.text)
                    await self.write(files.write, row.key, await self.engine.precompute(tokens, awaited=awaited))
                    new += 1
        return new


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
