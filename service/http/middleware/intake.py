"""Bounds request bodies as they arrive: each one's size, the wait for its bytes, and the bytes of all in flight."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.errors import RequestError
from service.settings import ServerSettings

_BODIES_IN_FLIGHT = 4
_LEAST_IN_FLIGHT = 128 << 20
_SLOWEST_RATE = 16 << 10  # bytes a second, on average
_SMALL = 256 << 10  # such bodies have a further quarter to themselves, so uploads turn no query away


def bounded(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Bytes count from when they arrive until their answer has been sent."""
    largest = settings.limits.max_body_size
    in_flight = 0
    budget = max(_LEAST_IN_FLIGHT, _BODIES_IN_FLIGHT * largest)

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal in_flight
        arrived = 0
        is_whole = scope["type"] != "http"
        began = time.monotonic()

        def hold(more: int) -> None:
            nonlocal in_flight, arrived
            size = arrived + more
            _check_size(size, largest)
            allowed = budget + budget // 4 if size <= _SMALL else budget
            if more and in_flight + more > allowed:
                message = f"Request bodies of {budget} bytes in all are under way. Try again shortly."
                raise RequestError(message, status=429, code="too_many_requests")
            in_flight += more
            arrived = size

        async def counted() -> Message:
            nonlocal is_whole
            if is_whole:
                return await receive()
            if not arrived:
                _check_size(int(Headers(scope=scope).get("content-length", 0)), largest)
            patience = settings.send_timeout_seconds
            left = began + patience + arrived / _SLOWEST_RATE - time.monotonic()
            try:
                async with asyncio.timeout(min(patience, left)):
                    message = await receive()
            except TimeoutError:
                raise RequestError("The request body comes too slowly.", status=408, code="request_timeout") from None
            hold(len(message.get("body", b"")))
            is_whole = not message.get("more_body")
            return message

        try:
            await app(scope, counted, send)
        finally:
            in_flight -= arrived

    return call


def _check_size(size: int, largest: int) -> None:
    if size > largest:
        message = f"The request body is over the limit of {largest} bytes (--max-body-size)."
        raise RequestError(message, status=413, code="request_too_large")
