"""Reads JSON bodies within the limits, and stops a request's work when its client has gone."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from service.errors import RequestError
from service.http.middleware.access import authorize
from service.http.middleware.failures import Failure
from service.http.schemas.parsing import parse_body
from service.http.state import state_of

T = TypeVar("T")


def guarded_router(*, strict: bool = False, failure: type[BaseModel] = Failure) -> APIRouter:
    """The bearer and the responses are there for the OpenAPI description. `strict` is for routes that write."""
    responses: dict[int | str, dict[str, Any]] = {"4XX": {"model": failure}, "5XX": {"model": failure}}
    dependencies = [Depends(HTTPBearer(auto_error=False))]
    if strict:
        dependencies.append(Depends(_refuse_strays))
    return APIRouter(route_class=_GuardedRoute, dependencies=dependencies, responses=responses)


async def _refuse_strays(request: Request) -> None:
    """A misplaced `collection` would otherwise change the default one."""
    if request.method == "GET":
        return
    known = {field.alias for field in request.scope["route"].dependant.query_params}
    stray = next((name[:100] for name in request.query_params if name not in known), None)
    if stray:
        raise RequestError(f"This route takes no {stray!r} in its address.", param=stray)
    if request.method == "DELETE" and (await request.body()).strip() not in (b"", b"{}", b"null"):
        raise RequestError("A DELETE takes no body. Name a collection in the address, as ?collection=NAME.")


class _GuardedRoute(APIRoute):
    """Checks the caller and reads the body before FastAPI would, which is without limits and on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            state = state_of(request)
            authorize(request, state.keys, state.settings)
            if self.body_field:
                raw = await _read(request)
                parsed = await asyncio.to_thread(parse_body, raw, state.settings.limits.max_json_depth)
                request = _ReadRequest(request, parsed)
            return await handle(request)

        return guarded


class _ReadRequest(Request):
    def __init__(self, request: Request, parsed: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._parsed = parsed

    async def body(self) -> bytes:
        """FastAPI asks only in order to see that there is one."""
        return b"{}"

    async def json(self) -> Any:
        return self._parsed


async def _read(request: Request) -> bytearray:
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if media_type.strip().lower() != "application/json":
        raise RequestError("Send JSON, with the header Content-Type: application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
    return body


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Awaits `work`, and cancels it if the client disconnects first. The body must have been read."""
    task = asyncio.ensure_future(work)
    gone = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()
