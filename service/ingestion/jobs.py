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
_MOST_ATTEMPTS = 30  # at one document, which the server has not survived
_WITHOUT_PROGRESS = 10  # an attempt that computes nothing new counts as so many

log = logging.getLogger(__name__)


class JobRunner:
    """Use it on the event loop."""

    def __init__(self, ingestor: Ingestor, demand: Demand, *, shared: bool) -> None:
        """If the catalog is `shared`, it also takes up the jobs that other replicas were given."""
        self._ingestor = ingestor
        self._catalog = ingestor.catalog
        self._write = ingestor.write
        self._is_shared = shared
        self._demand = demand
        self._submitted = asyncio.Event()
        self._attempts = Attempts()
        self._last_tried: tuple[int, int] | None = None
        """The step that this process has tried last, and so has survived."""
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
                if step:
                    await self._take(step)
                else:
                    await self._wait()
            except EngineStoppedError:  # the next server takes the step up
                return
            except StoreError as error:
                log.warning("Jobs are held up. %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS if self._is_shared else None):
                await self._submitted.wait()

    async def _take(self, step: Step) -> None:
        """An attempt is counted beforehand, and the count is cleared by any orderly end."""
        if step.attempts >= _MOST_ATTEMPTS and self._last_tried != (step.number, step.position):
            log.error("A job's document has taken the server down", extra={"fields": {"job": step.job}})
            message = "The server kept dying while it worked on this document. It may need more memory."
            await self._write(self._catalog.jobs.finish_step, step, message)
            self.failed_documents += 1
            return
        writer = self._ingestor.collection(step.scope, step.collection)
        self._last_tried = (step.number, step.position)
        has_progressed = False

        async def on_progress(_: int) -> None:
            nonlocal has_progressed
            if not has_progressed:
                await self._set_attempts(step, step.attempts + 1)
            has_progressed = True
            await self._demand.until_met()

        async def work() -> None:
            if await self._write(self._catalog.jobs.is_wanted, step):  # an earlier cancel found no attempt to stop
                await self._demand.until_met()
                following = () if self._is_shared else step.following  # other replicas take those
                await self._ingestor.take_step(writer, step.document, following, on_progress)

        await self._set_attempts(step, step.attempts + _WITHOUT_PROGRESS)
        try:
            task = await self._attempts.run((step.scope.tenant, step.job), work())
        except asyncio.CancelledError:
            with suppress(StoreError):
                await self._set_attempts(step, 0)
            raise
        if not task.cancelled():
            await self._finish(step, task.exception())

    async def _finish(self, step: Step, error: BaseException | None) -> None:
        if isinstance(error, UnreachableError | EngineStoppedError):  # no fault of the document's, so it stays queued
            await self._set_attempts(step, 0)
            raise error
        if error and not isinstance(error, UserError):
            log.error("A job's document failed", exc_info=error, extra={"fields": {"job": step.job}})
            error = UserError("The server failed on this document. Its log has the cause.")
        await self._write(self._catalog.jobs.finish_step, step, str(error) if error else None)
        if error is not None:
            self.failed_documents += 1

    async def _set_attempts(self, step: Step, attempts: int) -> None:
        await self._write(self._catalog.jobs.set_attempts, step, attempts)
