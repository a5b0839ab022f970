"""Carries one request's tokens from the engine's thread to the event loop, and pauses a request that is not read."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from blender.engine.request import FinishReason
from blender.engine.sampling import Logits, log_probs
from blender.method.report import Report

T = TypeVar("T")

_MOST_UNREAD = 256


class Token(NamedTuple):
    choice: int
    token: int
    log_probs: Sequence[tuple[int, float]]


class End(NamedTuple):
    choice: int
    reason: FinishReason


Event = Token | End


class Relay(Generic[T]):
    """A request's `Listener`. `receive`, `stop` and `close` are for the event loop.

    There it calls `read` on each event as soon as it comes, and `done` when the engine has no more to do.
    """

    def __init__(
        self,
        wake: Callable[[], None],
        size: tuple[int, int],
        top: int | None,
        read: Callable[[Event], Sequence[T]],
        done: Callable[[], object],
    ) -> None:
        """`size` is the prompts and each one's choices. `top` is how many of the likeliest tokens go with each."""
        self._wake, self._choices, self._top, self._read, self._done = wake, size[1], top, read, done
        self._loop, self._unfinished = asyncio.get_running_loop(), math.prod(size)
        self._queue: asyncio.Queue[T | Exception] = asyncio.Queue()
        self._sent = self._delivered = 0  # each has one thread that changes it
        self.cancelled, self.stops, self.reports = False, dict[int, int](), dict[int, Report]()
        self.begun = self.first_sent = self.last_sent = 0.0

    @property
    def _unread(self) -> int:
        return self._sent - self._delivered + self._queue.qsize()

    @property
    def paused(self) -> bool:
        """A step that is under way may send past the limit."""
        return self._unread >= _MOST_UNREAD

    def begin(self) -> None:
        self.begun = self.begun or time.perf_counter()

    def prefilled(self, prompt: int, report: Report) -> None:
        self.reports[prompt] = report

    def token(self, choice: int, token: int, logits: Logits) -> None:
        self._send(Token(choice, token, () if self._top is None else log_probs(logits, token, self._top)))

    def end(self, choice: int, reason: FinishReason, *, sparse: bool) -> None:
        if sparse:
            self.reports[choice // self._choices] = replace(self.reports[choice // self._choices], exact=False)
        self._send(End(choice, reason))
        self._unfinished -= 1
        if not self._unfinished:
            self._call(self._done)

    def fail(self, error: Exception) -> None:
        self._send(error)
        self._call(self._done)

    def _send(self, item: Event | Exception) -> None:
        self._sent, self.last_sent = self._sent + 1, time.perf_counter()
        self.first_sent = self.first_sent or self.last_sent
        self._call(partial(self._deliver, item))

    def _call(self, function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(function)

    def _deliver(self, item: Event | Exception) -> None:
        try:
            for one in [item] if isinstance(item, Exception) else self._read(item):
                self._queue.put_nowait(one)
        except Exception as error:
            self._queue.put_nowait(error)
        self._delivered += 1
        self._wake_if_it_was_paused()

    def _wake_if_it_was_paused(self) -> None:
        if self._unread >= _MOST_UNREAD - 1:
            self._wake()

    async def receive(self) -> T:
        item = await self._queue.get()
        self._wake_if_it_was_paused()
        if isinstance(item, Exception):
            raise item
        return item

    def stop(self, choice: int, tokens: int) -> None:
        self.stops[choice] = tokens
        self._wake()

    def close(self, error: Exception | None = None) -> None:
        """Cancels the request. An error takes the place of what has not been read."""
        self.cancelled = True
        self._wake()
        if error:
            self._queue = asyncio.Queue()
            self._queue.put_nowait(error)
