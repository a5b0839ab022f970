"""The jobs routes."""

import asyncio
from typing import Annotated

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field

from service.errors import RequestError, no_document
from service.http.middleware.body import guarded_router
from service.http.schemas.fields import Body, Name, PageSize, Salt
from service.http.state import scope_of, state_of, view_of
from storage.catalog.jobs import Job

router = guarded_router()


class JobRequest(Body):
    model_config = ConfigDict(extra="forbid")

    ids: Annotated[list[Name], Field(min_length=1, max_length=1000, fail_fast=True)]
    collection: Name = "default"
    cache_salt: Salt = ""


class ListedJobs(BaseModel):
    data: list[Job]
    has_more: bool


@router.post("/v1/jobs", status_code=202)
async def start_job(body: JobRequest, request: Request) -> Job:
    """Computes the KV that stored documents lack. It changes no text, and passes over ids that are not stored."""
    worker = state_of(request).worker
    scope = scope_of(request, body.cache_salt)
    with worker.admit(scope.tenant, writing=True):
        stored = set(await asyncio.to_thread(view_of(request).existing, body.collection, body.ids))
        if not stored:
            raise no_document(body.ids[0], body.collection, "ids")
        ids = [name for name in dict.fromkeys(body.ids) if name in stored]
        return await worker.jobs.submit_stored(scope, body.collection, ids)


@router.get("/v1/jobs")
def list_jobs(request: Request, limit: PageSize = 100, after: str | None = None) -> ListedJobs:
    """Newest first. For the next page, give the last id as `after`."""
    page, has_more = view_of(request).jobs(limit, after=after)
    return ListedJobs(data=page, has_more=has_more)


@router.get("/v1/jobs/{id}")
def get_job(id: str, request: Request) -> Job:
    """Its progress, and the error of each document that failed."""
    found, _ = view_of(request).jobs(1, only=id)
    if not found:
        raise RequestError(f"There is no job {id!r}.", status=404, param="id", code="job_not_found")
    return found[0]


@router.post("/v1/jobs/{id}/cancel")
async def cancel_job(id: str, request: Request) -> Job:
    """Stops the precompute. The job's texts stay stored."""
    await asyncio.to_thread(get_job, id, request)  # it must be one that the caller can see
    await state_of(request).worker.jobs.cancel(request.state.tenant, id)
    return await asyncio.to_thread(get_job, id, request)
