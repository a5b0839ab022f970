"""Which file each stored document came from, and so which ids clash and which documents are stale."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path


class Sources:
    def __init__(self, stored: Iterable[tuple[str, str | None]], id_prefix: str) -> None:
        """`stored` has each document's id and source, as they were before this run. An upload's source is no path."""
        self._stored = {name: source for name, source in stored if source and os.path.isabs(source)}
        self._id_prefix = id_prefix
        self._ids: set[str] = set()
        self._read: set[str] = set()
        self.troubled: set[str] = set()

    def note(self, name: str, source: str) -> str | None:
        """For a document that has been read. Returns the other file that its id was stored from, if that exists."""
        self._ids.add(name)
        self._read.add(source)
        if (holder := self._stored.get(name, source)) == source or _is_gone(holder):
            return None
        with suppress(OSError):
            if os.path.samefile(_path(holder), _path(source)):
                return None
        return holder

    def stale(self, paths: Sequence[Path]) -> Iterator[str]:
        roots = [Path(source_of(path)) for path in paths]
        return (name for name, source in self._stored.items() if self._is_stale(name, Path(source), roots))

    def _is_stale(self, name: str, source: Path, roots: Sequence[Path]) -> bool:
        file_ids = [
            source.name if source == root else str(source.relative_to(root))
            for root in roots
            if source.is_relative_to(root)
        ]
        if name in self._ids or not file_ids or str(source) in self.troubled:
            return False
        # A run over a part of a folder leaves the ids that a run over all of it gave.
        stem = re.sub(r"#\d+$", "", name.removeprefix(self._id_prefix))
        from_wider_root = str(source).endswith(f"/{stem}") and len(stem) > max(map(len, file_ids))
        return _is_gone(str(source)) or (str(source) in self._read and not from_wider_root)


def source_of(file: Path) -> str:
    """Bytes that are no text are spelled as escapes."""
    return os.path.abspath(file).encode(errors="backslashreplace").decode()


def _path(source: str) -> str:
    return re.sub(r"\\u(dc[0-9a-f]{2})", lambda found: chr(int(found[1], 16)), source)


def _is_gone(source: str) -> bool:
    """A file that merely cannot be reached is not gone."""
    try:
        os.lstat(_path(source))
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError | ValueError)
    return False
