"""Segments' KV by key, in a memory tier above the disk tier."""

import logging
from contextlib import suppress
from typing import Literal

from cachetools import LRUCache

from storage.disk_tier import DiskTier
from storage.errors import DamagedSegmentError, StoreError
from storage.segment import SegmentKV, SegmentShape
from storage.segment_file import SegmentReader, serialize
from storage.segment_format import reading

Source = Literal["memory", "disk", "miss"]

log = logging.getLogger(__name__)


class SegmentStore:
    """Use it from one thread. The memory tier holds what was read lately; a write goes to disk alone.

    Memory holds nothing that the disk does not, so a delete by another process reaches it too. A request keeps its own
    reference to what it reads, so eviction from memory cannot touch a segment in use.
    """

    def __init__(self, disk: DiskTier, memory_bytes: int) -> None:
        self.disk = disk
        self._memory: LRUCache[str, SegmentKV] = LRUCache(memory_bytes, getsizeof=lambda segment: segment.nbytes)

    def locate(self, key: str) -> Source:
        if not self.disk.has(key):
            self._memory.pop(key, None)
            return "miss"
        return "memory" if key in self._memory else "disk"

    def open(self, key: str, shape: SegmentShape) -> SegmentKV | SegmentReader:
        """Raises DamagedSegmentError if the segment is gone or unreadable."""
        self.disk.note_use(key)
        if key in self._memory:
            return self._memory[key]
        blank = SegmentKV.blank(shape)
        with reading(key):
            return SegmentReader(self.disk.open(key), key, blank)

    def write(self, key: str, segment: SegmentKV) -> None:
        self.disk.write(key, serialize(key, segment))

    def remember(self, key: str, segment: SegmentKV) -> None:
        if segment.nbytes <= self._memory.maxsize:
            self._memory[key] = segment

    def discard(self, error: DamagedSegmentError) -> None:
        log.warning("The %s. Its tokens are computed in place until it is rebuilt.", error)
        if error.lasting:
            with suppress(StoreError):  # the request can do without
                self.disk.set_aside(error.key)

    def drop_removed(self) -> None:
        """Frees the memory of segments that have left the disk."""
        for key in list(self._memory):
            self.locate(key)
