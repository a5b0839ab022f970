"""Segments' KV by key, in a memory tier above sharded folders on disk."""

import errno
import logging
import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Literal

from cachetools import LRUCache

from storage.errors import DamagedSegmentError, StoreError, StoreFullError
from storage.segment import SegmentKV, SegmentShape
from storage.segment_file import SegmentReader, write_segment

Source = Literal["memory", "disk", "miss"]

log = logging.getLogger(__name__)


class SegmentStore:
    """Use it from one thread. The memory tier holds what was read lately; a write goes to disk alone."""

    def __init__(self, store: Path, memory_bytes: int) -> None:
        self.root = store
        self._memory: LRUCache[str, SegmentKV] = LRUCache(memory_bytes, getsizeof=lambda segment: segment.nbytes)

    def path(self, key: str) -> Path:
        return self.root / "segments" / key[:2] / f"{key}.safetensors"

    def locate(self, key: str) -> Source:
        if key in self._memory:
            return "memory"
        return "disk" if os.path.isfile(self.path(key)) else "miss"

    def open(self, key: str, shape: SegmentShape) -> SegmentKV | SegmentReader:
        """Raises DamagedSegmentError if the segment is gone or unreadable."""
        if key in self._memory:
            return self._memory[key]
        return SegmentReader(self.path(key), key, shape)

    def is_sound(self, key: str, shape: SegmentShape) -> bool:
        """Whether the segment's file is there and passes every checksum."""
        try:
            with closing(SegmentReader(self.path(key), key, shape)) as reader:
                for name in reader.segment.parts():
                    reader.read(name)
        except DamagedSegmentError:
            return False
        return True

    def write(self, key: str, segment: SegmentKV) -> None:
        try:
            write_segment(self.path(key), key, segment)
        except OSError as error:
            kind = StoreFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
            raise kind(f"The store cannot be written: {error.strerror}.") from error

    def remember(self, key: str, segment: SegmentKV) -> None:
        if segment.nbytes <= self._memory.maxsize:
            self._memory[key] = segment

    def discard(self, error: DamagedSegmentError) -> None:
        log.warning("The %s. Its tokens are computed in place; sending its document again rebuilds it.", error)
        if error.lasting:
            self.remove([error.key])

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._memory.pop(key, None)
            try:
                self.path(key).unlink(missing_ok=True)
            except OSError as error:
                log.warning("Segment %s cannot be removed: %s", key, error.strerror)
