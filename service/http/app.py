"""The FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from service.http.examples import add_examples
from service.http.middleware.failures import handle_failures
from service.http.middleware.intake import bounded
from service.http.middleware.tracing import traced
from service.http.routes import (
    audits,
    chat,
    completions,
    documents,
    jobs,
    messages,
    models,
    playground,
    rerank,
    responses,
    search,
    status,
    uploads,
)
from service.http.state import AppState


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
    queries = (chat, responses, messages, completions)
    for module in (status, models, uploads, documents, jobs, search, rerank, *queries, audits, playground):
        app.include_router(module.router)
    add_examples(app, state.settings.model_names[0])
    return traced(bounded(app, state.settings), state.worker.metrics)
