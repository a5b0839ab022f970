"""Starts the service: the socket, the store, the engine and uvicorn."""

import asyncio
import signal
import socket
from concurrent.futures import Future

import uvicorn
from starlette.types import ASGIApp

from blender.engine.runtime import ModelInfo
from blender.engine.thread import Engine
from service.errors import RequestError
from service.http.access import check_exposure
from service.http.app import create_app
from service.http.listening import announce, listen
from service.http.state import AppState
from service.runtime.worker import Worker
from service.settings import ServerSettings
from storage.catalog.catalog import Catalog
from storage.errors import UserError

_LAST_WORD_SECONDS = 2


class _Server(uvicorn.Server):
    """Answers that outlast the drain time end with an error, and not with a connection that is just cut."""

    def __init__(self, app: ASGIApp, engine: Engine, drain_seconds: int) -> None:
        patience = drain_seconds + _LAST_WORD_SECONDS
        super().__init__(uvicorn.Config(app, log_config=None, log_level="warning", timeout_graceful_shutdown=patience))
        self._engine, self._drain_seconds = engine, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        message = "The server stopped before this answer had ended (--drain-seconds)."
        error = RequestError(message, status=503, code="server_stopping")
        asyncio.get_running_loop().call_later(self._drain_seconds, self._engine.fail_requests, error)
        await super().shutdown(sockets)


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
        server = _Server(app, engine := worker.engine.thread, settings.drain_seconds)
        engine.startup.add_done_callback(loaded)
        engine.death.add_done_callback(lambda _: setattr(server, "should_exit", True))
        # uvicorn raises the signal again after draining, and a drained server has not failed.
        signal.signal(signal.SIGTERM, server.handle_exit)
        try:
            server.run([listener])
        finally:
            worker.stop()
    if engine.startup.done():
        engine.startup.result()
    if engine.death.done():
        raise UserError("The engine has died. The log above has the cause.")


def _open_catalog(settings: ServerSettings) -> Catalog:
    if settings.cluster is None:
        return Catalog(settings.store)
    from storage.cluster.catalog import SharedCatalog

    return SharedCatalog(settings.cluster, settings.store)
