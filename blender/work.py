"""Work that can be paused: a generator that yields after each layer. Closing it cancels it.

It yields None when it could go on at once, or a future that it has to wait for.
"""

import time
from collections.abc import Callable, Generator
from concurrent import futures
from contextlib import closing
from typing import Any, TypeVar

T = TypeVar("T")

Work = Generator[futures.Future[Any] | None, None, T]


def finish(work: Work[T]) -> T:
    """Runs it to its end, for a caller that has nothing else to do."""
    with closing(work):
        while True:
            try:
                awaited = next(work)
            except StopIteration as end:
                result: T = end.value
                return result
            if awaited:
                futures.wait([awaited])


def aside(function: Callable[[], T]) -> Work[T]:
    """Runs it on another thread, for a wait on the disk that must not hold up the engine."""
    with futures.ThreadPoolExecutor(1) as thread:
        yield (done := thread.submit(function))
    return done.result()


class Stopwatch:
    """Seconds that a piece of work spent running, waiting for a future, and paused for other work."""

    def __init__(self) -> None:
        self.running = self.waiting = self.paused = 0.0

    def timed(self, work: Work[T]) -> Work[T]:
        with closing(work):
            while True:
                resumed = time.perf_counter()
                try:
                    awaited = next(work)
                except StopIteration as end:
                    result: T = end.value
                    return result
                finally:
                    stopped = time.perf_counter()
                    self.running += stopped - resumed
                yield awaited
                if awaited:
                    self.waiting += time.perf_counter() - stopped
                else:
                    self.paused += time.perf_counter() - stopped
