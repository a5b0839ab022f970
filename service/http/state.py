"""What the routes share."""

import time

from fastapi import Request

from blender.blender import Blender
from service.engine import Engine, Priority
from service.ingestion.jobs import JobRunner
from service.learning.learner import Learner
from service.metrics import Metrics
from service.settings import ServerSettings
from storage.catalog import Catalog


class State:
    def __init__(self, settings: ServerSettings, keys: dict[bytes, str], engine: Engine, catalog: Catalog) -> None:
        """`keys` has each API key's digest, and its tenant."""
        self.settings, self.keys, self.engine, self.catalog = settings, keys, engine, catalog
        self.jobs = JobRunner(engine, catalog)
        self.learner = Learner(engine, catalog, settings.max_learned_size, enabled=settings.learn)
        self.metrics = Metrics(settings.model.model, engine, self.learner)
        self.started = int(time.time())

    async def forget(self, tenant: str) -> None:
        """For when a document has been deleted. The tenant's earlier turns go too, as they may hold its KV."""

        def work(blender: Blender, _: object) -> None:
            blender.store.drop_removed()
            self.engine.loaded.scheduler.forget(tenant)

        self.learner.forget(tenant)
        await self.engine.run(Priority.QUERY, work)


def state_of(request: Request) -> State:
    state: State = request.app.state.kvblend
    return state
