"""Works through the jobs in the catalog, a document at a time."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from service.engine import Engine, Priority
from service.ingestion.attempts import Attempts
from service.ingestion.entries import distinct
from service.ingestion.serving import complete, writer_of
from storage.catalog.catalog import Catalog
from storage.catalog.jobs import Job, Step
from storage.document import Document
from storage.errors import StoreError, UnreachableError, UserError
from storage.keys import Scope

_RETRY_SECONDS = 5
_POLL_SECONDS = 2

log = logging.getLogger(__name__)


class JobRunner:
    """Use it on the event loop."""

    def __init__(self, engine: Engine, catalog: Catalog, *, shared: bool) -> None:
        """If the catalog is `shared`, it also takes up the jobs that other replicas were given."""
        self._engine, self._catalog, self._poll_seconds = engine, catalog, _POLL_SECONDS if shared else None
        self._submitted = asyncio.Event()
        self._attempts = Attempts()

    async def submit(self, scope: Scope, collection: str, documents: Sequence[Document]) -> Job:
        """Returns once the texts are durable."""
        self._engine.check_loaded()
        _, named = await asyncio.to_thread(distinct, documents)
        job = await asyncio.to_thread(self._catalog.put_texts, scope, collection, named)
        self._submitted.set()
        return job

    async def cancel(self, tenant: str, name: str) -> None:
        await asyncio.to_thread(self._catalog.jobs.cancel, tenant, name)
        self._attempts.cancel((tenant, name))

    async def run(self) -> None:
        """Until it is cancelled."""
        await self._engine.run(Priority.JOB, lambda *_: None)  # the model has loaded
        while True:
            self._submitted.clear()
            try:
                step = await asyncio.to_thread(self._catalog.jobs.start_step)
                await (self._take(step) if step else self._wait())
            except StoreError as error:
                log.warning("Jobs are held up. %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._poll_seconds):
                await self._submitted.wait()

    async def _take(self, step: Step) -> None:
        writer = writer_of(self._engine, self._catalog, step.scope, step.collection)
        task = await self._attempts.run((step.scope.tenant, step.job), complete(self._engine, writer, step.document))
        if not task.cancelled():
            if isinstance(error := task.exception(), UnreachableError):
                raise error
            if error and not isinstance(error, UserError):
                log.error("A job's document failed", exc_info=error, extra={"fields": {"job": step.job}})
                error = UserError("The server failed on this document. Its log has the cause.")
            await asyncio.to_thread(self._catalog.jobs.finish_step, step, str(error) if error else None)
