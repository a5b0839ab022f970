"""The one way by which a segment's KV gets into a store, and a cut document into its catalog."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

from blender.method.precompute import in_passes
from service.engine import Computer
from service.ingestion.entries import CollectionWriter, CutDocument, Segments, segments_of
from service.ingestion.vectorizer import Vectorizer
from storage.catalog.catalog import Catalog, SegmentRow
from storage.catalog.documents import Change
from storage.errors import DoesNotFitError, IdTakenError, NameTooLongError, OutOfBoundsError, StoreError, StoreFullError
from storage.kv.ledger import Owner
from storage.kv.segment import SegmentKV
from storage.kv.segment_writer import SegmentWriter

P = ParamSpec("P")
T = TypeVar("T")

Progress = Callable[[int], Awaitable[None]]
"""It hears how many tokens have just been computed and stored."""

_WRITING_THREADS = 64


class Committer:
    """Use it on an event loop. The `computer` computes, and threads of the committer's own store the results."""

    def __init__(self, computer: Computer, catalog: Catalog) -> None:
        self._computer = computer
        self.catalog = catalog
        self.vectorizer = Vectorizer(computer, self.write)
        self._threads = ThreadPoolExecutor(_WRITING_THREADS, "kvblend-write")
        self._computing: WeakValueDictionary[tuple[str, bool], asyncio.Lock] = WeakValueDictionary()

    async def write(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For all that may wait for the store's lock, which must not use up the threads that parse requests."""
        call = partial(function, *args, **kwargs)
        return await asyncio.wrap_future(self._threads.submit(copy_context().run, call))

    async def put(self, writer: CollectionWriter, entries: Sequence[CutDocument], tables: Collection[str]) -> Change:
        """For a client that waits. Until all are durable with the KV that fits, queries see none of them.

        That KV counts as used once, so it evicts nothing that is in more demand, and none of its own.
        """
        segments = segments_of(entries)
        heat = time.time()
        try:
            with self.catalog.disk.filling():
                stored = await self._precompute(writer, segments.values(), heat, awaited=True)
                change = await self.write(writer.put, entries, tables)
        except (StoreFullError, NameTooLongError, IdTakenError, OutOfBoundsError):
            await self.write(self.catalog.disk.abandon, segments)  # after other failures the files stay, for a retry
            raise
        with suppress(StoreError):
            # A delete may have taken a shared segment before the commit.
            lost = await self.write(writer.lacking, stored)
            await self._precompute(writer, lost.values(), heat, awaited=True)
            await self.write(self.catalog.note_computed, stored)
        await self.vectorizer.fill(change.hidden)
        return change

    async def fill(self, writer: CollectionWriter, segments: Segments, on_progress: Progress | None = None) -> None:
        """For stored documents' segments, while there is room. One that has been asked for may evict colder ones."""
        for group in in_passes(segments.values(), lambda row: row.tokens):
            heats = await self.write(self.catalog.heats, [row.key for row in group])
            claimed = [row for row in group if row.key in heats]
            stored = await self._precompute(writer, claimed, heats, on_progress, awaited=False)
            if stored:
                await self.write(self.catalog.note_computed, stored)

    async def fetch(self, key: str) -> bool:
        """Whether the remote tier has had this segment, which is then on the disk."""
        remote = self.catalog.remote
        if remote is None:
            return False
        downloads = await self.write(remote.fetch, [key])
        if key not in downloads:
            return False
        return await asyncio.shield(asyncio.wrap_future(downloads[key]))  # a query may be waiting for it too

    async def fill_learned(
        self, key: str, tokens: tuple[int, ...], owner: Owner, enter: Callable[[bool], None]
    ) -> None:
        """For a segment that no document has. `enter` accounts for its file, and is told whether that is new."""
        if await self.fetch(key):
            return
        local = SegmentWriter(self.catalog.disk, owner=owner)
        is_on_disk = await self.write(local.reuse, key)
        new = [] if is_on_disk else await self._computer.precompute([tokens], awaited=False)

        def store() -> None:
            """In one call, so that cancelling cannot leave a file that no delete would find."""
            with self.catalog.disk.filling():
                for segment in new:
                    local.write(key, segment)
                enter(bool(new))
            if self.catalog.remote:
                self.catalog.remote.offer(key)

        await self.write(store)

    async def _precompute(
        self,
        writer: CollectionWriter,
        rows: Iterable[SegmentRow],
        heat: float | Mapping[str, float],
        on_progress: Progress | None = None,
        *,
        awaited: bool,
    ) -> Segments:
        """Those whose files are missing or damaged, if they can get room. Returns all that then have their KV."""
        stored = Segments()

        def files(row: SegmentRow) -> SegmentWriter:
            return writer.files_at(heat if isinstance(heat, float) else heat[row.key])

        def wanted(group: Sequence[SegmentRow]) -> dict[SegmentRow, tuple[int, ...]]:
            """Those to compute, with their tokens."""
            found = {}
            planned_bytes = 0
            for row in group:
                if files(row).reuse(row.key):
                    stored[row.key] = row
                    continue
                size = writer.file_bytes({row.key: row})
                if files(row).has_room(planned_bytes + size):
                    planned_bytes += size
                    tokens = writer.prompts.encode(row.text)
                    # A prompt of token ids may spell a segment's text in other tokens.
                    if writer.segment_keys.key(writer.scope.shared, tokens) == row.key:
                        found[row] = tokens
            return found

        def store(row: SegmentRow, segment: SegmentKV) -> None:
            with suppress(DoesNotFitError):
                files(row).write(row.key, segment)
                stored[row.key] = row
            # In the same call, so that cancelling cannot leave a file that no delete would find.
            if not (awaited or self.catalog.is_claimed(row.key)):
                self.catalog.disk.abandon([row.key])

        for group in in_passes(rows, lambda row: row.tokens):
            # Two calls with one text compute it once. A client does not wait for a job, whose share may be nothing.
            async with AsyncExitStack() as locks:
                for key in sorted(row.key for row in group):
                    await locks.enter_async_context(self._computing.setdefault((key, awaited), asyncio.Lock()))
                new = await self.write(wanted, group)
                computed = await self._computer.precompute(list(new.values()), awaited=awaited) if new else []
                for row, segment in zip(new, computed, strict=True):
                    await self.write(store, row, segment)
            if new and on_progress:
                await on_progress(sum(map(len, new.values())))
        return stored
