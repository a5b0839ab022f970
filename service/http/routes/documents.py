"""The documents routes."""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

from fastapi import Depends, Request, Response
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, computed_field, model_validator
from pydantic_core import to_json
from starlette.convertors import PathConvertor, register_url_convertor

from blender.method.precompute import SEGMENT_TOKENS
from service.errors import RequestError, no_collection, no_document
from service.http.middleware.body import guarded_router, while_connected
from service.http.schemas.fields import Body, Name, PageSize, Salt, Text, list_at, or_bare_text
from service.http.state import scope_of, state_of, view_of
from service.ingestion.entries import distinct
from service.ingestion.estimate import Estimate, Revision
from storage.catalog.jobs import Job
from storage.catalog.view import View
from storage.document import MAX_LABEL, MAX_METADATA, Document
from storage.keys import Scope

_MOST_PAGES = 100_000
_COLLECTIONS_A_PAGE = 10_000
_MOST_REVISIONS = 1000
_COUNTS = ("tokens", "segments", "kv_tokens", "status")
_Origin = Annotated[str, Field(min_length=1, max_length=MAX_LABEL)]


class _AnyText(PathConvertor):
    regex = r"[\s\S]+"  # an id may hold a line break too


register_url_convertor("anytext", _AnyText())
router = guarded_router(strict=True)


def _check_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(metadata, allow_nan=False, ensure_ascii=False)) > MAX_METADATA:
        raise ValueError(f"may have {MAX_METADATA:,} characters as JSON at most")
    return metadata


def _if_text(source: Any) -> str | None:
    """Clients have sent a `source` of their own, in any form, since before it meant anything here."""
    return source if isinstance(source, str) else None


class NewDocument(Body):
    model_config = ConfigDict(extra="forbid")

    text: Text
    id: Name | None = None
    title: Annotated[str, Field(max_length=MAX_LABEL)] | None = None
    metadata: Annotated[dict[str, Any], AfterValidator(_check_metadata)] = {}
    source: Annotated[
        Annotated[str, Field(max_length=MAX_LABEL)] | None, BeforeValidator(_if_text, json_schema_input_type=Any)
    ] = None
    page_starts: Annotated[list[int], Field(max_length=_MOST_PAGES, fail_fast=True)] = []
    origin: _Origin | None = None
    replaces: _Origin | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_counts(cls, data: Any) -> Any:
        """So that a document can be sent back as it was fetched."""
        return {key: value for key, value in data.items() if key not in _COUNTS} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _pages_are_in_order(self) -> Self:
        edges = [0, *self.page_starts, len(self.text)]
        if edges != sorted(edges):
            raise ValueError("needs page_starts that are in order and within its text")
        return self


class PrecomputeRequest(Body):
    model_config = ConfigDict(extra="forbid")

    documents: Annotated[list[Annotated[NewDocument, or_bare_text(NewDocument)]], Field(min_length=1)]
    collection: Name = "default"
    wait: bool = True
    kv: bool = True
    cache_salt: Salt = ""

    def as_documents(self) -> list[Document]:
        return [
            Document(
                text=entry.text,
                id=entry.id,
                title=entry.title or None,
                metadata=entry.metadata,
                source=entry.source,
                page_starts=tuple(entry.page_starts),
                origin=entry.origin,
                replaces=entry.replaces,
            )
            for entry in self.documents
        ]


class Estimates(BaseModel):
    data: list[Estimate]
    max_store_bytes: int | None
    room_bytes: int | None
    tokens_per_second: float


class RevisionsRequest(Body):
    model_config = ConfigDict(extra="forbid")

    ids: Annotated[list[Name], Field(max_length=_MOST_REVISIONS, fail_fast=True)]
    collection: Name = "default"
    cache_salt: Salt = ""


class Revisions(BaseModel):
    data: list[Revision]


class StoredDocument(BaseModel):
    id: str
    tokens: int
    segments: int
    kv_tokens: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Literal["ready", "pending"]:
        return "ready" if self.segments else "pending"


class StoredDocuments(BaseModel):
    data: list[StoredDocument]


class DescribedDocument(StoredDocument):
    title: str | None
    metadata: dict[str, Any]
    source: str | None


class ListedDocument(DescribedDocument):
    origin: str | None = Field(default=None, exclude_if=lambda origin: origin is None)
    """Only for one that came from a file."""


class ListedDocuments(BaseModel):
    data: list[ListedDocument]
    has_more: bool


class WholeDocument(DescribedDocument):
    text: str
    page_starts: list[int]


class DeletedDocument(BaseModel):
    id: str
    deleted: Literal[True] = True


class Collection(BaseModel):
    id: str
    documents: int


class Collections(BaseModel):
    data: list[Collection]
    has_more: bool


class DeletedCollection(Collection):
    deleted: Literal[True] = True


class DeletedLearned(BaseModel):
    segments: int
    deleted: Literal[True] = True


async def _check_count(request: Request) -> None:
    limit = state_of(request).settings.limits.max_precompute_documents
    if len(list_at(await request.json(), "documents")) > limit:
        message = f"A call may have {limit} documents at most (--max-precompute-documents)."
        raise RequestError(message, param="documents", code="too_many_documents")


@router.post("/v1/documents", dependencies=[Depends(_check_count)], responses={202: {"model": Job}})
async def precompute_documents(body: PrecomputeRequest, request: Request, response: Response) -> StoredDocuments | Job:
    """Stores or replaces documents. It answers once they can be found, and the KV that fits is on disk.

    With `"wait": false` the answer is 202 and a job for the KV. With `"kv": false` that is left to demand.
    """
    scope = scope_of(request, body.cache_salt)
    stored, _ = await store_documents(
        request, response, scope, body.collection, body.as_documents(), wait=body.wait, kv=body.kv
    )
    return stored


async def store_documents(
    request: Request,
    response: Response,
    scope: Scope,
    collection: str,
    documents: list[Document],
    tables: Sequence[str] = (),
    *,
    wait: bool,
    kv: bool,
) -> tuple[StoredDocuments | Job, int]:
    """The answer, and how many rows the `tables` have lost."""
    state, view = state_of(request), view_of(request)
    if scope.bounds:
        await state.worker.write(scope.tenant, lambda: view.check_writes(collection, distinct(documents)[1]))
    deletions = await asyncio.to_thread(state.worker.catalog.deletions.number, scope.tenant)
    result: StoredDocuments | Job
    if wait:
        done = await while_connected(request, state.workers.ingest(scope, collection, documents, tables, kv=kv))
        result = StoredDocuments(data=[StoredDocument(**vars(entry)) for entry in done.documents])
        removed = done.removed
    else:
        response.status_code = 202
        with state.worker.admit(scope.tenant, writing=True):
            result, removed = await state.worker.jobs.submit(scope, collection, documents, tables, kv=kv)
    if await asyncio.to_thread(state.worker.catalog.deletions.number, scope.tenant) != deletions:
        await state.workers.catch_up()
    return result, removed


@router.post("/v1/estimates", dependencies=[Depends(_check_count)])
async def estimate_documents(body: PrecomputeRequest, request: Request) -> Estimates:
    """What it would take to send the same body to /v1/documents. It changes nothing."""
    state = state_of(request)
    writer = state.worker.ingestor.collection(scope_of(request, body.cache_salt), body.collection)

    def estimate() -> Estimates:
        ids, named = distinct(body.as_documents())
        found = {document.id: writer.estimate(document) for document in named}
        return Estimates(
            data=[found[name] for name in ids],
            max_store_bytes=state.worker.catalog.settings().max_size,
            room_bytes=writer.room(),
            tokens_per_second=SEGMENT_TOKENS / state.engine.thread.compute_seconds(SEGMENT_TOKENS, SEGMENT_TOKENS),
        )

    return await state.worker.write(request.state.tenant, estimate)


@router.post("/v1/revisions")
async def document_revisions(body: RevisionsRequest, request: Request) -> Revisions:
    """Digests and counts of the stored documents among `ids`, by which a sync tells that it need not read a file."""
    state = state_of(request)
    writer = state.worker.ingestor.collection(scope_of(request, body.cache_salt), body.collection)
    return Revisions(data=await state.worker.write(request.state.tenant, partial(writer.revisions, body.ids)))


def _model(request: Request) -> int | None:
    """The number under which the catalog counts the served model's KV. None until the model has loaded."""
    engine = state_of(request).engine
    return engine.thread.startup.result().segment_keys.model if engine.loaded else None


@router.get("/v1/documents")
def list_documents(
    request: Request,
    collection: Name = "default",
    limit: PageSize = 100,
    after: str | None = None,
) -> ListedDocuments:
    """In the order of their ids. For the next page, give the last id as `after`."""
    start = "" if after is None else f"{after}\0"
    page, has_more = view_of(request).page(collection, start, limit, _model(request))
    return ListedDocuments(data=[ListedDocument(**vars(entry)) for entry in page], has_more=has_more)


@router.get("/v1/documents/{id:anytext}", response_model=WholeDocument)
def get_document(id: str, request: Request, collection: Name = "default") -> Response:
    """One document, with its text."""
    found = view_of(request).describe(collection, id, _model(request))
    if found is None:
        raise no_document(id, collection, "id")
    listing, document = found
    whole = WholeDocument(**vars(listing), text=document.text, page_starts=list(document.page_starts))
    return Response(to_json(whole), media_type="application/json")


@router.delete("/v1/documents/{id:anytext}")
async def delete_document(
    id: str, request: Request, collection: Name = "default", origin: _Origin | None = None
) -> DeletedDocument:
    """Removes its text, and the KV that nothing else uses. With an `origin`, only if it came from there."""
    if not await _delete(request, partial(View.delete, origin=origin), collection, id):
        raise no_document(id, collection, "id")
    return DeletedDocument(id=id)


@router.get("/v1/collections")
def list_collections(request: Request, after: str = "") -> Collections:
    """A collection exists for as long as it has a document. For the next page, give the last id as `after`."""
    counts = view_of(request).collections(after, _COLLECTIONS_A_PAGE + 1)
    page = [Collection(id=name, documents=count) for name, count in counts.items()]
    return Collections(data=page[:_COLLECTIONS_A_PAGE], has_more=len(page) > _COLLECTIONS_A_PAGE)


@router.delete("/v1/collections/{id:anytext}")
async def delete_collection(id: str, request: Request) -> DeletedCollection:
    """Deletes each of its documents, and cancels its jobs."""
    count = await _delete(request, View.delete_collection, id)
    if not count:
        raise no_collection(id, "id")
    return DeletedCollection(id=id, documents=count)


@router.delete("/v1/learned")
async def delete_learned(request: Request) -> DeletedLearned:
    """Forgets the text and KV that were learned from the tenant's prompts, under any salt, and its cached turns."""
    return DeletedLearned(segments=await _delete(request, View.delete_learned))


async def _delete(request: Request, delete: Callable[..., int], *names: str) -> int:
    """Returns how many went, once no replica has their KV in memory."""
    state = state_of(request)
    count = await state.worker.write(request.state.tenant, lambda: delete(view_of(request), *names))
    await state.workers.catch_up()
    return count
