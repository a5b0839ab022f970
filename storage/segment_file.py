"""Segment files: safetensors, with a format version, the key and a checksum per part in the metadata.

They are read with `preadv`, not mapped. That releases the GIL, reads only the parts asked for, and makes a file that
shrinks an error instead of a SIGBUS. Buffers are sized by the caller's shape and never by the header.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from storage.durable import write_atomically
from storage.errors import DamagedSegmentError
from storage.segment import SegmentKV, SegmentShape

FORMAT = "kvblend-segment-1"
_MAX_HEADER_BYTES = 1 << 20


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy()


def write_segment(path: Path, key: str, segment: SegmentKV) -> None:
    parts = segment.parts()
    checksums = {name: xxhash.xxh3_64_hexdigest(_bytes_of(part).data) for name, part in parts.items()}
    write_atomically(path, safetensors.torch.save(parts, {"format": FORMAT, "key": key, **checksums}))


class SegmentReader:
    """An open file that fills `segment` part by part."""

    def __init__(self, path: Path, key: str, shape: SegmentShape) -> None:
        self.key = key
        self.segment = SegmentKV.blank(shape)
        self._unread = self.segment.parts()
        with self._reading():
            self._file = path.open("rb", buffering=0)
        try:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # `announce` does the read-ahead
            with self._reading():
                self._extents = self._read_header()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DamagedSegmentError(self.key, f"cannot be read: {error.strerror}", lasting=False) from error

    def _read_header(self) -> dict[str, tuple[int, str]]:
        """Each part's offset in the file and its checksum."""
        try:
            length = int.from_bytes(self._file.read(8), "little")
            header = json.loads(self._file.read(min(length, _MAX_HEADER_BYTES)))
            metadata = header["__metadata__"]
            if (metadata["format"], metadata["key"]) != (FORMAT, self.key):
                raise DamagedSegmentError(self.key, "holds another format or key")
            size = os.fstat(self._file.fileno()).st_size
            extents = {}
            for name, part in self._unread.items():
                offset = 8 + length + int(header[name]["data_offsets"][0])
                if header[name]["shape"] != list(part.shape) or not 0 <= offset <= size - part.nbytes:
                    raise DamagedSegmentError(self.key, f"is cut short or misshapen at {name}")
                extents[name] = (offset, metadata[name])
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise DamagedSegmentError(self.key, "has an unreadable header") from error
        return extents

    @property
    def complete(self) -> bool:
        return not self._unread

    def announce(self, names: Iterable[str]) -> None:
        """Lets the system start fetching parts, so that the disk works on many files at once."""
        if hasattr(os, "posix_fadvise"):
            for name in self._unread.keys() & set(names):
                offset, size = self._extents[name][0], self._unread[name].nbytes
                os.posix_fadvise(self._file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def read(self, name: str) -> int:
        """Reads and checks a part, unless it is in already. Returns the bytes read."""
        if name not in self._unread:
            return 0
        offset, checksum = self._extents[name]
        buffer = _bytes_of(self._unread[name]).data
        with self._reading():
            size = os.preadv(self._file.fileno(), [buffer], offset)
        if size != buffer.nbytes or xxhash.xxh3_64_hexdigest(buffer) != checksum:
            raise DamagedSegmentError(self.key, f"fails its checksum at {name}")
        del self._unread[name]
        return size

    def close(self) -> None:
        self._file.close()
