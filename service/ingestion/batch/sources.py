"""Which file each stored document came from, and so which ids clash and which documents are stale."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path


class Sources:
    def __init__(self, stored: Iterable[tuple[str, str | None]], paths: Sequence[Path], id_prefix: str) -> None:
        """`stored` has each document's id and source, as they were before this run. An upload's source is no path."""
        self._known = dict(stored)
        self._stored = {name: source for name, source in self._known.items() if source and os.path.isabs(source)}
        self._roots, self._id_prefix = [Path(source_of(path)) for path in paths], id_prefix
        self._ids: set[str] = set()
        self._read: set[str] = set()
        self.troubled: set[str] = set()
        self.barred: set[Path] = set()
        """Files and folders that are there, but are not to be stored."""
        self.moved: set[str] = set()
        self._met: defaultdict[tuple[Path, Path], list[bool]] = defaultdict(list)
        self.left_behind: dict[Path, int] = {}
        """Folders that are gone and may have been this one, with how many documents are still stored from each."""

    def note(self, name: str, source: str) -> None:
        """For a document that has been read."""
        self._ids.add(name)
        self._read.add(source)

    def compare(self, name: str, source: str, *, is_unchanged: bool) -> None:
        """Notes a document that was stored from the same place under another folder."""
        holder = Path(self._stored.get(name, source))
        for root in (
            root for root in self._roots if holder != Path(source) != root and Path(source).is_relative_to(root)
        ):
            inside = Path(source).relative_to(root).parts
            if holder.parts[-len(inside) :] == inside:
                self._met[holder.parents[len(inside) - 1], root].append(is_unchanged)

    def follow_moves(self) -> None:
        """Once all have been compared. A folder that most of another's documents are in is a new checkout of it.

        While the other still exists it takes more to tell, since two folders may well share a licence and a README.
        """
        for (old, new), unchanged in self._met.items():
            own = {name: Path(source) for name, source in self._stored.items() if Path(source).is_relative_to(old)}
            if _is_gone(str(old)):
                is_moved = 2 * len(unchanged) >= len(own)
            else:
                is_moved = 2 * len(unchanged) > max(len(own), 2) and any(unchanged)
            if is_moved:
                self.moved |= own.keys()
                self._stored |= {name: str(new / source.relative_to(old)) for name, source in own.items()}
            elif _is_gone(str(old)):
                self.left_behind[old] = len(own.keys() - self._ids)

    def is_known(self, name: str) -> bool:
        return name in self._known

    def is_stored_from(self, name: str, source: str) -> bool:
        return self._stored.get(name) == source and name not in self.moved

    def holder(self, name: str, source: str) -> str | None:
        """The other file that the id was stored from, if that exists."""
        if (holder := self._stored.get(name, source)) == source or _is_gone(holder):
            return None
        with suppress(OSError):
            if os.path.samefile(_path(holder), _path(source)):
                return None
        return holder

    def stale(self) -> Iterator[str]:
        return (name for name, source in self._stored.items() if self._is_stale(name, Path(source)))

    def _is_stale(self, name: str, source: Path) -> bool:
        file_ids = [
            source.name if source == root else str(source.relative_to(root))
            for root in self._roots
            if source.is_relative_to(root)
        ]
        if name in self._ids or not file_ids or str(source) in self.troubled:
            return False
        # Rules that leave nothing were made to keep a data folder out of git.
        if self._read and not self.barred.isdisjoint([source, *source.parents]):
            return True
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
