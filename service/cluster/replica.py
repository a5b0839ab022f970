"""A Ray Serve replica: a whole server, which also takes work from the others."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from prometheus_client.core import Metric
from ray import serve
from starlette.types import ASGIApp

from service.answers.answering import Delta, Ending
from service.cluster.replicas import Answering, Declined, Ingesting, Replicas
from service.cluster.routing import Route
from service.errors import RequestError
from service.http.app import create_app
from service.http.middleware.failures import as_refusal
from service.http.state import AppState
from service.ingestion.estimate import Ingested
from service.runtime import logs
from service.runtime.audits import AuditList
from service.runtime.responses import StoredResponse
from service.runtime.worker import Worker
from service.settings import RoutingSettings, ServerSettings
from storage.allocator import keep_freed_memory
from storage.cluster.address import ClusterAddress
from storage.cluster.catalog import SharedCatalog
from storage.keys import Scope


class Replica:
    def __init__(self, settings: ServerSettings, cluster: ClusterAddress, routing: RoutingSettings) -> None:
        """Returns once the model has loaded. Until then Ray sends it nothing."""
        keep_freed_memory()
        logs.configure(settings.log_format)
        context = serve.get_replica_context()
        self._name, self._spill_at = context.replica_id.unique_id, routing.spill_at
        self._worker = Worker.start(settings, SharedCatalog(cluster, settings.store, self._name))
        self._worker.engine.thread.startup.result()
        handle = serve.get_deployment_handle(context.deployment, context.app_name)
        self._replicas = Replicas(handle, self._worker, routing, self._name, self.work)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return create_app(AppState(self._worker, self._replicas))

    async def work(
        self, work: Answering | Ingesting, request_id: str | None, route: Route | None
    ) -> AsyncGenerator[Delta | Ending | Ingested | Declined | RequestError]:
        """A refusal is sent as a value, because Ray would log a raised one's message, which can name a document."""
        worker = self._worker
        if route and worker.admitted >= self._spill_at:
            yield Declined(self._name)
            return
        logs.request_id.set(request_id)
        try:
            if isinstance(work, Ingesting):
                yield await worker.ingest(work.scope, work.collection, work.documents, work.tables, kv=work.kv)
                return
            query = replace(work.query, arrived=time.perf_counter() - work.age)
            async with aclosing(worker.answer(work.tokenized, query, admitted=False)) as pieces:
                async for piece in pieces:
                    yield piece
        except Exception as error:
            yield as_refusal(error)

    async def catch_up(self) -> None:
        await self._worker.catch_up()

    async def drain(self) -> None:
        self._worker.drain()

    async def measure(self) -> tuple[str, list[Metric]]:
        return self._name, await self._worker.measure()

    async def list_audits(self, scope: Scope) -> AuditList:
        return await self._worker.list_audits(scope)

    async def recall(self, tenant: str, identities: Sequence[str]) -> dict[str, StoredResponse]:
        return await self._worker.recall(tenant, identities)

    async def drop_responses(self, tenant: str, identities: Sequence[str]) -> None:
        await self._worker.drop_responses(tenant, identities)

    async def drop_prefix(self, key: str) -> None:
        await self._worker.drop_prefix(key)

    def check_health(self) -> None:
        if not self._worker.engine.healthy:
            raise RuntimeError("The engine has died or stalled.")

    def __del__(self) -> None:
        """Ray calls it once the replica has drained."""
        if hasattr(self, "_replicas"):
            self._worker.stop()
