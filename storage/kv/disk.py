"""Measures the disk under a store."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

_TRIAL_BYTES = 8 << 20
_ASSUMED_RATE = 100e6


def read_rate(folder: Path) -> float:
    """Bytes a second past the page cache. A disk that cannot take the trial file is assumed to be slow."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(os.urandom(min(_TRIAL_BYTES, shutil.disk_usage(folder).free // 8)))  # others write meanwhile
        os.fsync(file.fileno())
        _uncache(file.fileno())
        started = time.perf_counter()
        if size := len(os.pread(file.fileno(), _TRIAL_BYTES, 0)):
            return size / (time.perf_counter() - started)
    return _ASSUMED_RATE


def drop_page_cache(paths: Iterable[Path]) -> None:
    """Makes the next reads of these files come from the disk. macOS has no way to, and there it does nothing."""
    for path in paths:
        with path.open("rb") as file:
            _uncache(file.fileno())


def _uncache(descriptor: int) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
