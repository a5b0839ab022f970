"""The one way from cut documents to their KV on disk and their entries in the catalog, in a server or a batch."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

from blender.method.precompute import in_passes
from service.engine import Computer
from service.ingestion.entries import CollectionWriter, CutDocument, segments_of
from service.ingestion.vectorizer import Vectorizer
from storage.catalog.catalog import Catalog, SegmentRow
from storage.errors import NameTooLongError, StoreError, StoreFullError

P = ParamSpec("P")
T = TypeVar("T")

Progress = Callable[[int], Awaitable[None]]
"""It hears how many tokens have just been computed and stored."""

_WRITING_THREADS = 64


class Committer:
    """Use it on an event loop. The `computer` computes, and threads of the committer's own store the results."""

    def __init__(self, computer: Computer, catalog: Catalog) -> None:
        self._computer, self.catalog, self.vectorizer = computer, catalog, Vectorizer(computer, self.write)
        self._threads = ThreadPoolExecutor(_WRITING_THREADS, "kvblend-write")
        self._computing: WeakValueDictionary[tuple[str, bool], asyncio.Lock] = WeakValueDictionary()

    async def write(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For all that may wait for the store's lock, which must not use up the threads that parse requests."""
        return await asyncio.wrap_future(self._threads.submit(copy_context().run, partial(function, *args, **kwargs)))

    async def put(self, writer: CollectionWriter, entries: Sequence[CutDocument], told: Progress | None = None) -> None:
        """Returns once all are durable. Until then, queries see none of them."""
        segments = segments_of(entries)
        try:
            with self.catalog.disk.filling():
                await self._precompute(writer, segments.values(), told, awaited=True)
                passages = await self.write(writer.put, entries)
        except (StoreFullError, NameTooLongError):  # after any other failure the files stay, for the next try
            await self.write(self.catalog.disk.abandon, segments)
            raise
        with suppress(StoreError):
            await self._precompute(writer, (await self.write(writer.lost, entries)).values(), None, awaited=True)
        await self.vectorizer.fill(passages, awaited=True)

    async def complete(
        self,
        writer: CollectionWriter,
        entry: CutDocument,
        told: Progress,
        ahead: Sequence[CutDocument] = (),
        *,
        alone: bool = False,
    ) -> None:
        """For a document whose text is stored. Those `ahead` get their KV with it. `alone` is as for the catalog."""
        place = (writer.scope.tenant, writer.collection)
        for one in (entry, *ahead):
            await self.write(self.catalog.claim, *place, one.document, one.segments)
        try:
            await self._precompute(writer, segments_of([entry, *ahead]).values(), told, awaited=False)
        finally:
            if ahead:  # one that has been deleted meanwhile must leave no file
                self._threads.submit(self.catalog.disk.abandon, segments_of(ahead))
        passages = await self.write(self.catalog.complete, *place, entry.document, entry.rows, alone=alone)
        await self.vectorizer.fill(passages, awaited=False)

    async def _precompute(
        self, writer: CollectionWriter, rows: Iterable[SegmentRow], told: Progress | None, *, awaited: bool
    ) -> None:
        """Those whose files are missing or damaged."""
        files = writer.files

        def lacking(group: Sequence[SegmentRow]) -> dict[str, tuple[int, ...]]:
            return {row.key: writer.prompts.encode(row.text) for row in group if not files.reuse(row.key)}

        for group in in_passes(rows, lambda row: row.tokens):
            # Two calls with one text compute it once. A client does not wait for a job, whose share may be nothing.
            async with AsyncExitStack() as locks:
                for key in sorted(row.key for row in group):
                    await locks.enter_async_context(self._computing.setdefault((key, awaited), asyncio.Lock()))
                new = await self.write(lacking, group)
                computed = await self._computer.precompute(list(new.values()), awaited=awaited) if new else []
                for key, segment in zip(new, computed, strict=True):
                    await self.write(files.write, key, segment)
            if new and told:
                await told(sum(map(len, new.values())))
