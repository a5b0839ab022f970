"""The profiles that servers have tuned, by the fingerprint of their model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from storage.durable import make_folder, write_atomically
from storage.errors import writing_to_disk


class Profiles:
    """In a store's folder."""

    def __init__(self, store: Path) -> None:
        self._folder = store / "profiles"

    def _path(self, fingerprint: str) -> Path:
        return self._folder / f"{fingerprint[:16]}.json"

    def get(self, fingerprint: str) -> bytes | None:
        with suppress(OSError):
            return self._path(fingerprint).read_bytes()
        return None

    def put(self, fingerprint: str, content: bytes) -> None:
        with writing_to_disk():
            write_atomically(self._path(fingerprint), content)

    @contextmanager
    def claim(self, fingerprint: str) -> Iterator[bool]:
        """Whether this process is the one to tune the model. A claim ends with its holder."""
        lock = filelock.FileLock(self._path(fingerprint).with_suffix(".lock"), blocking=False, thread_local=False)
        with ExitStack() as stack:
            with writing_to_disk(), suppress(filelock.Timeout):
                make_folder(self._folder)
                stack.enter_context(lock)
            yield lock.is_locked
