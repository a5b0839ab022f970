"""Lets go of a checkpoint's mapped pages once they have been read, so that they do not add up in memory.

Without this, loading the default model in int4 peaks at 1.5 GB of resident memory in place of 0.8.
"""

import ctypes
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

_MAPS = Path("/proc/self/smaps")
_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ (\d+).*?^Anonymous: +(\d+)", re.MULTILINE | re.DOTALL)


class Mappings:
    """Those that hold these addresses. Its owner keeps them mapped."""

    def __init__(self, addresses: Iterable[int]) -> None:
        wanted = set(addresses)
        self._ranges: list[range] = []
        for start, end, inode, changed in _MAPPING.findall(_MAPS.read_bytes() if _MAPS.exists() else b""):
            span = range(int(start, 16), int(end, 16))
            # Only an unchanged page of a file comes back as it was.
            if int(inode) and not int(changed) and any(address in span for address in wanted):
                self._ranges.append(span)

    def release(self) -> None:
        for span in self._ranges:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(span.start), ctypes.c_size_t(len(span)), mmap.MADV_DONTNEED)
