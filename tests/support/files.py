"""Looks at files that a running store may move or remove at any moment."""

from contextlib import suppress


def stats_of(folder, *patterns):
    """By path. A file that goes between its listing and its `stat` is left out."""
    found = {}
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    return found
