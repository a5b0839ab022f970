"""Gives each request an id, a log line and a count."""

import logging
import re
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.runtime import logs
from service.runtime.metrics import Metrics

_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_POLLED = ("/health", "/ready", "/metrics")

log = logging.getLogger(__name__)


def traced(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    """A route adds to its log line through `request.state.logged`."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        clients_id = Headers(scope=scope).get("x-request-id", "")
        identity = clients_id if _SAFE_ID.fullmatch(clients_id) else uuid.uuid4().hex
        logged = {"method": scope["method"], "status": 499}
        scope.setdefault("state", {})["logged"] = logged

        async def stamp(message: Message) -> None:
            if message["type"] == "http.response.start":
                logged["status"] = message["status"]
                MutableHeaders(scope=message)["X-Request-Id"] = identity
            await send(message)

        started = time.perf_counter()
        token = logs.request_id.set(identity)
        try:
            await app(scope, receive, stamp)
        finally:
            route = getattr(scope.get("route"), "path_format", "other")  # the path itself can hold a user's text
            metrics.count_request(route, logged["status"])
            if route not in _POLLED:
                elapsed = round(1000 * (time.perf_counter() - started), 1)
                log.info("request", extra={"fields": {"route": route, **logged, "ms": elapsed}})
            logs.request_id.reset(token)

    return call
