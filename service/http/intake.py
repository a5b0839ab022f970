"""Bounds request bodies as they arrive: each one's size, the wait for its bytes, and the bytes of all in flight."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.errors import RequestError
from service.settings import ServerSettings

_BODIES_IN_FLIGHT, _LEAST_IN_FLIGHT = 4, 128 << 20
_SMALL = 256 << 10  # such bodies have a further quarter to themselves, so uploads turn no query away


def bounded(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """A body counts from when a route first asks for it until its answer has been sent."""
    largest, in_flight = settings.limits.max_body_size, 0
    budget = max(_LEAST_IN_FLIGHT, _BODIES_IN_FLIGHT * largest)

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal in_flight
        held, arrived, is_whole = 0, 0, scope["type"] != "http"

        def hold(size: int) -> None:
            nonlocal in_flight, held
            if size > largest:
                message = f"The request body is over the limit of {largest} bytes (--max-body-size)."
                raise RequestError(message, status=413, code="request_too_large")
            if size > held:
                if in_flight + size - held > budget + (budget // 4 if size <= _SMALL else 0):
                    message = f"Request bodies of {budget} bytes in all are under way. Try again shortly."
                    raise RequestError(message, status=429, code="too_many_requests")
                in_flight, held = in_flight + size - held, size

        async def counted() -> Message:
            nonlocal arrived, is_whole
            if is_whole:
                return await receive()
            if not arrived:
                hold(int(Headers(scope=scope).get("content-length", 0)))
            try:
                async with asyncio.timeout(settings.send_timeout_seconds):
                    message = await receive()
            except TimeoutError:
                raise RequestError("The request body stopped coming.", status=408, code="request_timeout") from None
            hold(arrived := arrived + len(message.get("body", b"")))
            is_whole = not message.get("more_body")
            return message

        try:
            await app(scope, counted, send)
        finally:
            in_flight -= held

    return call
