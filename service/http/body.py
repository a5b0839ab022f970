"""Reads JSON bodies within the limits, and stops a request's work when its client has gone."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect

from service.errors import RequestError
from service.http.access import tenant_of
from service.http.failures import Failure
from service.http.fields import read_json
from service.http.state import state_of
from service.settings import Limits

T = TypeVar("T")


def guarded_router() -> APIRouter:
    """The dependency and the responses are there for the OpenAPI description."""
    responses: dict[int | str, dict[str, Any]] = {"4XX": {"model": Failure}, "5XX": {"model": Failure}}
    return APIRouter(
        route_class=_GuardedRoute, dependencies=[Depends(HTTPBearer(auto_error=False))], responses=responses
    )


class _GuardedRoute(APIRoute):
    """Checks the caller and reads the body before FastAPI would, which is without limits and on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            state = state_of(request)
            request.state.tenant = request.state.logged["tenant"] = tenant_of(request, state.keys, state.settings)
            if self.body_field:
                raw = await _read(request, state.settings.limits)
                request = _ReadRequest(request, raw, await asyncio.to_thread(_parse, raw, state.settings.limits))
            return await handle(request)

        return guarded


class _ReadRequest(Request):
    def __init__(self, request: Request, raw: bytes, parsed: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._raw, self._parsed = raw, parsed

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> Any:
        return self._parsed


async def _read(request: Request, limits: Limits) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError("Send JSON, with the header Content-Type: application/json.")
    declared, body = int(request.headers.get("content-length", 0)), bytearray()
    if declared <= limits.max_body_size:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.max_body_size:
                break
        else:
            return bytes(body)
    message = f"The request body is over the limit of {limits.max_body_size} bytes (--max-body-size)."
    raise RequestError(message, status=413, code="request_too_large")


def _parse(raw: bytes, limits: Limits) -> Any:
    too_deep = RequestError(f"The JSON is nested deeper than the limit of {limits.max_json_depth} (--max-json-depth).")
    try:
        parsed = read_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise (
            too_deep if "recursion" in str(error) else RequestError(f"The body is not valid JSON: {error}.")
        ) from error
    level = [parsed]
    for _ in range(limits.max_json_depth + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return parsed
        level = [child for container in containers for child in container]
    raise too_deep


def list_at(parsed: Any, field: str) -> list[Any]:
    """A list in a body that has not been validated yet. Validation is slow per item, so lengths are checked first."""
    found = parsed.get(field) if isinstance(parsed, dict) else None
    return found if isinstance(found, list) else []


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Awaits `work`, and cancels it if the client disconnects first. The body must have been read."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()
