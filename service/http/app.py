"""The FastAPI application, and its routes that report on the server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp

from service.errors import RequestError
from service.http import chat, completions, documents, jobs, playground
from service.http.access import refuse_other_origins
from service.http.body import guarded_router
from service.http.failures import handle_failures
from service.http.state import AppState, state_of
from service.http.tracing import traced
from service.runtime.metrics import exposition

_open = APIRouter()
_guarded = guarded_router()


@_open.get("/health")
async def health(request: Request) -> dict[str, str]:
    """503 if the engine has died or stalled."""
    if not state_of(request).engine.healthy:
        raise RequestError("The engine has died or stalled.", status=503, code="engine_stopped")
    return {"status": "ok"}


@_open.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """503 also while the model loads, or if the catalog has gone."""
    await health(request)
    state = state_of(request)
    model = state.engine.info
    await asyncio.to_thread(state.catalog.database.check)
    return {"status": "ready", "device": model.device, "dtype": model.dtype, "weights": model.weights}


@_open.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """For Prometheus. It needs no key, and names no tenant or document."""
    state = state_of(request)
    if not state.keys:
        refuse_other_origins(request, state.settings)
    return Response(exposition(await state.workers.measure()), media_type=CONTENT_TYPE_LATEST)


@_guarded.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    """The served model, under each of its names."""
    state = state_of(request)
    entry = {"object": "model", "created": state.started, "owned_by": "kvblend"}
    return {"object": "list", "data": [{"id": name, **entry} for name in state.settings.model_names]}


def create_app(state: AppState) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        background = state.worker.background()
        yield
        for task in background:
            task.cancel()
        await asyncio.wait(background)

    app = FastAPI(title="kvblend", version=version("kvblend"), redoc_url=None, lifespan=lifespan)
    app.state.kvblend = state
    handle_failures(app)
    for router in (_open, _guarded, documents.router, jobs.router, chat.router, completions.router, playground.router):
        app.include_router(router)
    return traced(app, state.worker.metrics)
