"""Starts the service: the socket, the store, the engine and uvicorn."""

import signal
from concurrent.futures import Future

import uvicorn

from blender.engine.runtime import ModelInfo
from service.http.access import check_exposure
from service.http.app import create_app
from service.http.listening import announce, listen
from service.http.state import AppState
from service.runtime.worker import Worker
from service.settings import ServerSettings
from storage.catalog.catalog import Catalog


def serve(settings: ServerSettings) -> None:
    """Listens at once, and is ready when the model has loaded. Raises what kept it from loading."""
    check_exposure(settings)

    def loaded(startup: Future[ModelInfo]) -> None:
        if startup.exception():
            server.should_exit = True
        else:
            announce(settings, *address)

    with listen(settings) as listener:
        address = listener.getsockname()[:2]
        worker = Worker.start(settings, _open_catalog(settings))
        app = create_app(AppState(worker))
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, log_level="warning", timeout_graceful_shutdown=settings.drain_seconds)
        )
        worker.engine.thread.startup.add_done_callback(loaded)
        # uvicorn raises the signal again after draining, and a drained server has not failed.
        signal.signal(signal.SIGTERM, server.handle_exit)
        try:
            server.run([listener])
        finally:
            worker.stop()
    if worker.engine.thread.startup.done():
        worker.engine.thread.startup.result()


def _open_catalog(settings: ServerSettings) -> Catalog:
    if settings.cluster is None:
        return Catalog(settings.store)
    from storage.cluster.catalog import SharedCatalog

    return SharedCatalog(settings.cluster, settings.store)
