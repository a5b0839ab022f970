"""The one thread that owns the model. The event loop hands it work and never waits on it."""

import asyncio
import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeVar

from blender.blender import Blender
from blender.errors import CancelledError
from blender.model.runner import Pulse
from service.errors import RequestError
from service.prompts import PromptBuilder

T = TypeVar("T")

_IDLE_SECONDS = 30


class Priority(IntEnum):
    STOP = 0
    QUERY = 1
    PRECOMPUTE = 2


@dataclass(order=True)
class _Task:
    priority: Priority
    number: int
    work: Callable[[Blender, Pulse], Any] = field(compare=False)
    result: Future[Any] = field(default_factory=Future, compare=False)
    abandoned: threading.Event = field(default_factory=threading.Event, compare=False)


@dataclass(frozen=True)
class Loaded:
    blender: Blender
    prompts: PromptBuilder


class Engine:
    """It also loads the model: OpenMP keeps a team of workers per calling thread, and a second team slows the first."""

    def __init__(self, load: Callable[[], Blender], max_waiting: int, stall_seconds: float) -> None:
        self.startup: Future[Loaded] = Future()
        self._load, self._max_waiting, self._stall_seconds = load, max_waiting, stall_seconds
        self._tasks: queue.PriorityQueue[_Task] = queue.PriorityQueue()
        self._numbers = itertools.count()
        self._admitted = 0
        self._last_pulse: float | None = None
        self._thread = threading.Thread(target=self._serve, name="kvblend-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._tasks.put(_Task(Priority.STOP, next(self._numbers), lambda *_: None))
        if self.startup.done():
            self._thread.join()

    @property
    def healthy(self) -> bool:
        pulse = self._last_pulse
        return self._thread.is_alive() and (pulse is None or time.monotonic() - pulse < self._stall_seconds)

    @property
    def loaded(self) -> Loaded:
        if not self._thread.is_alive():
            raise RequestError("The engine has stopped.", status=503, code="engine_stopped")
        if not self.startup.done():
            raise RequestError("The model is still loading.", status=503, code="model_loading")
        return self.startup.result()

    @contextlib.contextmanager
    def admission(self, *, readmitted: bool = False) -> Iterator[None]:
        """Holds a request's place for as long as it runs or waits. Use it on the event loop."""
        if self._admitted > self._max_waiting and not readmitted:
            message = (
                f"The limit of {self._max_waiting} waiting requests (--max-waiting) is reached. Try again shortly."
            )
            raise RequestError(message, status=429, code="too_many_requests")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def run(self, priority: Priority, work: Callable[[Blender, Pulse], T]) -> T:
        """If the caller is cancelled, the work is dropped from the queue or stops at its next pulse."""
        task = _Task(priority, next(self._numbers), work)
        self._tasks.put(task)
        try:
            result: T = await asyncio.wrap_future(task.result)
        finally:
            task.abandoned.set()
        return result

    def _serve(self) -> None:
        try:
            blender = self._load()
            prompts = PromptBuilder(blender.model.tokenizer, blender.model.geometry.window)
        except Exception as error:
            self.startup.set_exception(error)
            return
        self.startup.set_result(Loaded(blender, prompts))
        while self._take_task(blender):
            pass

    def _take_task(self, blender: Blender) -> bool:
        try:
            task = self._tasks.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            blender.refresh_rates()
            return True

        def pulse() -> None:
            self._last_pulse = time.monotonic()
            if task.abandoned.is_set():
                raise CancelledError

        if task.result.set_running_or_notify_cancel():
            try:
                pulse()
                task.result.set_result(task.work(blender, pulse))
            except CancelledError:
                task.result.set_result(None)  # nobody reads it, and a kept traceback would pin the request's KV
            except Exception as error:
                task.result.set_exception(error)
            self._last_pulse = None
        return task.priority != Priority.STOP
