"""Segments' KV by key, in a memory tier above the disk tier."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

from cachetools import LRUCache

from storage.errors import DamagedSegmentError, StoreError
from storage.kv.disk_tier import DiskTier
from storage.kv.segment import SegmentKV, SegmentShape

Source = Literal["memory", "disk", "miss"]

log = logging.getLogger(__name__)


class SegmentStore:
    """Any thread may use it. The memory tier holds what was read lately.

    Memory holds nothing that the disk does not, so a delete by another process reaches it too. A request keeps its own
    reference to what it reads, so eviction from memory cannot touch a segment in use.
    """

    def __init__(self, disk: DiskTier, memory_bytes: int, gpu_bytes: int | None = None) -> None:
        """With `gpu_bytes` there is a tier on the GPU too, and segments are read into pinned memory."""
        self.disk, self._pinned = disk, gpu_bytes is not None
        self._lock = threading.Lock()
        self._discarded: set[str] = set()
        self._discarding = ThreadPoolExecutor(1, "kvblend-discard")
        self._pinning = ThreadPoolExecutor(1, "kvblend-pin")
        self._gpu, self._memory = (
            LRUCache[str, SegmentKV](size, getsizeof=lambda segment: segment.nbytes)
            for size in (gpu_bytes or 0, memory_bytes)
        )

    @property
    def memory_bytes(self) -> int:
        """The size of the larger tier above the disk."""
        return int(max(self._gpu.maxsize, self._memory.maxsize))

    @property
    def room_beside_pool(self) -> int:
        """The size of the tier that shares the device's memory with the pool."""
        return int((self._gpu if self._pinned else self._memory).maxsize)

    def locate(self, key: str) -> Source:
        with self._lock:
            if key in self._discarded or not self.disk.has(key):
                self._gpu.pop(key, None)
                self._memory.pop(key, None)
                return "miss"
            return "memory" if key in self._memory or key in self._gpu else "disk"

    def reserve(self, shapes: Sequence[SegmentShape]) -> Future[None] | None:
        """Pinning memory is slow, so another thread does it and leaves it in torch's cache, where `take` finds it."""

        def pin() -> None:
            _ = [SegmentKV.blank(shape, pinned=True) for shape in shapes]

        return self._pinning.submit(pin) if self._pinned and shapes else None

    def take(self, key: str, shape: SegmentShape) -> tuple[SegmentKV, bool]:
        """The segment, and whether it is a blank that is still to be read from the disk."""
        with self._lock:
            if found := self._gpu.get(key) or self._memory.get(key):
                return found, False
        return SegmentKV.blank(shape, pinned=self._pinned), True

    def remember(self, key: str, segment: SegmentKV) -> None:
        tier = self._gpu if segment.kv.is_cuda else self._memory
        with self._lock:
            if segment.nbytes <= tier.maxsize and self.disk.has(key):
                tier[key] = segment

    def discard(self, error: DamagedSegmentError) -> None:
        """The segment is a miss at once. Its file is set aside on another thread, as that takes the store's lock."""
        log.warning("The %s. Its tokens are computed in place until it is rebuilt.", error)
        if error.lasting:
            self._discarded.add(error.key)
            self._discarding.submit(self._set_aside, error.key)

    def _set_aside(self, key: str) -> None:
        with suppress(StoreError):  # requests can do without
            self.disk.set_aside(key)
        self._discarded.discard(key)

    def drop_removed(self) -> None:
        """Frees the memory of segments that have left the disk."""
        with self._lock:
            keys = [*self._gpu, *self._memory]
        for key in keys:
            self.locate(key)
