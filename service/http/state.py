"""What the routes share."""

import time

from fastapi import Request

from service.http.middleware.access import parse_keys
from service.ingestion.uploads import UploadReader
from service.runtime.worker import Worker, Workers


class AppState:
    def __init__(self, worker: Worker, workers: Workers | None = None) -> None:
        """This process's own `worker` builds the prompts. In a cluster, any of `workers` may compute them."""
        self.worker, self.workers = worker, workers or worker
        self.settings, self.engine, self.catalog = worker.settings, worker.engine, worker.catalog
        self.keys = parse_keys(self.settings.api_keys)
        self.reader = UploadReader(self.settings.limits)
        self.started = int(time.time())


def state_of(request: Request) -> AppState:
    state: AppState = request.app.state.kvblend
    return state
