"""One engine, with all that it does for requests and in the background. A server has one, and so has each replica."""

import asyncio
import gc
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Protocol, Self

from prometheus_client.core import Metric

from blender.checkpoint.checkpoint import Checkpoint
from blender.method.prefill import Blender
from blender.startup import build_model
from service.answers.answering import Delta, Ending, Query, answer
from service.answers.fetching import Fetched, fetch
from service.engine import Engine, Priority
from service.ingestion.entries import Stored
from service.ingestion.jobs import JobRunner
from service.ingestion.learning.learner import Learner
from service.ingestion.serving import ingest, writer_of
from service.ingestion.stores import keep_tidy, kv_dtype_for, take_up
from service.prompts.builder import TokenizedPrompt
from service.runtime.metrics import Metrics
from service.settings import ServerSettings
from storage.catalog.catalog import Catalog
from storage.db.settings import DEFAULT_MAX_SIZE
from storage.document import Document
from storage.errors import StoreError
from storage.keys import Scope
from storage.kv.segment_store import SegmentStore

log = logging.getLogger(__name__)


class Workers(Protocol):
    """Where the routes send work: to this process's worker, or to a cluster's."""

    def answer(self, tokenized: Sequence[TokenizedPrompt], query: Query) -> AsyncGenerator[Delta | Ending]:
        """Yields the choices' deltas as they come, and then the ending. Closing it stops the work."""

    async def ingest(self, scope: Scope, collection: str, documents: Sequence[Document]) -> list[Stored]:
        """Returns once all of them are durable."""

    async def catch_up(self) -> None:
        """Drops deleted documents' KV from memory. Their tenants' earlier turns go too, as they may hold it."""

    async def measure(self) -> list[Metric]: ...


class Worker:
    """Use it on the event loop."""

    def __init__(self, settings: ServerSettings, engine: Engine, catalog: Catalog) -> None:
        self.settings, self.engine, self.catalog = settings, engine, catalog
        self.jobs = JobRunner(engine, catalog, shared=settings.cluster is not None)
        self._learner = Learner(engine, catalog, settings.max_learned_size, enabled=settings.learn)
        self.metrics = Metrics(settings.model.model, engine, self._learner)
        self._catching_up = asyncio.Lock()

    @classmethod
    def start(cls, settings: ServerSettings, catalog: Catalog) -> Self:
        """The model loads in the background."""
        limits = settings.limits
        engine = Engine(
            lambda: _load(settings, catalog), limits.max_waiting, settings.stall_seconds, limits.max_running
        )
        engine.start()
        return cls(settings, engine, catalog)

    def stop(self) -> None:
        self.engine.stop()
        with suppress(StoreError):
            self.catalog.disk.trim()
        self.catalog.close()

    def background(self) -> list[asyncio.Task[None]]:
        """They run until they are cancelled."""
        work = (self.jobs.run(), self._learner.run(), keep_tidy(self.catalog, self.catch_up))
        return [asyncio.create_task(one) for one in work]

    async def answer(self, tokenized: Sequence[TokenizedPrompt], query: Query) -> AsyncGenerator[Delta | Ending]:
        fetched = Fetched()
        with self.engine.admission(readmitted=True):
            if self.settings.cluster:
                fetched = await fetch(self.engine.loaded.blender, query.prompts, query.blend)
            async with aclosing(answer(self.engine, query)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, Delta):
                        yield piece
                    else:
                        ending = piece
        yield self._settle(tokenized, query, ending, fetched)

    def _settle(self, tokenized: Sequence[TokenizedPrompt], query: Query, ending: Ending, fetched: Fetched) -> Ending:
        """Counts a finished answer, and learns from it."""
        blender, pairs = self.engine.loaded.blender, zip(query.prompts, ending.reports, strict=True)
        ending = replace(ending, reports=[fetched.credit(blender, *pair) for pair in pairs])
        self.metrics.count_answer([len(prompt.tokens) for prompt in query.prompts], ending)
        if query.blend.mode != "full":
            for one, report in zip(tokenized, ending.reports, strict=True):
                self._learner.notice(one, report)
        return ending

    async def ingest(self, scope: Scope, collection: str, documents: Sequence[Document]) -> list[Stored]:
        with self.engine.admission():
            writer = writer_of(self.engine, self.catalog, scope, collection)
            entries = await ingest(self.engine, writer, documents, self.settings.limits.max_precompute_tokens)
        return [Stored(str(entry.document.id), entry.tokens, len(entry.rows)) for entry in entries]

    async def catch_up(self) -> None:
        await asyncio.shield(self._catch_up())  # the catalog tells of each delete only once

    async def _catch_up(self) -> None:
        async with self._catching_up:
            tenants = await asyncio.to_thread(self.catalog.deletions.news)
            try:
                await asyncio.to_thread(self.catalog.disk.review)
            finally:
                for tenant in tenants:
                    await self._forget(tenant)

    async def _forget(self, tenant: str) -> None:
        def work(blender: Blender, _: object) -> None:
            blender.store.drop_removed()
            self.engine.loaded.scheduler.forget(tenant)

        self._learner.forget(tenant)
        await self.engine.run(Priority.QUERY, work)

    async def measure(self) -> list[Metric]:
        return await asyncio.to_thread(self.metrics.families)


def _load(settings: ServerSettings, catalog: Catalog) -> Blender:
    model, profile = build_model(Checkpoint.load(settings.model.model), settings.model)
    kv_dtype, max_size = kv_dtype_for(catalog, settings.model.kv_dtype), settings.max_store_size
    if max_size is None and (last := catalog.settings().max_size) is not None:
        max_size = max(last, DEFAULT_MAX_SIZE)  # leaving the option out must not evict what a batch has computed
    take_up(catalog, kv_dtype, max_size)
    on_gpu = settings.gpu_cache_size if model.kernels.device.type == "cuda" else None
    store = SegmentStore(catalog.disk, settings.memory_cache_size, on_gpu)
    gc.collect()
    gc.freeze()  # or each full collection goes through all that torch and transformers hold, in some request's time
    blender = Blender(model, profile, store, kv_dtype, settings.memory)
    log.info(
        "The pool has %s blocks in %s bytes, for up to %s tokens a request.",
        blender.pool.blocks,
        f"{blender.pool.nbytes:,}",
        blender.longest,
    )
    return blender
