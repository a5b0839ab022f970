"""One piece of background work at a time."""

import asyncio
from collections.abc import Coroutine, Hashable
from typing import Any


class Attempts:
    """Runs one piece of work at a time, which others can cancel by its label without cancelling the worker."""

    def __init__(self) -> None:
        self._current: tuple[Hashable, asyncio.Task[None]] | None = None

    @property
    def running(self) -> int:
        return 0 if self._current is None else 1

    async def run(self, label: Hashable, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Returns the task once it is done, however it ended."""
        task = asyncio.create_task(work)
        self._current = (label, task)
        try:
            await asyncio.wait([task])
        finally:
            self._current = None
            task.cancel()
        return task

    def cancel(self, label: Hashable) -> None:
        if self._current is None:
            return
        current_label, task = self._current
        if current_label == label:
            task.cancel()
