"""Tunes glibc's allocator for a process that takes and frees hundreds of megabytes per request."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Call it before any thread starts.

    By default each large tensor is mapped anew, and faulting in a request's KV takes longer than reading it from an
    SSD. One arena is needed because the others cannot hold a block of over 64 MB.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 1 << 30)):
            ctypes.CDLL(None).mallopt(setting, value)


def release_freed_memory() -> None:
    """Returns what is free to the system, for work whose temporaries will not be needed again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
