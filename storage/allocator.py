"""Tunes glibc's allocator and Python's collector for a process that takes and frees much memory per request."""

import atexit
import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_LARGE_BLOCK, _MOST_MAPPED = 1 << 20, 1 << 16
_USUAL_THRESHOLDS, _WHILE_IMPORTING = gc.get_threshold(), 200_000

_text_work, _counting = 0, threading.RLock()  # the collector may end an abandoned request at any point


def keep_freed_memory() -> None:
    """Call it before any thread starts.

    By default each large tensor is mapped anew, and faulting in a request's KV takes longer than reading it from an
    SSD. One arena is needed because the others cannot hold a block of over 64 MB.
    """
    _set(_M_ARENA_MAX, 1)
    _set(_M_MMAP_MAX, 0)
    _set(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
    _set(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def returning_large_blocks() -> Iterator[None]:
    """For work on texts that may be long. Any thread may use it, also as a decorator.

    A text is copied several times, each in another size, and the heap would keep the room of them all. Meanwhile a
    large block for which the heap has no room is mapped, and goes back to the system when it is freed.
    """
    _count_text_work(1)
    try:
        yield
    finally:
        _count_text_work(-1)


def make_way_for(size: int) -> None:
    """Before JSON of so many bytes is parsed, which can take eight times as many, in blocks that fit no gap."""
    if size > 16 * _LARGE_BLOCK:
        release_freed_memory()


def _count_text_work(change: int) -> None:
    global _text_work
    with _counting:
        _text_work += change
        _set(_M_MMAP_MAX, _MOST_MAPPED if _text_work else 0)


def _set(setting: int, value: int) -> None:
    if _GLIBC:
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
