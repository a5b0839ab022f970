"""Temporary files that hold users' text, and so must not outlive a process that is killed."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def removed_afterwards(path: Path) -> Iterator[None]:
    """A shell removes it once a pipe closes, which that also does if this process is killed."""
    command = ["/bin/sh", "-c", 'read -r _; rm -rf -- "$0"', str(path.absolute())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


@contextmanager
def taken(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if another process has taken it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    with taken(folder), removed_afterwards(folder):
        yield folder


def clear_scratch(prefix: str) -> None:
    """Removes the folders that are left when a whole container or machine goes down."""
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*/"):
        with suppress(OSError), taken(folder):
            shutil.rmtree(folder)
