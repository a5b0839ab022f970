"""Reads one request's segments in the background, in the order that the compute needs them."""

import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Self

from storage.errors import DamagedSegmentError
from storage.segment import SegmentKV, SegmentShape
from storage.segment_file import SegmentReader
from storage.segment_store import SegmentStore

_PARTS_AHEAD = 8


class Loading:
    """Starts at once, and must be closed. A part of `segments` may be used once `wait` has returned for it."""

    def __init__(self, store: SegmentStore, shapes: Mapping[str, SegmentShape], order: Sequence[str]) -> None:
        self.segments: dict[str, SegmentKV] = {}
        self.bytes_read = 0
        self.seconds_reading = 0.0
        self.seconds_waited = 0.0
        self._store, self._order = store, list(dict.fromkeys(order))
        self._readers: list[SegmentReader] = []
        self._parts: dict[str, futures.Future[None]] = {}
        self._thread = futures.ThreadPoolExecutor(1, "kvblend-load")
        started = time.perf_counter()
        try:
            for key, shape in shapes.items():
                found = self._store.open(key, shape)
                if isinstance(found, SegmentReader):
                    self._readers.append(found)
                    found = found.segment
                self.segments[key] = found
        except BaseException:
            self.close()
            raise
        if self._readers:
            self._parts = {name: self._thread.submit(self._read, index) for index, name in enumerate(self._order)}
        self.seconds_waited += time.perf_counter() - started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, index: int) -> None:
        started = time.perf_counter()
        for reader in self._readers:
            reader.announce(self._order[index + _PARTS_AHEAD if index else 0 : index + _PARTS_AHEAD + 1])
        damage = None
        for reader in self._readers:
            try:
                self.bytes_read += reader.read(self._order[index])
            except DamagedSegmentError as error:
                damage = error
        self.seconds_reading += time.perf_counter() - started
        if damage:
            raise damage

    def wait(self, *names: str) -> None:
        """Raises DamagedSegmentError if one of these parts is damaged."""
        started = time.perf_counter()
        for name in names if self._readers else ():
            self._parts[name].result()
        self.seconds_waited += time.perf_counter() - started

    def has(self, *names: str) -> bool:
        """Whether `wait` would return at once."""
        return not self._readers or all(self._parts[name].done() for name in names)

    def is_whole(self, key: str) -> bool:
        return all(reader.complete for reader in self._readers if reader.key == key)

    def finish(self) -> None:
        """Waits for the parts that nobody needed, so that whole segments enter the memory tier."""
        for part in self._parts.values():
            try:
                part.result()
            except DamagedSegmentError as error:
                self._store.discard(error)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for reader in self._readers:
            reader.close()
            if reader.complete:
                self._store.remember(reader.key, reader.segment)
