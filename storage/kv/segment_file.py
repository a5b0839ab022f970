"""Turns a segment's tensors into a file's bytes, and reads them back.

Files are read with `preadv`, not mapped. That releases the GIL, reads only the parts asked for, and makes a file that
shrinks an error instead of a SIGBUS. Buffers are sized by the caller's shape and never by the header.
"""

import os
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from storage.errors import DamagedSegmentError
from storage.kv.segment import DIGEST_PART, SegmentKV, layer_parts
from storage.kv.segment_format import FORMAT, read_header, reading

_USUAL_HEADER_BYTES = 16 << 10


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy()


class _Buffer(NamedTuple):
    memory: memoryview
    dtype: torch.dtype


def _buffers(segment: SegmentKV) -> dict[str, _Buffer]:
    """As `segment.parts()`. A query opens thousands of parts, and a tensor for each would take longer than its read."""
    kv = _bytes_of(segment.kv).data
    buffers = {DIGEST_PART: _Buffer(_bytes_of(segment.digest_tokens.flatten()).data, torch.int32)}
    for layer, (start, end, (planes, *_), dtype) in enumerate(segment.shape.kv):
        for plane, name in enumerate(layer_parts(layer, planes)):
            size = (end - start) // planes
            buffers[name] = _Buffer(kv[start + plane * size : start + (plane + 1) * size], dtype)
    return buffers


def serialize(key: str, segment: SegmentKV) -> bytes:
    parts = segment.parts()
    checksums = {name: xxhash.xxh3_64_hexdigest(_bytes_of(part).data) for name, part in parts.items()}
    return safetensors.torch.save(parts, {"format": FORMAT, "key": key, **checksums})


def announce_header(file: BinaryIO) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # the announcements do the read-ahead
        os.posix_fadvise(file.fileno(), 0, _USUAL_HEADER_BYTES, os.POSIX_FADV_WILLNEED)


class SegmentReader:
    """Takes over an open file, and fills the blank `segment` from it part by part."""

    def __init__(self, file: BinaryIO, key: str, segment: SegmentKV) -> None:
        self.key, self.segment, self._file = key, segment, file
        self._unread = _buffers(segment)
        try:
            self._extents = read_header(file.fileno(), key)
            for name, part in self._unread.items():
                found = self._extents.get(name)
                if not found or (found.size, f"torch.{found.dtype}") != (part.memory.nbytes, str(part.dtype)):
                    raise DamagedSegmentError(key, f"is misshapen at {name}")
        except BaseException:
            self.close()
            raise

    @property
    def complete(self) -> bool:
        return not self._unread

    def _stretches(self, names: Iterable[str]) -> list[list[str]]:
        """The unread ones among the parts, in lists that each lie end to end in the file and take one system call."""
        stretches: list[list[str]] = []
        end = None
        for name in sorted(self._unread.keys() & set(names), key=lambda name: self._extents[name].offset):
            extent = self._extents[name]
            if extent.offset != end:
                stretches.append([])
            stretches[-1].append(name)
            end = extent.offset + extent.size
        return stretches

    def announce(self, names: Iterable[str]) -> None:
        """Lets the system start fetching parts, so that the disk works on many files at once."""
        if hasattr(os, "posix_fadvise"):
            for stretch in self._stretches(names):
                offset, size = self._extents[stretch[0]].offset, sum(self._extents[name].size for name in stretch)
                os.posix_fadvise(self._file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def read(self, names: Iterable[str]) -> int:
        """Reads and checks the parts that are not in already. Returns the bytes read."""
        total = 0
        for stretch in self._stretches(names):
            buffers = [self._unread[name].memory for name in stretch]
            with reading(self.key):
                size = os.preadv(self._file.fileno(), buffers, self._extents[stretch[0]].offset)
            for name, buffer in zip(stretch, buffers, strict=True):
                size -= buffer.nbytes
                if size < 0 or xxhash.xxh3_64_hexdigest(buffer) != self._extents[name].checksum:
                    raise DamagedSegmentError(self.key, f"fails its checksum at {name}")
                total += buffer.nbytes
                del self._unread[name]
        return total

    def close(self) -> None:
        self._file.close()
