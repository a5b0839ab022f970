"""The documents routes."""

from typing import Literal

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel

from service.errors import RequestError
from service.http.body import GuardedRoute, list_at, while_connected
from service.http.requests import PrecomputeRequest
from service.http.state import state_of
from service.ingestion import ingest
from storage.document import Document
from storage.segment import Scope

router = APIRouter(route_class=GuardedRoute)


class StoredDocument(BaseModel):
    id: str
    tokens: int
    segments: int
    status: Literal["ready"] = "ready"


class StoredDocuments(BaseModel):
    data: list[StoredDocument]


async def _check_count(request: Request) -> None:
    limit = state_of(request).settings.limits.max_precompute_documents
    if len(list_at(await request.json(), "documents")) > limit:
        message = f"A call may have {limit} documents at most (--max-precompute-documents)."
        raise RequestError(message, param="documents", code="too_many_documents")


@router.post("/v1/documents", dependencies=[Depends(_check_count)])
async def precompute_documents(body: PrecomputeRequest, request: Request) -> StoredDocuments:
    """Stores documents and precomputes their KV. It answers once all of it is on disk."""
    state = state_of(request)
    limits = state.settings.limits
    if not body.wait:
        raise RequestError('"wait": false is not supported.', param="wait", code="unsupported_parameter")
    documents = [Document(given.text, given.id, given.title or None, given.metadata) for given in body.documents]
    scope = Scope(request.state.tenant, body.cache_salt)
    with state.engine.admission():
        work = ingest(state.engine, state.catalog, scope, body.collection, documents, limits.max_precompute_tokens)
        entries = await while_connected(request, work)
    return StoredDocuments(
        data=[StoredDocument(id=str(e.document.id), tokens=e.tokens, segments=len(e.segments)) for e in entries]
    )
