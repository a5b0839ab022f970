"""Notices which files have changed. It asks the disk, which also works on network drives and in containers."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from service.ingestion.readers.walking import files_under

_POLL_SECONDS = 1

Stamps = dict[Path, tuple[int, int, int]]


def stamps(paths: Sequence[Path], *, gitignore: bool = True) -> Stamps:
    found = Stamps()
    for root in (Path(os.path.abspath(path)) for path in paths):
        for file in files_under(root, gitignore=gitignore) if root.is_dir() else [root]:
            if isinstance(file, Path):
                with suppress(OSError):
                    stat = file.stat()
                    found[Path(os.path.abspath(file))] = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return found


def changes(paths: Sequence[Path], synced: Stamps, *, gitignore: bool = True) -> Iterator[set[Path]]:
    """For ever: the files that are new or changed, once all have stayed as they are for a moment.

    The set is empty if files have only gone. A path that is missing altogether is waited for, as during a checkout.
    """
    last = synced
    while True:
        time.sleep(_POLL_SECONDS)
        before, last = last, stamps(paths, gitignore=gitignore)
        if synced != last == before and all(path.exists() for path in paths):
            yield {file for file, stamp in last.items() if synced.get(file) != stamp}
            synced = last
