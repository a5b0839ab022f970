"""The audits route."""

from fastapi import Request

from service.http.middleware.body import guarded_router
from service.http.state import scope_of, state_of
from service.runtime.audits import AuditList

router = guarded_router()


@router.get("/v1/audits")
async def list_audits(request: Request) -> AuditList:
    """Blended answers that were checked against exact prefill, newest first, and what that has added to the ratios."""
    return await state_of(request).workers.list_audits(scope_of(request))
