"""Carries one request's output from the engine's thread to the event loop, and pauses a request that is not read."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_UNREAD = 256


class Channel(Generic[T]):
    """`send` and `is_full` are for the engine's thread. A step that is under way may send past the limit."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._loop = wake, asyncio.get_running_loop()
        self._queue: asyncio.Queue[T | Exception] = asyncio.Queue()
        self._sent = self._read = 0  # each has one thread that changes it
        self.closed = False

    @property
    def is_full(self) -> bool:
        return self._sent - self._read >= _MOST_UNREAD

    def send(self, item: T | Exception) -> None:
        self._sent += 1
        self.call(lambda: self._queue.put_nowait(item))

    def call(self, function: Callable[[], object]) -> None:
        """On the event loop."""
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(function)

    async def receive(self) -> T:
        item = await self._queue.get()
        self._read += 1
        if self._sent - self._read >= _MOST_UNREAD - 1:
            self._wake()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self, error: Exception | None = None) -> None:
        """Cancels the request. An error takes the place of what has not been read."""
        self.closed = True
        self._wake()
        if error:
            self._queue = asyncio.Queue()
            self._queue.put_nowait(error)
