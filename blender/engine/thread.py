"""The one thread that owns the model. Other threads post messages to it, and it reads them between two steps."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakSet

from blender.engine.loop import BackgroundWork, EngineLoop
from blender.engine.request import Request
from blender.engine.runtime import ModelInfo, Runtime
from blender.errors import EngineStoppedError
from blender.kvcache.prefix_files import SavedPrefix
from blender.profile import Profile
from blender.settings import SchedulerSettings
from blender.work import Work, finish
from storage.allocator import freeze_loaded_objects
from storage.keys import Scope
from storage.kv.segment import SegmentKV

T = TypeVar("T")

_SPARE_AFTER_SECONDS = 0.5  # a client that sends one request after another leaves no spare time

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolUsage:
    blocks: int
    free: int
    held_by_requests: int
    preemptions: int


class Engine:
    """Any thread may use it, once `startup` is done.

    It also loads the model: OpenMP keeps a team of workers per calling thread, and a second team slows the first.
    """

    _runtime: Runtime
    _loop: EngineLoop

    def __init__(self, load: Callable[[], Runtime], settings: SchedulerSettings) -> None:
        self.startup: Future[ModelInfo] = Future()
        self.death: Future[None] = Future()
        """It gets the exception that has ended the loop, if one does."""
        self.expects_requests: Callable[[], bool] = lambda: False
        """While it is true there is no spare time. A prompt is built sooner when it has the cores to itself."""
        self._load = load
        self._settings = settings
        self._requests: WeakSet[Request] = WeakSet()
        self._messages: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._stopping = False
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._run, name="kvblend-engine", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._runtime = self._load()
            self._loop = EngineLoop(self._runtime, self._settings, self.wake)
            described = self._runtime.describe()
        except Exception as error:
            self.startup.set_exception(error)
            return
        freeze_loaded_objects()
        self.startup.set_result(described)
        try:
            self._serve(self._loop)
        except BaseException as error:
            log.critical("The engine has died", exc_info=error)
            self.death.set_exception(error)
            self._refuse_all()

    def _refuse_all(self) -> None:
        """What is under way and what still comes must fail, or its callers would wait for ever."""
        while not self._stopping:
            for request in self._requests:
                request.listener.fail(EngineStoppedError())
            for precompute in self._loop.precomputes:
                with suppress(InvalidStateError):
                    precompute.result.set_exception(EngineStoppedError())
            self._requests.clear()
            self._loop.precomputes.clear()
            with suppress(Exception):
                self._read_message(None)

    def _serve(self, loop: EngineLoop) -> None:
        busy_until = time.monotonic()
        while not self._stopping:
            self._step_began = self._step_began or time.monotonic()
            if loop.step():
                self._step_began = None
                busy_until = time.monotonic()
            elif loop.has_spare_work and self._is_spare_time(busy_until):
                loop.spare_step()
                self._step_began = None
            else:
                if not loop.scheduler.prefills:  # one that waits for a disk for ever is a stall too
                    self._step_began = None
                self._read_message(_SPARE_AFTER_SECONDS if loop.has_spare_work else None)
            while not self._messages.empty():
                self._read_message(None)

    def _is_spare_time(self, busy_until: float) -> bool:
        return time.monotonic() >= busy_until + _SPARE_AFTER_SECONDS and not self.expects_requests()

    def _read_message(self, timeout: float | None) -> None:
        with suppress(queue.Empty):
            self._messages.get(timeout=timeout)()

    def wake(self) -> None:
        self._messages.put(lambda: None)

    def submit(self, request: Request) -> None:
        def add() -> None:
            self._requests.add(request)
            self._loop.scheduler.add(request)

        self._messages.put(add)

    def fail_requests(self, error: Exception) -> None:
        self._messages.put(lambda: self._loop.fail_all(error))

    def precompute(self, segments: Sequence[Sequence[int]], *, awaited: bool) -> Future[list[SegmentKV]]:
        """The caller stores the result. `awaited` says that a client is waiting for it."""
        return self.enqueue(self._runtime.precomputer.compute(*segments), awaited=awaited)

    def enqueue(self, work: Work[T], *, awaited: bool, urgent: bool = False) -> Future[T]:
        """It takes its turn among the precomputes."""
        precompute = BackgroundWork(work, awaited, urgent=urgent)
        precompute.result.add_done_callback(lambda _: self.wake())
        self._messages.put(lambda: self._loop.enqueue(precompute))
        return precompute.result

    def in_spare_time(self, start: Callable[[Runtime], Work[T]]) -> Future[T]:
        """`start` is a generator function. It gets the runtime, which it may use until it ends."""
        chore = BackgroundWork(start(self._runtime), awaited=False)
        self._messages.put(lambda: self._loop.chores.append(chore))
        return chore.result

    @property
    def profile(self) -> Profile:
        return self._runtime.planner.profile

    def adopt(self, profile: Profile) -> None:
        """It holds from the next prefill on."""
        self._messages.put(lambda: self._runtime.adopt(profile))

    def interject(self, work: Work[T]) -> Future[T]:
        """For short work that a query waits for. It runs whole, between two steps."""
        return self._call(lambda: finish(work))

    def forget(self, tenant: str) -> Future[None]:
        """Drops the tenant's earlier turns."""
        return self._call(lambda: self._loop.scheduler.forget(tenant))

    def between_steps(self, function: Callable[[Runtime], T]) -> Future[T]:
        """For a brief use of the runtime."""
        return self._call(lambda: function(self._runtime))

    def saved_prefix(self, scope: Scope, tokens: Sequence[int]) -> SavedPrefix:
        """It asks the disk, on the caller's thread."""
        return self.startup.result().prefix_keys.find(self._runtime.store, scope, tokens)

    @property
    def refined(self) -> int:
        """It grows when a blended prefix has been made exact."""
        return self._loop.scheduler.refiner.finished

    def _call(self, function: Callable[[], T]) -> Future[T]:
        """Runs it on the engine's thread, between two steps. It cannot be cancelled."""
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()

        def run() -> None:
            try:
                done.set_result(function())
            except Exception as error:
                done.set_exception(error)

        self._messages.put(run)
        return done

    def stop(self) -> None:
        self._stopping = True
        self.wake()
        if self.startup.done():
            self._thread.join()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self.death.done()

    @property
    def stalled_seconds(self) -> float | None:
        """How long the step under way has taken."""
        began = self._step_began
        return None if began is None else time.monotonic() - began

    @property
    def running(self) -> int:
        return self._loop.scheduler.running

    @property
    def has_room(self) -> bool:
        return self._loop.scheduler.has_room

    @property
    def speculation(self) -> tuple[int, int]:
        """How many tokens have been drafted, and how many of them accepted."""
        return self._loop.drafted, self._loop.accepted

    def pool_usage(self) -> PoolUsage:
        pool = self._runtime.pool
        held = int((pool.in_sequences > 0).sum())
        preemptions = self._loop.scheduler.preemptions
        return PoolUsage(blocks=pool.blocks, free=pool.free, held_by_requests=held, preemptions=preemptions)

    def compute_seconds(self, rows: float, mean_position: float) -> float:
        return self._runtime.planner.rates.compute_seconds(rows, mean_position)

    def drop_removed_segments(self) -> None:
        """It asks the disk, on the caller's thread."""
        self._runtime.store.drop_removed()

    def refresh_rates(self) -> None:
        """It may write to the disk, on the caller's thread."""
        self._runtime.planner.refresh_rates()
