"""Goes over answered prompts when the engine is idle, and precomputes what they lacked."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from blender.method.prefill import Blender
from blender.method.report import Report
from blender.runner import Pulse
from service.engine import Engine, Priority
from service.ingestion.attempts import Attempts
from service.ingestion.learning.recurrence import Recurrences
from service.prompts.builder import TokenizedPrompt
from service.prompts.matching import Matcher
from service.prompts.messages import gaps, runs_of
from storage.catalog.catalog import Catalog
from storage.document import Passage
from storage.keys import Scope
from storage.search.passages import place_of

_WAITING_PROMPTS = 128
_WRAPPER = 32  # characters at a learned passage's start that may be a client's markup

log = logging.getLogger(__name__)


def learned_space(blender: Blender, scope: Scope) -> int:
    """Learned text is found only where its KV can be used: by one tenant and salt, on one model."""
    return place_of("learned", blender.segment_keys.key(scope, ()), "")


def matcher_for(catalog: Catalog, blender: Blender, scope: Scope, collection: str | None = None) -> Matcher:
    spaces = (place_of(scope.tenant), learned_space(blender, scope))
    return Matcher(partial(catalog.passages.anchored, spaces), collection)


@dataclass(frozen=True)
class _Visit:
    tokenized: TokenizedPrompt
    missed: list[tuple[Passage, tuple[int, ...]]]


class Learner:
    """Use it on the event loop."""

    def __init__(self, engine: Engine, catalog: Catalog, size: int, *, enabled: bool) -> None:
        self._engine, self._catalog, self._size, self._enabled = engine, catalog, size, enabled and size > 0
        self._visits: deque[_Visit] = deque(maxlen=_WAITING_PROMPTS)
        self._arrived = asyncio.Event()
        self._recurrences = Recurrences()
        self._seeing = threading.Lock()  # a cancelled study's thread runs on
        self._attempts = Attempts()
        self.tokens = 0

    @property
    def backlog(self) -> int:
        return len(self._visits) + self._attempts.busy

    def notice(self, tokenized: TokenizedPrompt, report: Report) -> None:
        spans = zip(tokenized.origins, tokenized.prompt.spans, report.spans, strict=True)
        missed = [(origin.piece.passage, span.segment) for origin, span, done in spans if done.source == "miss"]
        if self._enabled or missed:
            self._visits.append(_Visit(tokenized, missed))
            self._arrived.set()

    def forget(self, tenant: str) -> None:
        """For when a document goes: the prompts that had its text must not bring it back."""
        kept = (visit for visit in self._visits if visit.tokenized.prompt.scope.tenant != tenant)
        self._visits = deque(kept, maxlen=_WAITING_PROMPTS)
        self._attempts.cancel(tenant)

    async def run(self) -> None:
        """Until it is cancelled. Nobody waits for this work, so a failure is logged and passed over."""
        await self._attempt("", asyncio.to_thread(self._catalog.learned.trim, self._size))
        while True:
            await self._arrived.wait()
            await self._engine.idle()
            if self._visits:
                visit = self._visits.popleft()
                await self._attempt(visit.tokenized.prompt.scope.tenant, self._study(visit))
            else:
                self._arrived.clear()

    async def _attempt(self, tenant: str, work: Coroutine[Any, Any, None]) -> None:
        task = await self._attempts.run(tenant, work)
        if not task.cancelled() and (error := task.exception()):
            log.warning("Learning from a prompt failed", exc_info=error)

    async def _study(self, visit: _Visit) -> None:
        prompt, blender = visit.tokenized.prompt, self._engine.loaded.blender
        if self._enabled:
            await asyncio.to_thread(self._note_uses, visit.tokenized, blender)
        for passage, tokens in visit.missed:
            if await asyncio.to_thread(self._catalog.is_claimed, blender.segment_keys.key(prompt.scope, tokens)):
                await self._rebuild(prompt.scope, tokens)
            elif self._enabled:
                await self._learn(prompt.scope, passage, tokens)
        if not self._enabled:
            return
        for passage in await asyncio.to_thread(self._recurring, visit.tokenized, blender):
            await self._learn(prompt.scope, passage, tuple(blender.model.tokenizer.encode(passage.text).ids))

    def _note_uses(self, tokenized: TokenizedPrompt, blender: Blender) -> None:
        """What was learned as an opening and has now turned up elsewhere, start and all, is a passage like any."""
        keys = [blender.segment_keys.key(tokenized.prompt.scope, span.segment) for span in tokenized.prompt.spans]
        pieces = (origin.piece for origin in tokenized.origins)
        moved = [
            key for key, piece in zip(keys, pieces, strict=True) if piece.passage.opening and piece.offset <= _WRAPPER
        ]
        self._catalog.learned.touch(keys)
        self._catalog.learned.clear_openings(moved)

    def _recurring(self, tokenized: TokenizedPrompt, blender: Blender) -> list[Passage]:
        """It matches anew, because earlier prompts' passages may have been learned since this one came."""
        scope, texts = tokenized.prompt.scope, [layout.text for layout in tokenized.layouts]
        known = matcher_for(self._catalog, blender, scope).find(texts)
        unknown = [
            (index, gap)
            for index, layout in enumerate(tokenized.layouts)
            for run in layout.plain
            for gap in gaps(run, runs_of(known[index]))
        ]
        with self._seeing:
            return self._recurrences.see(learned_space(blender, scope), texts, unknown, self._engine.loaded.prompts.cut)

    async def _rebuild(self, scope: Scope, tokens: tuple[int, ...]) -> None:
        """A stored document's KV that was evicted or damaged. That is not learning, so it is never turned off."""

        def work(blender: Blender, pulse: Pulse) -> None:
            self._catalog.disk.abandon([blender.precompute(scope, tokens, pulse)])  # if its document has gone meanwhile

        await self._when_idle(scope, tokens, work)

    async def _learn(self, scope: Scope, passage: Passage, tokens: tuple[int, ...]) -> None:
        def work(blender: Blender, pulse: Pulse) -> None:
            if (size := blender.segment_keys.shape(len(tokens)).file_bytes) > self._size:
                return
            is_new = blender.store.locate(blender.segment_keys.key(scope, tokens)) == "miss"
            with self._catalog.disk.filling():
                key, space = blender.precompute(scope, tokens, pulse), learned_space(blender, scope)
                self._catalog.learned.add(scope.tenant, space, passage, len(tokens), key, size)
            self.tokens += is_new * len(tokens)
            self._catalog.learned.trim(self._size)

        await self._when_idle(scope, tokens, work)

    async def _when_idle(self, scope: Scope, tokens: tuple[int, ...], work: Callable[[Blender, Pulse], None]) -> None:
        """In a cluster, the object store may have the segment after all. If not, it gets it."""
        disk, key = self._catalog.disk, self._engine.loaded.blender.segment_keys.key(scope, tokens)
        for fetch in (await asyncio.to_thread(disk.fetch, [key])).values():
            if await asyncio.shield(asyncio.wrap_future(fetch)):
                return
        await self._engine.idle()
        await self._engine.run(Priority.LEARN, work)
        await asyncio.to_thread(disk.offer, key)
