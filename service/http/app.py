"""The FastAPI application, and its routes that report on the server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp

from service.errors import RequestError
from service.http import chat, completions, documents, jobs, models, playground, responses, search, uploads
from service.http.access import refuse_other_origins
from service.http.failures import handle_failures
from service.http.intake import bounded
from service.http.state import AppState, state_of
from service.http.tracing import traced
from service.runtime.metrics import exposition
from service.search.embeddings import Embeddings

_open = APIRouter()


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
    await asyncio.to_thread(state.catalog.check)
    embeddings = state.worker.searcher.embeddings
    about = {"device": model.device, "dtype": model.dtype, "weights": model.weights}
    return {
        "status": "ready",
        **about,
        "blend_dtype": "int8" if model.profile.int8 else model.dtype,
        "embedding_model": embeddings.name if isinstance(embeddings, Embeddings) else "none",
    }


@_open.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """For Prometheus. It needs no key, and names no tenant or document."""
    state = state_of(request)
    if not state.keys:
        refuse_other_origins(request, state.settings)
    return Response(exposition(await state.workers.measure()), media_type=CONTENT_TYPE_LATEST)


def create_app(state: AppState) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        background = state.worker.background()
        yield
        for task in background:
            task.cancel()
        await asyncio.wait(background)

    offline: dict[str, Any] = {
        "redoc_url": None,
        "static_url": "/docs/assets",
        "swagger_ui_parameters": {"validatorUrl": None},
    }
    app = FastAPIOffline(title="kvblend", version=version("kvblend"), lifespan=lifespan, **offline)
    app.state.kvblend = state
    handle_failures(app)
    app.include_router(_open)
    for module in (models, uploads, documents, jobs, search, chat, responses, completions, playground):
        app.include_router(module.router)
    return traced(bounded(app, state.settings), state.worker.metrics)
