"""The one thread that owns the model. The event loop hands it work and never waits on it."""

import asyncio
import contextlib
import contextvars
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeVar

from blender.engine.scheduler import Scheduler
from blender.errors import CancelledError
from blender.method.prefill import Blender
from blender.runner import Pulse
from service.errors import RequestError
from service.prompts.builder import PromptBuilder
from storage.allocator import freeze_loaded_objects

T = TypeVar("T")

_REFRESH_SECONDS = 30
_QUIET_SECONDS = 0.1
_TURN_SECONDS = 0.25


class Priority(IntEnum):
    QUERY = 0
    """Brief work, such as handing a request to the scheduler. It may run between two layers of any other."""
    PRECOMPUTE = 1
    JOB = 2
    LEARN = 3
    STOP = 4


@dataclass(order=True)
class _Task:
    priority: Priority
    number: int
    work: Callable[[Blender, Pulse], Any] = field(compare=False)
    result: Future[Any] = field(default_factory=Future, compare=False)
    abandoned: threading.Event = field(default_factory=threading.Event, compare=False)
    context: contextvars.Context = field(default_factory=contextvars.copy_context, compare=False)
    """The caller's, so that a log line has its request's id."""


@dataclass(frozen=True)
class Loaded:
    blender: Blender
    prompts: PromptBuilder
    scheduler: Scheduler


class Engine:
    """It also loads the model: OpenMP keeps a team of workers per calling thread, and a second team slows the first."""

    def __init__(
        self, load: Callable[[], Blender], max_waiting: int, stall_seconds: float, max_running: int = 32
    ) -> None:
        self.startup: Future[Loaded] = Future()
        self._load, self._max_waiting, self._stall_seconds = load, max_waiting, stall_seconds
        self._tasks: list[_Task] = []
        self._queued = threading.Condition()
        self._numbers = itertools.count()
        self._max_running, self.admitted = max_running, 0
        self._ready: Loaded | None = None
        self._last_admitted = 0.0
        self._last_pulse: float | None = None
        self._thread = threading.Thread(target=self._serve, name="kvblend-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Waits for the work that has not been abandoned."""
        self._put(_Task(Priority.STOP, next(self._numbers), lambda *_: None))
        if self.startup.done():
            self._thread.join()

    @property
    def healthy(self) -> bool:
        pulse = self._last_pulse
        return self._thread.is_alive() and (pulse is None or time.monotonic() - pulse < self._stall_seconds)

    @property
    def running_queries(self) -> int:
        return self._ready.scheduler.active if self._ready else 0

    def check_loaded(self) -> None:
        if not self._thread.is_alive():
            raise RequestError("The engine has stopped.", status=503, code="engine_stopped")
        if not self.startup.done():
            raise RequestError("The model is still loading.", status=503, code="model_loading")

    @property
    def loaded(self) -> Loaded:
        self.check_loaded()
        return self.startup.result()

    def check_room(self) -> None:
        has_room = self._ready is None or self._ready.scheduler.has_room
        if self.admitted - self.running_queries >= self._max_waiting + has_room:
            message = (
                f"The limit of {self._max_waiting} waiting requests (--max-waiting) is reached. Try again shortly."
            )
            raise RequestError(message, status=429, code="too_many_requests")

    @contextlib.contextmanager
    def admission(self, *, readmitted: bool = False) -> Iterator[None]:
        """Holds a request's place for as long as it runs or waits. Use it on the event loop."""
        if not readmitted:
            self.check_room()
        self.admitted += 1
        try:
            yield
        finally:
            self.admitted -= 1
            self._last_admitted = time.monotonic()

    async def idle(self) -> None:
        """Returns once no request has been admitted for a moment."""
        while self.admitted or time.monotonic() - self._last_admitted < _QUIET_SECONDS:
            await asyncio.sleep(_QUIET_SECONDS / 2)

    async def run(self, priority: Priority, work: Callable[[Blender, Pulse], T]) -> T:
        """If the caller is cancelled, the work is dropped from the queue or stops at its next pulse."""
        task = _Task(priority, next(self._numbers), work)
        self._put(task)
        try:
            result: T = await asyncio.wrap_future(task.result)
        finally:
            task.abandoned.set()
        return result

    def _serve(self) -> None:
        try:
            blender = self._load()
            prompts = PromptBuilder(blender.model.tokenizer, blender.model.geometry.max_model_len, blender.longest)
            self._ready = ready = Loaded(blender, prompts, Scheduler(blender, self._max_running))
        except Exception as error:
            self.startup.set_exception(error)
            return
        freeze_loaded_objects()
        self.startup.set_result(ready)
        while True:
            self._answer(ready)
            self._last_pulse = None
            if (task := self._take(Priority.STOP, _REFRESH_SECONDS)) is None:
                blender.refresh_rates()
            elif task.priority == Priority.STOP:
                return
            else:
                task.context.run(self._execute, task, ready)
                del task  # its closure may hold a request's memory

    def _answer(self, ready: Loaded, interrupted: Priority | None = None) -> None:
        """Until no query is left. If a client is waiting for a precompute, that gets a layer now and then."""

        def take_in() -> None:
            while task := self._take(Priority.QUERY, 0):
                task.context.run(self._execute, task, ready)
            self._last_pulse = time.monotonic() if ready.scheduler.busy else None

        take_in()
        turn_ends = time.monotonic() + _TURN_SECONDS
        while ready.scheduler.busy:
            ready.scheduler.advance(take_in)
            take_in()
            with self._queued:
                awaited = Priority.PRECOMPUTE in (interrupted, self._tasks and self._tasks[0].priority)
            if awaited and time.monotonic() > turn_ends:
                return

    def _put(self, task: _Task) -> None:
        with self._queued:
            heapq.heappush(self._tasks, task)
            self._queued.notify()

    def _take(self, lowest: Priority, timeout: float) -> _Task | None:
        with self._queued:
            found = self._queued.wait_for(lambda: self._tasks and self._tasks[0].priority <= lowest, timeout)
            return heapq.heappop(self._tasks) if found else None

    def _execute(self, task: _Task, ready: Loaded) -> None:
        """Background work lets queries run inside its pulse. They wait for one layer at most, and no work is lost."""

        def pulse() -> None:
            if task.priority > Priority.QUERY:
                self._answer(ready, task.priority)
            self._last_pulse = time.monotonic()
            if task.abandoned.is_set():
                raise CancelledError

        def work() -> Any:
            try:
                pulse()
                return task.work(ready.blender, pulse)
            finally:  # before the caller hears of the result, and asks how the engine is
                self._last_pulse = None

        if task.result.set_running_or_notify_cancel():
            try:
                task.result.set_result(work())
            except CancelledError:
                task.result.set_result(None)  # nobody reads it, and a kept traceback would pin the request's KV
            except Exception as error:
                task.result.set_exception(error)
