"""Counts the uses of stored passages, and computes the KV of those that were wanted without it."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress

from service.ingestion.attempts import Attempts
from service.ingestion.serving import Ingestor
from storage.catalog.catalog import SegmentRow
from storage.keys import Scope

_MOST_WANTED = 1024
_PATIENCE_SECONDS = 5

log = logging.getLogger(__name__)


class Demand:
    """Use it on the event loop."""

    def __init__(self, ingestor: Ingestor) -> None:
        self._ingestor = ingestor
        self._catalog = ingestor.catalog
        self._write = ingestor.write
        self._wanted: dict[str, tuple[Scope, SegmentRow]] = {}
        """By their keys, the one that was wanted last at the end."""
        self._attempts = Attempts()
        self._arrived = asyncio.Event()
        self._is_met = asyncio.Event()
        self._is_met.set()

    @property
    def backlog(self) -> int:
        return len(self._wanted) + self._attempts.running

    def notice(self, scope: Scope, segments: Iterable[tuple[str, tuple[int, ...]]], *, missed: bool = False) -> None:
        """For those that a query had or a search found, each as its text and its tokens.

        What a query has `missed` is wanted even if it has a file, since that may be damaged and not yet set aside.
        """
        keys = self._ingestor.engine.info.segment_keys
        rows = (SegmentRow(text, len(tokens), keys.key(scope, tokens)) for text, tokens in segments)
        for key, row in {row.key: row for row in rows}.items():
            self._catalog.disk.note_use(key)
            if missed or not self._catalog.disk.has(key):
                self._wanted.pop(key, None)
                self._wanted[key] = scope, row
                self._arrived.set()
                self._is_met.clear()
        while len(self._wanted) > _MOST_WANTED:
            del self._wanted[next(iter(self._wanted))]

    def forget(self, tenant: str) -> None:
        self._wanted = {key: (scope, row) for key, (scope, row) in self._wanted.items() if scope.tenant != tenant}

    async def until_met(self) -> None:
        """Work that matters less waits here until nothing is wanted. It gets a turn now and then even so."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._is_met.wait()

    async def run(self) -> None:
        """Until it is cancelled. Nobody waits for this work, so a failure is logged and passed over."""
        while True:
            await self._arrived.wait()
            if not self._wanted:
                self._arrived.clear()
                self._is_met.set()
                continue
            task = await self._attempts.run(None, self._fill_hottest())
            if not task.cancelled() and task.exception():
                log.warning("A passage's KV could not be computed", exc_info=task.exception())
                self._wanted.clear()

    async def _fill_hottest(self) -> None:
        keys = list(self._wanted)
        heats = await self._write(self._catalog.heats, keys)
        for key in set(keys) - heats.keys():  # no document has it, so it is for the learner
            self._wanted.pop(key, None)
        if not heats:
            return
        hottest = max(heats, key=lambda key: heats[key])
        if hottest in self._wanted:  # its tenant may have been forgotten meanwhile
            scope, row = self._wanted.pop(hottest)
            if not await self._ingestor.fetch(hottest):
                await self._ingestor.fill(self._ingestor.collection(scope, ""), {hottest: row})
