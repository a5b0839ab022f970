"""Turns a segment's tensors into a file's bytes, and reads them back.

Files are read with `preadv`, not mapped. That releases the GIL, reads only the parts asked for, and makes a file that
shrinks an error instead of a SIGBUS. Buffers are sized by the caller's shape and never by the header.
"""

import os
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from storage.errors import DamagedSegmentError
from storage.segment import SegmentKV
from storage.segment_format import FORMAT, read_header, reading


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy()


def serialize(key: str, segment: SegmentKV) -> bytes:
    parts = segment.parts()
    checksums = {name: xxhash.xxh3_64_hexdigest(_bytes_of(part).data) for name, part in parts.items()}
    return safetensors.torch.save(parts, {"format": FORMAT, "key": key, **checksums})


class SegmentReader:
    """Takes over an open file, and fills the blank `segment` from it part by part."""

    def __init__(self, file: BinaryIO, key: str, segment: SegmentKV) -> None:
        self.key, self.segment, self._file = key, segment, file
        self._unread = segment.parts()
        try:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # `announce` does the read-ahead
            self._extents = read_header(file.fileno(), key)
            for name, part in self._unread.items():
                found = self._extents.get(name)
                if not found or (found.shape, f"torch.{found.dtype}") != (part.shape, str(part.dtype)):
                    raise DamagedSegmentError(key, f"is misshapen at {name}")
        except BaseException:
            self.close()
            raise

    @property
    def complete(self) -> bool:
        return not self._unread

    def announce(self, names: Iterable[str]) -> None:
        """Lets the system start fetching parts, so that the disk works on many files at once."""
        if hasattr(os, "posix_fadvise"):
            for extent in (self._extents[name] for name in self._unread.keys() & set(names)):
                os.posix_fadvise(self._file.fileno(), extent.offset, extent.size, os.POSIX_FADV_WILLNEED)

    def read(self, name: str) -> int:
        """Reads and checks a part, unless it is in already. Returns the bytes read."""
        if name not in self._unread:
            return 0
        extent, buffer = self._extents[name], _bytes_of(self._unread[name]).data
        with reading(self.key):
            size = os.preadv(self._file.fileno(), [buffer], extent.offset)
        if size != buffer.nbytes or xxhash.xxh3_64_hexdigest(buffer) != extent.checksum:
            raise DamagedSegmentError(self.key, f"fails its checksum at {name}")
        del self._unread[name]
        return size

    def close(self) -> None:
        self._file.close()
