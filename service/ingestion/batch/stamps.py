"""What changes whenever reading a file could give something else."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

import storage
from service.ingestion import readers
from storage.file_stamps import FileStamp

_SECOND = 10**9
_CLOCK_TICK = _SECOND // 20  # a file system's clock stands still for up to a fifth of this


def stamp_of(file: Path) -> str | None:
    """Take it before the file is read. None if the next change might not show in it."""
    try:
        stamp = FileStamp.of(file)
        if stamp.can_be_set_back:
            with file.open("rb") as content:
                return f"{stamp} {hashlib.file_digest(content, 'sha256').hexdigest()}"
    except OSError:
        return None
    return str(stamp) if stamp.shows_next_change(_CLOCK_TICK) else None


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
