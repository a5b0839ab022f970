"""Starts the service: the socket, the store, the engine and uvicorn."""

import gc
import logging
import signal
import socket
from concurrent.futures import Future
from contextlib import suppress

import uvicorn

from blender.blender import Blender
from blender.model.checkpoint import Checkpoint
from blender.startup import build_model
from service.engine import Engine, Loaded
from service.http.access import is_loopback, parse_keys
from service.http.app import create_app
from service.http.state import State
from service.settings import ServerSettings
from service.stores import kv_dtype_for, take_up
from storage.catalog import Catalog
from storage.errors import StoreError, UserError
from storage.segment_store import SegmentStore
from storage.settings import DEFAULT_MAX_SIZE

log = logging.getLogger(__name__)


def serve(settings: ServerSettings) -> None:
    """Listens at once, and is ready when the model has loaded. Raises what kept it from loading."""
    keys = parse_keys(settings.api_keys)
    if not (keys or is_loopback(settings.host) or settings.allow_no_key):
        raise UserError(f"Anyone who reaches {settings.host} could use this server. Give --api-key or --allow-no-key.")

    def load() -> Blender:
        model, profile = build_model(Checkpoint.load(settings.model.model), settings.model)
        kv_dtype, max_size = kv_dtype_for(catalog, settings.model.kv_dtype), settings.max_store_size
        if max_size is None and (last := catalog.settings().max_size) is not None:
            max_size = max(last, DEFAULT_MAX_SIZE)  # leaving the option out must not evict what a batch has computed
        take_up(catalog, kv_dtype, max_size)
        store = SegmentStore(
            catalog.disk,
            settings.memory_cache_size,
            settings.gpu_cache_size if model.kernels.device.type == "cuda" else None,
        )
        gc.collect()
        gc.freeze()  # or each full collection goes through all that torch and transformers hold, in some request's time
        blender = Blender(model, profile, store, kv_dtype, settings.memory)
        log.info(
            "The pool has %s blocks in %s bytes, for up to %s tokens a request.",
            blender.pool.blocks,
            f"{blender.pool.nbytes:,}",
            blender.longest,
        )
        return blender

    def announce(startup: Future[Loaded]) -> None:
        if startup.exception():
            server.should_exit = True
        else:
            log.info("Serving %s at http://%s:%s", settings.model.model, f"[{host}]" if ":" in host else host, port)

    with _listen(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        catalog = Catalog(settings.store)
        engine = Engine(load, settings.limits.max_waiting, settings.stall_seconds, settings.limits.max_running)
        app = create_app(State(settings, keys, engine, catalog))
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, log_level="warning", timeout_graceful_shutdown=settings.drain_seconds)
        )
        engine.startup.add_done_callback(announce)
        engine.start()
        # uvicorn raises the signal again after draining, and a drained server has not failed.
        signal.signal(signal.SIGTERM, server.handle_exit)
        try:
            server.run([listener])
        finally:
            engine.stop()
            with suppress(StoreError):
                catalog.disk.tidy()
            catalog.close()
    if engine.startup.done():
        engine.startup.result()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token can wait 40 ms for an ACK
    return listener
