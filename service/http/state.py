"""What the routes share."""

import time

from fastapi import Request

from service.http.middleware.access import all_keys
from service.ingestion.uploads import UploadReader
from service.runtime.worker import Worker, Workers
from storage.catalog.view import View
from storage.keys import Scope


class AppState:
    def __init__(self, worker: Worker, workers: Workers | None = None) -> None:
        """This process's own `worker` builds the prompts. In a cluster, any of `workers` may compute them."""
        self.worker = worker
        self.workers = workers or worker
        self.settings = worker.settings
        self.engine = worker.engine
        self.keys = all_keys(self.settings)
        self.reader = UploadReader(self.settings.limits)
        self.started = int(time.time())


def state_of(request: Request) -> AppState:
    state: AppState = request.app.state.kvblend
    return state


def scope_of(request: Request, salt: str = "") -> Scope:
    """The caller's. All work for it gets this, and so keeps within its key's bounds."""
    key = request.state.key
    return Scope(tenant=key.tenant, salt=salt, bounds=key.bounds)


def view_of(request: Request) -> View:
    """The catalog, as far as it exists for the caller."""
    return View(state_of(request).worker.catalog, scope_of(request))
