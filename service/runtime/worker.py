"""One engine, with all that it does for requests and in the background. A server has one, and so has each replica."""

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, aclosing, suppress
from dataclasses import replace
from typing import Protocol, Self, TypeVar

from prometheus_client.core import Metric

from blender.engine.runtime import Runtime
from blender.engine.thread import Engine
from blender.kernels.choice import choose_device
from blender.method.meaning import Meaning, load_record_model
from blender.models.reranker import Reranker
from service.admission import Admission
from service.answers.answering import Delta, Ending, Query, answer
from service.answers.fetching import Fetched, fetch
from service.engine import EngineClient
from service.errors import RequestError
from service.ingestion.demand import Demand
from service.ingestion.estimate import Ingested
from service.ingestion.jobs import JobRunner
from service.ingestion.learning.learner import Learner
from service.ingestion.learning.prefix_saver import PrefixSaver
from service.ingestion.serving import Ingestor
from service.ingestion.uploads import SCRATCH
from service.prompts.builder import TokenizedPrompt
from service.runtime.audits import AuditList, Audits
from service.runtime.loading import load_runtime
from service.runtime.metrics import Metrics, StoreGauges
from service.runtime.responses import RecentResponses, StoredResponse, outdated
from service.runtime.tuning import Tuner
from service.search.embeddings import load_embeddings
from service.search.searcher import Searcher
from service.settings import ServerSettings
from storage.catalog.catalog import Catalog
from storage.db.database import POLL_SECONDS
from storage.document import Document
from storage.errors import StoreError
from storage.keys import Scope
from storage.scratch import clear_scratch
from storage.search.indexing import MOST_A_TURN

T = TypeVar("T")

LAST_WORD_SECONDS = 2
"""After the drain time, for sending the errors."""
_TIDY_SECONDS = 2
_REFRESH_SECONDS = 30
# The engine gives up the GIL in every kernel. At Python's 5 ms, one thread that indexes text would all but stop it.
_SWITCH_SECONDS = 0.0001

log = logging.getLogger(__name__)


class Workers(Protocol):
    """Where the routes send work: to this process's worker, or to a cluster's."""

    def answer(self, tokenized: Sequence[TokenizedPrompt], query: Query) -> AsyncGenerator[Delta | Ending]:
        """Yields the choices' deltas as they come, and then the ending. Closing it stops the work."""

    async def ingest(
        self, scope: Scope, collection: str, documents: Sequence[Document], tables: Collection[str], *, kv: bool
    ) -> Ingested:
        """Returns once all of them are durable. `tables` are as in `Catalog.put_with_tables`."""

    async def catch_up(self) -> None:
        """Drops deleted documents' KV and responses from memory. Their tenants' earlier turns go too."""

    async def measure(self) -> list[Metric]: ...

    async def list_audits(self, scope: Scope) -> AuditList: ...

    async def recall(self, tenant: str, identities: Sequence[str]) -> dict[str, StoredResponse]:
        """Those of the tenant's responses and items that are still kept. A route must use `read_responses`."""

    async def drop_responses(self, tenant: str, identities: Sequence[str]) -> None: ...

    async def drop_prefix(self, key: str) -> None:
        """Forgets the saved prefixes that begin with this file, and those that were about to be saved."""


class Worker:
    """Use it on the event loop."""

    def __init__(self, settings: ServerSettings, engine: Engine, catalog: Catalog) -> None:
        self.settings = settings
        self.engine = EngineClient(engine, settings.stall_seconds)
        self.catalog = catalog

        def queries_served() -> int:
            if not self.engine.loaded:
                return 1
            return engine.running + 1 if engine.has_room else engine.running

        self._queries = Admission(settings.limits.max_waiting, settings.tenants, served=queries_served)
        self._writes = Admission(settings.limits.max_waiting, settings.tenants, served=lambda: 1)
        self.ingestor = Ingestor(self.engine, catalog)
        self.demand = Demand(self.ingestor)
        self.jobs = JobRunner(self.ingestor, self.demand, shared=settings.cluster is not None)
        self._saver = PrefixSaver(engine, catalog, settings.max_learned_size if settings.learn else 0)
        self._learner = Learner(self.ingestor, self._queries, settings.max_learned_size, enabled=settings.learn)
        self.metrics = Metrics(
            model=settings.model.model,
            engine=self.engine,
            admitted=lambda: self.admitted,
            learner=self._learner,
            saver=self._saver,
            demand=self.demand,
            store=StoreGauges(catalog, self.jobs, self.ingestor.vectorizer),
        )
        self.responses = RecentResponses()
        self.reranker: Reranker | None = None
        self.meaning: Meaning | None = None
        self.tuner = Tuner(settings, self.engine, catalog)
        self._audits = Audits(settings.audit_share, lambda: engine.profile.kl_budget, self.metrics)
        engine.expects_requests = lambda: self._queries.admitted > 0
        self._catching_up = asyncio.Lock()

    @classmethod
    def start(cls, settings: ServerSettings, catalog: Catalog) -> Self:
        """The model loads in the background."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        clear_scratch(SCRATCH)
        catalog.cleared_at_once = MOST_A_TURN
        made: Future[Self] = Future()

        def load() -> Runtime:
            runtime = load_runtime(settings, catalog)
            embeddings = load_embeddings(settings.embedding_model, settings.model.device, catalog)
            made.result().ingestor.vectorizer.model = embeddings
            if settings.rerank_model != "none":
                made.result().reranker = Reranker(settings.rerank_model, choose_device(settings.model.device))
            record_model = load_record_model(settings.record_model, settings.model.device)
            if record_model:
                made.result().meaning = Meaning(record_model, made.result().engine.run_now)
            return runtime

        made.set_result(cls(settings, Engine(load, settings.scheduler), catalog))
        return made.result()

    @property
    def searcher(self) -> Searcher:
        self.engine.check_loaded()
        return Searcher(self.catalog, self.ingestor.vectorizer.model, self.engine.run_now, self.reranker)

    def drain(self) -> None:
        """Answers that outlast the drain time end with an error, and not with a connection that is just cut."""
        message = "The server stopped before this answer had ended (--drain-seconds)."
        error = RequestError(message, status=503, code="server_stopping")
        asyncio.get_running_loop().call_later(self.settings.drain_seconds, self.engine.thread.fail_requests, error)

    def stop(self) -> None:
        self._saver.finish()
        self.engine.thread.stop()
        with suppress(StoreError):
            self.catalog.disk.trim()
        self.catalog.close()

    @property
    def admitted(self) -> int:
        return self._queries.admitted + self._writes.admitted

    def background(self) -> list[asyncio.Task[None]]:
        """They run until they are cancelled."""
        loops = (
            self.jobs.run(),
            self._learner.run(),
            self._keep_tidy(),
            self._keep_rates_fresh(),
            self._keep_vectors(),
            self.tuner.run(),
            self.demand.run(),
            self._keep_clearing(),
        )
        return [asyncio.create_task(loop) for loop in loops]

    async def _keep_vectors(self) -> None:
        await self.engine.until_loaded()
        await self.ingestor.vectorizer.run()

    async def _keep_tidy(self) -> None:
        """Other processes see which segments this one reads, and it sees whose documents they delete."""
        failure = None
        await self.engine.until_loaded()
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            try:
                await self.catch_up()
                await self.ingestor.write(self.catalog.tidy)
                failure = None
            except StoreError as error:
                if str(error) != failure:
                    failure = str(error)
                    log.warning("%s", failure)

    async def _keep_clearing(self) -> None:
        """A delete does not wait for a large document's index entries to go."""
        while True:
            with suppress(StoreError):  # `_keep_tidy` reports it
                while await self.ingestor.write(self.catalog.clear_more):
                    await asyncio.sleep(2 * POLL_SECONDS)
            await asyncio.sleep(_TIDY_SECONDS)

    async def _keep_rates_fresh(self) -> None:
        await self.engine.until_loaded()
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            if not self.admitted:
                await self.ingestor.write(self.engine.thread.refresh_rates)

    def admit(self, tenant: str, *, writing: bool = False) -> AbstractContextManager[None]:
        """A request's place, for as long as it works or waits. Raises RequestError if too many are waiting."""
        admission = self._writes if writing else self._queries
        return admission.place(tenant)

    async def read(self, tenant: str, work: Callable[[], T]) -> T:
        """Admits a query, and does this part of it off the event loop."""
        with self.admit(tenant):
            return await asyncio.to_thread(work)

    async def write(self, tenant: str, work: Callable[[], T]) -> T:
        """The same for work that may wait for the store's lock."""
        with self.admit(tenant, writing=True):
            self.engine.check_loaded()
            return await self.ingestor.write(work)

    async def answer(
        self, tokenized: Sequence[TokenizedPrompt], query: Query, *, admitted: bool = True
    ) -> AsyncGenerator[Delta | Ending]:
        """A query that was `admitted` for the building of its prompts is not refused now."""
        tenant = query.prompts[0].scope.tenant
        deletions = self.catalog.deletions.known(tenant)
        fetched = Fetched()
        with ExitStack() as place:
            place.enter_context(self._queries.place(tenant, checked=admitted))
            query, audit = self._audits.apply(query)
            if self.catalog.remote:
                fetched = await fetch(self.engine, self.catalog.remote, query.prompts, query.blend)
            timeout = self.settings.send_timeout_seconds
            async with aclosing(answer(self.engine, query, timeout, place.close, audit)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, Delta):
                        if piece.prompt_size and query.may_be_learned:  # a client may leave before the end
                            self._saver.notice(tokenized, query.deletions)
                        yield piece
                    else:
                        ending = piece
        ending = self._count(query, ending, fetched)
        if query.blend.mode != "full":
            for one, report in zip(tokenized, ending.reports, strict=True):
                for origin, span, done in zip(one.origins, one.prompt.spans, report.spans, strict=True):
                    segment = (origin.piece.passage.text, span.segment)
                    self.demand.notice(one.prompt.scope_of(span), [segment], missed=done.source == "miss")
                if query.may_be_learned:
                    self._learner.notice(one, report, deletions)
        yield ending

    def _count(self, query: Query, ending: Ending, fetched: Fetched) -> Ending:
        """Adds to the reports what came from the object store, and counts the answer in the metrics."""
        keys = self.engine.info.segment_keys
        pairs = zip(query.prompts, ending.reports, strict=True)
        ending = replace(ending, reports=[fetched.credit(keys, prompt, report) for prompt, report in pairs])
        self.metrics.count_answer([len(prompt.tokens) for prompt in query.prompts], ending)
        return ending

    async def ingest(
        self, scope: Scope, collection: str, documents: Sequence[Document], tables: Collection[str], *, kv: bool
    ) -> Ingested:
        with self.admit(scope.tenant, writing=True):
            writer = self.ingestor.collection(scope, collection)
            max_tokens = self.settings.limits.max_precompute_tokens
            return await self.ingestor.ingest(writer, documents, tables, max_tokens, kv=kv)

    async def catch_up(self) -> None:
        await asyncio.shield(self._catch_up())  # the catalog tells of each delete only once

    async def _catch_up(self) -> None:
        async with self._catching_up:
            tenants = await asyncio.to_thread(self.catalog.deletions.news)
            try:
                if self.catalog.remote:
                    await self.ingestor.write(self.catalog.remote.review)
            finally:
                for tenant in tenants:
                    self.demand.forget(tenant)
                    await self._learner.forget(tenant)
                    self._saver.forget(tenant)
                    await asyncio.wrap_future(self.engine.thread.forget(tenant))
                if tenants:
                    await asyncio.to_thread(self.engine.thread.drop_removed_segments)
            for tenant, stored in self.responses.take_for_review(self.catalog.deletions).items():
                self.responses.drop(tenant, await asyncio.to_thread(outdated, self.catalog.deletions, tenant, stored))

    async def measure(self) -> list[Metric]:
        return await self.metrics.families()

    async def list_audits(self, scope: Scope) -> AuditList:
        return self._audits.of(scope)

    async def recall(self, tenant: str, identities: Sequence[str]) -> dict[str, StoredResponse]:
        return self.responses.recall(tenant, identities)

    async def drop_responses(self, tenant: str, identities: Sequence[str]) -> None:
        self.responses.drop(tenant, identities)

    async def drop_prefix(self, key: str) -> None:
        await self.ingestor.write(self._saver.drop, key)
