"""Bounds how many requests wait. Queries and writes each have their own count, so a busy store turns no query away."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from service.errors import RequestError

_QUIET_SECONDS = 0.1


class Admission:
    """Use it on the event loop. While the queue is full, a tenant with less than its equal part of it still gets in."""

    def __init__(self, max_waiting: int, tenants: int, served: Callable[[], int]) -> None:
        """`served` says how many requests are being worked on, plus one if another could start at once."""
        self._max_waiting, self._served = max_waiting, served
        self._reserved = min(max_waiting, max(1, max_waiting // tenants)) if tenants > 1 else 0
        self._by_tenant: Counter[str] = Counter()
        self.admitted = 0
        self._last_left = 0.0

    def check_room(self, tenant: str) -> None:
        if self.admitted - self._served() >= self._max_waiting and self._by_tenant[tenant] >= self._reserved:
            limit = f"The limit of {self._max_waiting} waiting requests (--max-waiting)"
            raise RequestError(f"{limit} is reached. Try again shortly.", status=429, code="too_many_requests")

    @contextmanager
    def place(self, tenant: str, *, checked: bool = False) -> Iterator[None]:
        """Counts a request for as long as it runs or waits. One that was `checked` a moment ago is not refused."""
        if not checked:
            self.check_room(tenant)
        self.admitted += 1
        self._by_tenant[tenant] += 1
        try:
            yield
        finally:
            self.admitted -= 1
            self._by_tenant[tenant] -= 1
            self._last_left = time.monotonic()

    async def quiet(self, patience: float) -> None:
        """Returns once there has been no request for a moment, or after `patience` seconds."""
        deadline = time.monotonic() + patience
        while (now := time.monotonic()) < deadline and (self.admitted or now - self._last_left < _QUIET_SECONDS):
            await asyncio.sleep(_QUIET_SECONDS / 2)
