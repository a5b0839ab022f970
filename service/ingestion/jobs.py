"""Works through the jobs in the catalog, a document at a time, and tenants in turn."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress

from blender.errors import EngineStoppedError
from service.ingestion.attempts import Attempts
from service.ingestion.demand import Demand
from service.ingestion.entries import distinct
from service.ingestion.serving import Ingestor
from storage.catalog.jobs import Job, Step
from storage.document import Document
from storage.errors import StoreError, UnreachableError, UserError
from storage.keys import Scope

_RETRY_SECONDS = 5
_POLL_SECONDS = 2
_MOST_ATTEMPTS, _WITHOUT_PROGRESS = 30, 10  # one that computes nothing new counts as so many

log = logging.getLogger(__name__)


class JobRunner:
    """Use it on the event loop."""

    def __init__(self, ingestor: Ingestor, demand: Demand, *, shared: bool) -> None:
        """If the catalog is `shared`, it also takes up the jobs that other replicas were given."""
        self._ingestor, self._catalog, self._write = ingestor, ingestor.catalog, ingestor.write
        self._demand = demand
        self._poll_seconds = _POLL_SECONDS if shared else None
        self._submitted = asyncio.Event()
        self._attempts = Attempts()
        self._outlived: tuple[int, int] | None = None
        self.failed_documents = 0

    async def submit(
        self, scope: Scope, collection: str, documents: Sequence[Document], tables: Collection[str], *, kv: bool
    ) -> tuple[Job, int]:
        """Returns once the texts are durable and can be found by keyword, with how many rows `tables` have lost."""
        writer = self._ingestor.collection(scope, collection)
        _, named = await self._write(distinct, documents)
        with self._ingestor.vectorizer.giving_way():
            entries = await self._ingestor.cut(writer, named)
            job, change = await self._write(writer.put_with_job, entries, tables, kv=kv)
        self._submitted.set()
        return job, change.removed

    async def submit_stored(self, scope: Scope, collection: str, ids: Sequence[str]) -> Job:
        job = await self._write(self._catalog.add_job, scope, collection, ids)
        self._submitted.set()
        return job

    async def cancel(self, tenant: str, name: str) -> None:
        await self._write(self._catalog.cancel_job, tenant, name)
        self._attempts.cancel((tenant, name))

    async def run(self) -> None:
        """Until it is cancelled."""
        await self._ingestor.engine.until_loaded()
        while True:
            self._submitted.clear()
            try:
                step = await self._write(self._catalog.jobs.start_step)
                await (self._take(step) if step else self._wait())
            except EngineStoppedError:  # the next server takes the step up
                return
            except StoreError as error:
                log.warning("Jobs are held up. %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._poll_seconds):
                await self._submitted.wait()

    async def _take(self, step: Step) -> None:
        """An attempt is counted beforehand, and the count is cleared by any orderly end."""
        if step.attempts >= _MOST_ATTEMPTS and self._outlived != (step.number, step.position):
            log.error("A job's document has taken the server down", extra={"fields": {"job": step.job}})
            message = "The server kept dying while it worked on this document. It may need more memory."
            await self._write(self._catalog.jobs.finish_step, step, message)
            self.failed_documents += 1
            return
        count, idle = self._catalog.jobs.set_attempts, True

        async def progressed(_: int) -> None:
            nonlocal idle
            if idle:
                await self._write(count, step, step.attempts + 1)
            idle = False
            await self._demand.met()

        async def work() -> None:
            if await self._write(self._catalog.jobs.is_wanted, step):  # an earlier cancel found no attempt to stop
                await self._demand.met()
                following = () if self._poll_seconds else step.following  # other replicas take those
                await self._ingestor.take_step(writer, step.document, following, progressed)

        writer, self._outlived = self._ingestor.collection(step.scope, step.collection), (step.number, step.position)
        await self._write(count, step, step.attempts + _WITHOUT_PROGRESS)
        try:
            task = await self._attempts.run((step.scope.tenant, step.job), work())
        except asyncio.CancelledError:
            with suppress(StoreError):
                await self._write(count, step, 0)
            raise
        if not task.cancelled():
            if isinstance(error := task.exception(), UnreachableError | EngineStoppedError):
                await self._write(count, step, 0)
                raise error
            if error and not isinstance(error, UserError):
                log.error("A job's document failed", exc_info=error, extra={"fields": {"job": step.job}})
                error = UserError("The server failed on this document. Its log has the cause.")
            await self._write(self._catalog.jobs.finish_step, step, str(error) if error else None)
            self.failed_documents += error is not None
