"""Finds the files in a folder, in a fixed order."""

import os
from collections.abc import Iterator
from pathlib import Path

from service.ingestion.readers.records import Problem

_HIDDEN_AND_LOCKS = (".", "~$")


def is_store(folder: Path) -> bool:
    return os.path.isfile(folder / "catalog.sqlite")


def files_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path | Problem]:
    """Follows links, except those that lead back up. A broken link is given as a file, so that it gets reported."""
    real = Path(os.path.realpath(folder))
    if is_store(folder) or any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        yield Problem(folder, None, f"the folder cannot be listed: {error.strerror}")
        return
    for path in (folder / name for name in names if not name.startswith(_HIDDEN_AND_LOCKS)):
        if os.path.isdir(path):
            yield from files_under(path, (*ancestors, real))
        elif os.path.isfile(path) or not os.path.exists(path):
            yield path
