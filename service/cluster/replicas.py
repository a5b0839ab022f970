"""The replica that received a request hands its work to the one that suits it, which may be itself."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from prometheus_client.core import Metric
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from service.answers.answering import Delta, Ending, Query
from service.answers.fetching import segment_tokens
from service.cluster.routing import Route
from service.errors import RequestError
from service.ingestion.estimate import Ingested
from service.prompts.builder import TokenizedPrompt
from service.runtime import logs
from service.runtime.audits import AuditList
from service.runtime.metrics import merge
from service.runtime.responses import StoredResponse
from service.runtime.worker import Worker
from service.settings import RoutingSettings
from storage.cluster.copies import any_due, holders
from storage.document import Document
from storage.keys import Scope

_CHOICES = 2  # replicas that are asked in order, before the least busy one must take the work
_FAILURES = 3
_BROADCAST_SECONDS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answering:
    tokenized: Sequence[TokenizedPrompt]
    query: Query
    age: float
    """Machines share no clock, so a query's arrival travels as the seconds since."""


@dataclass(frozen=True)
class Ingesting:
    scope: Scope
    collection: str
    documents: Sequence[Document]
    tables: Collection[str]
    kv: bool


@dataclass(frozen=True)
class Declined:
    replica: str


Doing = Callable[[Answering | Ingesting, str | None, Route | None], AsyncGenerator[Any]]


class Replicas:
    def __init__(
        self, handle: DeploymentHandle[Any], worker: Worker, settings: RoutingSettings, name: str, work: Doing
    ) -> None:
        """`name` and `work` are this replica's own."""
        self._all, self._one = handle, handle.options(method_name="work", stream=True)
        self._worker, self._by_segments = worker, settings.routing == "segments"
        self._name, self._work = name, work

    async def answer(self, tokenized: Sequence[TokenizedPrompt], query: Query) -> AsyncGenerator[Delta | Ending]:
        route = await asyncio.to_thread(self._route, query) if self._by_segments else Route({}, uuid.uuid4().hex)
        async with aclosing(
            self._send(Answering(tokenized, query, time.perf_counter() - query.arrived), route)
        ) as pieces:
            async for piece in pieces:
                yield piece

    def _route(self, query: Query) -> Route:
        tokens = segment_tokens(self._worker.engine.info.segment_keys, query.prompts)
        with self._worker.catalog.database.transaction() as connection:
            held = {
                replica: sum(map(tokens.__getitem__, keys)) for replica, keys in holders(connection, tokens).items()
            }
        return Route(held, f"{next(iter(tokens), '')} {query.conversation}")

    async def ingest(
        self, scope: Scope, collection: str, documents: Sequence[Document], tables: Collection[str], *, kv: bool
    ) -> Ingested:
        """A document's new text goes where its last one went, and so meets the segments that have not changed."""
        route = Route({}, (documents[0].id or documents[0].text) if self._by_segments else uuid.uuid4().hex)
        work = Ingesting(scope, collection, documents, tables, kv)
        answers: list[Ingested] = [one async for one in self._send(work, route)]
        if await asyncio.to_thread(self._left_stale_copies):
            await self.catch_up()
        return answers[0]

    def _left_stale_copies(self) -> bool:
        with self._worker.catalog.database.transaction() as connection:
            return any_due(connection)

    async def catch_up(self) -> None:
        """One that does not hear of it finds out from the catalog by itself."""
        await self._broadcast("catch_up")

    async def measure(self) -> list[Metric]:
        return merge(dict(await self._broadcast("measure")) or {self._name: await self._worker.measure()})

    async def list_audits(self, scope: Scope) -> AuditList:
        parts = await self._broadcast("list_audits", scope)
        return AuditList.merged(parts or [await self._worker.list_audits(scope)])

    async def recall(self, tenant: str, identities: Sequence[str]) -> dict[str, StoredResponse]:
        """Each is with the replica that received its request."""
        found = await self._worker.recall(tenant, identities)
        if others := [identity for identity in identities if identity not in found]:
            for more in await self._broadcast("recall", tenant, others):
                found |= more
        return found

    async def drop_responses(self, tenant: str, identities: Sequence[str]) -> None:
        await self._worker.drop_responses(tenant, identities)
        if not await self._broadcast("drop_responses", tenant, identities):
            raise RequestError("Not all replicas answered. Try again.", status=503, code="replica_failed")

    async def drop_prefix(self, key: str) -> None:
        if not await self._broadcast("drop_prefix", key):
            raise RequestError("Not all replicas answered. Try again.", status=503, code="replica_failed")

    async def _send(self, work: Answering | Ingesting, route: Route) -> AsyncGenerator[Any]:
        """If a replica dies before it has sent anything, another gets the work."""
        failures, begun = 0, False
        while True:
            spilled = len(route.declined) >= _CHOICES
            try:
                async with aclosing(self._hand_over(work, None if spilled else route)) as pieces:
                    async for piece in pieces:
                        if isinstance(piece, RequestError):
                            raise piece
                        if isinstance(piece, Declined):
                            route = replace(route, declined=[*route.declined, piece.replica])
                        else:
                            begun = True
                            yield piece
                if begun:
                    return
            except (RayError, RayServeException) as error:
                log.warning("A replica failed: %s", type(error).__name__)
                if begun or (failures := failures + 1) == _FAILURES:
                    raise RequestError("The replica failed. Try again.", status=503, code="replica_failed") from error

    async def _hand_over(self, work: Answering | Ingesting, route: Route | None) -> AsyncGenerator[Any]:
        """Its own work must not go through Ray, which now and then loses an item that an actor streams to itself."""
        request_id = logs.request_id.get()
        async with self._one.choose_replica(route=route) as chosen:
            if chosen.replica_id != self._name:
                sent: Any = self._one.dispatch(chosen, work, request_id, route)
                try:
                    async for piece in sent:
                        yield piece
                except (GeneratorExit, asyncio.CancelledError):
                    sent.cancel()
                    raise
                return
        async with aclosing(self._work(work, request_id, route)) as pieces:
            async for piece in pieces:
                yield piece

    async def _broadcast(self, method: str, *arguments: object) -> list[Any]:
        """A replica that is down is left out. If one is slow, there are no results."""
        try:
            results = await self._all.broadcast(method, *arguments).results_async(
                timeout_s=_BROADCAST_SECONDS, return_exceptions=True
            )
        except (TimeoutError, RayServeException):
            log.warning("Not all replicas answered within %s s.", _BROADCAST_SECONDS)
            return []
        return [result for result in results if not isinstance(result, BaseException)]
