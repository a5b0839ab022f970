"""The jobs routes."""

import asyncio

from fastapi import Request
from pydantic import BaseModel

from service.errors import RequestError
from service.http.middleware.body import guarded_router
from service.http.schemas.fields import PageSize
from service.http.state import state_of, view_of
from storage.catalog.jobs import Job

router = guarded_router()


class ListedJobs(BaseModel):
    data: list[Job]
    has_more: bool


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
