"""What changes whenever reading a file could give something else."""

import hashlib
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import storage
from service.ingestion import readers

_SECOND = 10**9
_CLOCK_TICK = _SECOND // 20  # a file system's clock stands still for up to a fifth of this


def stamp_of(file: Path) -> str | None:
    """Take it before the file is read. None if the next change might not show in it."""
    try:
        now, stat = time.time_ns(), file.stat()
        stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        if stat.st_ctime_ns % (_SECOND // 100) == 0:  # such as FAT and SFTP, where a program can set all times back
            with file.open("rb") as content:
                return f"{stamp} {hashlib.file_digest(content, 'sha256').hexdigest()}"
    except OSError:
        return None
    return stamp if now - stat.st_ctime_ns > _CLOCK_TICK else None


def stamp_of_readers() -> str:
    """Their code, since a checkout keeps its version number, and the version of every installed package."""
    digest = hashlib.sha256(sys.version.encode())
    for package in (readers, storage):
        for file in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes())
    for folder in sys.path:
        with suppress(OSError):
            installed = sorted(name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info")))
            digest.update(os.fsencode("".join(installed)))
    return digest.hexdigest()
