"""Goes over answered prompts in the background, and precomputes what they lacked."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from blender.engine.runtime import ModelInfo
from blender.kvcache.segment_keys import SegmentKeys
from blender.method.report import Report
from service.admission import Admission
from service.ingestion.attempts import Attempts
from service.ingestion.learning.recurrence import Recurrences
from service.ingestion.serving import Ingestor
from service.prompts.builder import TokenizedPrompt
from service.prompts.matching import Matcher
from service.prompts.messages import gaps, runs_of
from storage.catalog.catalog import Catalog
from storage.document import Passage
from storage.errors import StoreFullError
from storage.keys import Scope, place_of
from storage.kv.ledger import Owner
from storage.search.bounds import parse_bounds

_WAITING_PROMPTS = 128
_PATIENCE_SECONDS = 2  # for a pause in the queries, before each prompt
_WRAPPER = 32  # characters at a learned passage's start that may be a client's markup

log = logging.getLogger(__name__)


def learned_space(keys: SegmentKeys, scope: Scope) -> int:
    """Learned text is found only where its KV can be used: in one scope, on one model."""
    return place_of("learned", keys.key(scope, ()), "")


def matcher_for(catalog: Catalog, model: ModelInfo, scope: Scope, collections: Collection[str] = ()) -> Matcher:
    spaces = (place_of(scope.tenant), learned_space(model.segment_keys, scope))
    anchored = partial(catalog.passages.anchored, spaces, bounds=parse_bounds(scope.bounds))
    return Matcher(anchored, model.tokenizer.count, collections, scope.salt)


@dataclass(frozen=True)
class _Visit:
    """An answered prompt that waits to be learned from."""

    tokenized: TokenizedPrompt
    missed: list[tuple[Passage, tuple[int, ...]]]
    deletions: int
    """How many its tenant had had."""

    def scope_of(self, passage: Passage) -> Scope:
        scope = self.tokenized.prompt.scope
        return scope.shared if passage.is_stored else scope


class Learner:
    """Use it on the event loop."""

    def __init__(self, ingestor: Ingestor, queries: Admission, size: int, *, enabled: bool) -> None:
        """`size` is the cap on all learned KV."""
        self._ingestor = ingestor
        self._engine = ingestor.engine
        self._catalog = ingestor.catalog
        self._write = ingestor.write
        self._queries = queries
        self._size = size
        self._enabled = enabled and size > 0
        self._visits: deque[_Visit] = deque(maxlen=_WAITING_PROMPTS)
        self._arrived = asyncio.Event()
        self._recurrences = Recurrences()
        self._seeing = threading.Lock()  # a cancelled study's thread runs on
        self._attempts = Attempts()
        self.tokens = 0

    @property
    def backlog(self) -> int:
        return len(self._visits) + self._attempts.running

    @property
    def _keys(self) -> SegmentKeys:
        return self._engine.info.segment_keys

    def notice(self, tokenized: TokenizedPrompt, report: Report, deletions: int) -> None:
        """`deletions` is how many its tenant had had when it arrived. A later one may have been of its text."""
        if deletions != self._catalog.deletions.known(tokenized.prompt.scope.tenant):
            return
        spans = zip(tokenized.origins, tokenized.prompt.spans, report.spans, strict=True)
        missed = [
            (origin.piece.passage, span.segment)
            for origin, span, done in spans
            if done.source == "miss" and span.positions.stop > tokenized.recalled
        ]
        if self._enabled:
            self._visits.append(_Visit(tokenized, missed, deletions))
            self._arrived.set()

    async def forget(self, tenant: str) -> None:
        """For when a document goes: the prompts that had its text must not bring it back."""
        kept = (visit for visit in self._visits if visit.tokenized.prompt.scope.tenant != tenant)
        self._visits = deque(kept, maxlen=_WAITING_PROMPTS)
        self._attempts.cancel(tenant)
        await asyncio.to_thread(self._forget_seen, tenant)

    def _forget_seen(self, tenant: str) -> None:
        with self._seeing:
            self._recurrences.forget(tenant)

    async def run(self) -> None:
        """Until it is cancelled. Nobody waits for this work, so a failure is logged and passed over."""
        await self._attempt("", self._write(self._catalog.learned.trim, self._size))
        while True:
            await self._arrived.wait()
            await self._queries.quiet(_PATIENCE_SECONDS)
            if self._visits:
                visit = self._visits.popleft()
                await self._attempt(visit.tokenized.prompt.scope.tenant, self._study(visit))
            else:
                self._arrived.clear()

    async def _attempt(self, tenant: str, work: Coroutine[Any, Any, None]) -> None:
        task = await self._attempts.run(tenant, work)
        if not task.cancelled() and task.exception():
            log.warning("Learning from a prompt failed", exc_info=task.exception())

    async def _study(self, visit: _Visit) -> None:
        """Learns the segments that missed, then passages that came in another form, then text that has recurred."""
        model = self._engine.info
        await self._write(self._note_uses, visit.tokenized)
        for passage, tokens in visit.missed:
            key = model.segment_keys.key(visit.scope_of(passage), tokens)
            if not await self._write(self._catalog.is_claimed, key):  # `Demand` computes a stored document's
                await self._learn(visit, passage, tokens)
        for origin, span in zip(visit.tokenized.origins, visit.tokenized.prompt.spans, strict=True):
            if origin.sent and span.positions.stop > visit.tokenized.recalled:
                await self._learn(visit, origin.piece.as_sent().passage, origin.sent)
        for passage in await self._write(self._recurring, visit.tokenized):
            await self._learn(visit, passage, tuple(model.tokenizer.encode(passage.text).ids))

    def _note_uses(self, tokenized: TokenizedPrompt) -> None:
        """What was learned as a preamble and has now turned up elsewhere, start and all, is a passage like any."""
        keys = [self._keys.key(tokenized.prompt.scope_of(span), span.segment) for span in tokenized.prompt.spans]
        pieces = (origin.piece for origin in tokenized.origins)
        moved = [
            key for key, piece in zip(keys, pieces, strict=True) if piece.passage.opening and piece.offset <= _WRAPPER
        ]
        self._catalog.learned.touch(keys)
        self._catalog.learned.clear_openings(moved)

    def _recurring(self, tokenized: TokenizedPrompt) -> list[Passage]:
        """It matches anew, because earlier prompts' passages may have been learned since this one came."""
        scope, texts = tokenized.prompt.scope, [layout.text for layout in tokenized.layouts]
        known = matcher_for(self._catalog, self._engine.info, scope).find(texts)
        unknown = [
            (index, gap)
            for index, layout in enumerate(tokenized.layouts)
            for run in layout.plain
            for gap in gaps(run, runs_of(known[index]))
        ]
        with self._seeing:
            return self._recurrences.see(
                (scope.tenant, learned_space(self._keys, scope)),
                texts,
                unknown,
                self._engine.prompts.cut,
                self._engine.info.tokenizer.count,
            )

    async def _learn(self, visit: _Visit, passage: Passage, tokens: tuple[int, ...]) -> None:
        scope = visit.scope_of(passage)
        owner = Owner(place_of(scope.tenant), expendable=True)
        space = learned_space(self._keys, scope)
        key = self._keys.key(scope, tokens)
        size = self._keys.shape(len(tokens)).file_bytes

        def enter(is_new: bool) -> None:
            self._catalog.learned.add(scope.tenant, space, passage, len(tokens), key, size, visit.deletions)
            if is_new:
                self.tokens += len(tokens)
            self._catalog.learned.trim(self._size)

        if size <= self._size and await self._write(self._catalog.disk.has_room, size, owner):
            with suppress(StoreFullError):
                await self._ingestor.fill_learned(key, tokens, owner, enter)
