"""Looks at files that a running store may move or remove at any moment."""

import subprocess
from contextlib import suppress


def stats_of(folder, *patterns):
    """By path. A file that goes between its listing and its `stat` is left out."""
    found = {}
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    return found


def holds(folder, text):
    """By another process, since closing a file here would drop this one's locks on it.

    It looks twice, as a checkpoint may move the text from SQLite's log to a file that the first look has passed.
    """
    return subprocess.run(["grep", "-rqF", "--", text, folder, folder], check=False).returncode == 0
