"""Tunes glibc's allocator and Python's collector for a process that takes and frees much memory per request."""

import atexit
import ctypes
import gc
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_USUAL_THRESHOLDS, _WHILE_IMPORTING = gc.get_threshold(), 200_000


def keep_freed_memory() -> None:
    """Call it before any thread starts.

    By default each large tensor is mapped anew, and faulting in a request's KV takes longer than reading it from an
    SSD. One arena is needed because the others cannot hold a block of over 64 MB.
    """
    if _GLIBC:
        for setting, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 1 << 30)):
            _GLIBC.mallopt(setting, value)


def put_off_collection() -> None:
    """Until `resume_collection`. Importing torch and transformers spends a quarter of its time in the collector."""
    gc.set_threshold(_WHILE_IMPORTING)
    atexit.register(gc.freeze)  # or leaving takes another second


def resume_collection() -> None:
    """Call it before there are large tensors, which cycles would keep."""
    gc.set_threshold(*_USUAL_THRESHOLDS)


def freeze_loaded_objects() -> None:
    """Call it once the model is loaded. A full collection of torch's and transformers' objects stalls a request."""
    gc.collect()
    gc.freeze()


def release_freed_memory() -> None:
    """Returns what is free to the system, for work whose temporaries will not be needed again."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
