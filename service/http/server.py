"""Starts the service: the socket, the store, the engine and uvicorn."""

import signal
import socket
from concurrent.futures import Future

import uvicorn

from blender.engine.runtime import ModelInfo
from service.http.app import create_app
from service.http.listening import announce, listen
from service.http.middleware.access import check_exposure
from service.http.state import AppState
from service.runtime.worker import LAST_WORD_SECONDS, Worker
from service.settings import ServerSettings
from storage.catalog.catalog import Catalog
from storage.errors import UserError


class Server(uvicorn.Server):
    """It listens at once, and is ready when the model has loaded."""

    def __init__(self, settings: ServerSettings, listener: socket.socket) -> None:
        self._settings = settings
        self._listener = listener
        self.worker = Worker.start(settings, _open_catalog(settings))
        app = create_app(AppState(self.worker))
        patience = settings.drain_seconds + LAST_WORD_SECONDS
        super().__init__(uvicorn.Config(app, log_config=None, log_level="warning", timeout_graceful_shutdown=patience))

    def run_until_stopped(self) -> None:
        """Raises what kept the model from loading."""
        engine = self.worker.engine.thread
        host, port = self._listener.getsockname()[:2]

        def loaded(startup: Future[ModelInfo]) -> None:
            if startup.exception():
                self.should_exit = True
            else:
                announce(self._settings, host, port)

        engine.startup.add_done_callback(loaded)
        engine.death.add_done_callback(lambda _: setattr(self, "should_exit", True))
        try:
            self.run([self._listener])
        finally:
            self.worker.stop()
        if engine.startup.done():
            engine.startup.result()
        if engine.death.done():
            raise UserError("The engine has died. The log above has the cause.")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.worker.drain()
        await super().shutdown(sockets)


def serve(settings: ServerSettings) -> None:
    check_exposure(settings)
    with listen(settings) as listener:
        server = Server(settings, listener)
        # uvicorn raises the signal again after draining, and a drained server has not failed.
        signal.signal(signal.SIGTERM, server.handle_exit)
        server.run_until_stopped()


def _open_catalog(settings: ServerSettings) -> Catalog:
    if settings.cluster is None:
        return Catalog(settings.store)
    from storage.cluster.catalog import SharedCatalog

    return SharedCatalog(settings.cluster, settings.store)
