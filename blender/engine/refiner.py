"""In spare time, makes blended KV in the prefix cache exact, where the same documents keep opening prompts."""

import logging
from collections import deque
from dataclasses import dataclass

from blender.engine.runtime import Runtime
from blender.errors import PoolFullError
from blender.kvcache.radix_tree import Lineage
from blender.runner import SPARE_ROWS, extend
from blender.specs import BLOCK_TOKENS
from blender.work import Work
from storage.keys import Scope

_MOST_WAITING = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prefix:
    scope: Scope
    tokens: tuple[int, ...]
    lineage: Lineage


class Refiner:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.waiting: deque[Prefix] = deque(maxlen=_MOST_WAITING)
        """The newest goes first."""
        self.finished = 0
        """How many it has been through. Any thread may read it."""
        self._work: Work[None] | None = None

    def step(self) -> None:
        """Advances by a layer. Nobody waits for this work, so a failure only ends it."""
        self._work = self._work or self._refine(self.waiting[-1])
        try:
            next(self._work)
        except Exception as error:
            if not isinstance(error, StopIteration | PoolFullError):
                log.warning("A prefix could not be made exact", exc_info=error)
            self._work = None
            self.waiting.pop()
            self.finished += 1

    def _refine(self, prefix: Prefix) -> Work[None]:
        """Computes a chunk at a time from where the exact KV ends, as far as the cache has blended KV."""
        prefixes = self._runtime.prefixes
        scope, tokens = prefix.scope, prefix.tokens
        start = -1
        while True:
            exact = prefixes.match(scope, tokens, None)
            blended = prefixes.match(scope, tokens, prefix.lineage)
            if exact.tokens <= start:  # the cache has not kept the last chunk
                return
            if exact.tokens >= blended.tokens:
                return
            start = exact.tokens
            end = min(blended.tokens, start // BLOCK_TOKENS * BLOCK_TOKENS + SPARE_ROWS)
            with prefixes.share(exact) as cache:
                yield from extend(cache, tokens[start:end], start, outputs=0)
                prefixes.make_exact(scope, tokens[:end], cache, goes_on=end < blended.tokens)

    def interrupt(self) -> None:
        """Gives its blocks back. The chunks that it has finished stay."""
        if self._work:
            self._work.close()
            self._work = None

    def forget(self, tenant: str) -> None:
        self.interrupt()
        self.waiting = deque((prefix for prefix in self.waiting if prefix.scope.tenant != tenant), maxlen=_MOST_WAITING)
