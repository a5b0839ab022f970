"""Reads one request's segments in the background, in the order that the compute needs them."""

import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack
from typing import Self

from storage.errors import DamagedSegmentError
from storage.kv.segment import SegmentKV, SegmentShape
from storage.kv.segment_file import SegmentReader, announce_header
from storage.kv.segment_format import reading
from storage.kv.segment_store import SegmentStore

_RUNS_AHEAD = 2


class Loading:
    """Starts at once, and must be closed or finished. A part of `segments` may be used after a `wait` for it."""

    def __init__(self, store: SegmentStore, shapes: Mapping[str, SegmentShape], runs: Sequence[Sequence[str]]) -> None:
        """The parts of a run are read together, which takes fewer system calls."""
        self.segments: dict[str, SegmentKV] = {}
        self.bytes_read = 0
        self.seconds_reading = 0.0
        self._store, self._runs = store, [run for run in runs if run]
        self._readers: list[SegmentReader] = []
        self._parts: dict[str, futures.Future[None]] = {}
        self._concluding: futures.Future[None] | None = None
        self._thread = futures.ThreadPoolExecutor(1, "kvblend-load")
        self._blanks: list[str] = []
        for key, shape in shapes.items():
            self.segments[key], is_blank = store.take(key, shape)
            self._blanks += [key] * is_blank
        self._opened = self._thread.submit(self._open) if self._blanks else None
        for index, run in enumerate(self._runs if self._opened else ()):
            self._parts = dict.fromkeys(run, self._thread.submit(self._read, index)) | self._parts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        """All headers are asked for before the first is read, so that the disk fetches them together."""
        with ExitStack() as stack:
            files = {}
            for key in self._blanks:
                with reading(key):
                    files[key] = stack.enter_context(self._store.disk.open(key))
                    announce_header(files[key])
            for key, file in files.items():
                with reading(key):
                    self._readers.append(SegmentReader(file, key, self.segments[key]))
            stack.pop_all()

    def _read(self, index: int) -> None:
        if self._opened:
            self._opened.result()
        started = time.perf_counter()
        for run in self._runs[index + _RUNS_AHEAD if index else 0 : index + _RUNS_AHEAD + 1]:
            for reader in self._readers:
                reader.announce(run)
        damage = None
        for reader in self._readers:
            try:
                self.bytes_read += reader.read(self._runs[index])
            except DamagedSegmentError as error:
                damage = error
        self.seconds_reading += time.perf_counter() - started
        if damage:
            raise damage

    def wait(self, *names: str) -> None:
        """Raises DamagedSegmentError if one of these parts is damaged."""
        for read in self._reads(names):
            read.result()

    def pending(self, *names: str) -> futures.Future[None] | None:
        """A read that `wait` would block for, if there is one."""
        return next((read for read in self._reads(names) if not read.done()), None)

    def _reads(self, names: Sequence[str]) -> list[futures.Future[None]]:
        return [self._parts[name] for name in names] if self._opened else []

    def is_whole(self, key: str) -> bool:
        return key not in self._blanks or any(reader.complete for reader in self._readers if reader.key == key)

    def finish(self) -> futures.Future[None] | None:
        """Lets the segments enter memory. If parts are still being read, it returns the future of that."""
        if not self.pending(*self._parts):
            self._conclude()
            return None
        self._concluding = self._thread.submit(self._conclude)
        self._thread.shutdown(wait=False)
        return self._concluding

    def _conclude(self) -> None:
        try:
            for part in set(self._parts.values()):
                if isinstance(error := part.exception(), DamagedSegmentError):
                    self._store.discard(error)
        finally:
            self._release()

    def close(self) -> None:
        """It does not wait for a read that is under way."""
        if not self._concluding:
            for read in self._parts.values():
                read.cancel()
            if self.pending(*self._parts) or (self._opened and not self._opened.done()):
                self._concluding = self._thread.submit(self._release)
            else:
                self._release()
            self._thread.shutdown(wait=False)

    def _release(self) -> None:
        for reader in self._readers:
            reader.close()
            if reader.complete:
                self._store.remember(reader.key, reader.segment)
