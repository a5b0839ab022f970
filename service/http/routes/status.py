"""The routes that report on the server. They need no key."""

import asyncio

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from service.errors import RequestError
from service.http.middleware.access import refuse_other_origins
from service.http.state import state_of
from service.runtime.metrics import exposition
from service.search.embeddings import Embeddings

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> dict[str, str]:
    """503 if the engine has died or stalled."""
    if not state_of(request).engine.healthy:
        raise RequestError("The engine has died or stalled.", status=503, code="engine_stopped")
    return {"status": "ok"}


@router.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """503 also while the model loads, or if the catalog has gone."""
    await health(request)
    state = state_of(request)
    model = state.engine.info
    tuner = state.worker.tuner
    await asyncio.to_thread(state.worker.catalog.check)
    embeddings = state.worker.searcher.embeddings
    about = {
        "status": "ready",
        "device": model.device,
        "dtype": model.dtype,
        "weights": model.weights,
        "blend_dtype": "int8" if state.engine.thread.profile.int8 else model.dtype,
        "profile": tuner.state,
    }
    progress = tuner.progress
    if progress:
        about["tuning"] = progress
    return about | {
        "embedding_model": embeddings.name if isinstance(embeddings, Embeddings) else "none",
        "rerank_model": state.settings.rerank_model,
        "record_model": state.worker.meaning.model.name if state.worker.meaning else "none",
    }


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """For Prometheus. It needs no key, and names no tenant or document."""
    state = state_of(request)
    if not state.keys:
        refuse_other_origins(request, state.settings)
    return Response(exposition(await state.workers.measure()), media_type=CONTENT_TYPE_LATEST)
