"""Which file each stored document came from, and so which documents a run may replace or delete."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from service.ingestion.batch.settings import SyncSettings
from service.ingestion.batch.target import Held
from service.ingestion.readers.ocr import is_picture
from service.ingestion.readers.reading import holds_documents
from storage.document import WITH_ROWS
from storage.origins import clash, describe, given_source


class Sources:
    """For one run. It only plans: the store checks each document's origin again as it writes."""

    def __init__(self, stored: Iterable[Held], settings: SyncSettings) -> None:
        """`stored` has the documents as they were before this run."""
        self._stored = {held.id: held for held in stored}
        self._settings = settings
        self._roots = [Path(source_of(path)) for path in settings.paths]
        self._named = None if settings.source is None else given_source(settings.source)
        self._is_one_file = not settings.paths[0].is_dir()
        self._named_folder = self._roots[0].parent if self._is_one_file else self._roots[0]
        self._file_of_id: dict[str, Path] = {}
        self._read: set[Path] = set()
        self._emptied: set[Path] = set()
        self._is_vacant = cache(self._look_if_vacant)
        self.troubled: set[Path] = set()
        """The files that gave an error. Nothing that came from them is pruned."""
        self.barred: set[Path] = set()
        """Files and folders that are there, but are not to be stored."""

    def origin_of(self, file: Path) -> str:
        if self._named is None:
            return str(file)
        return f"{self._named}{file.relative_to(self._named_folder)}"

    def note(self, name: str, file: Path) -> None:
        """For a document that has been read."""
        self._file_of_id[name] = file
        self._read.add(file)

    def note_unread(self, name: str, file: Path) -> None:
        """For a document whose file is known to have it still."""
        self._file_of_id.setdefault(name, file)

    def ids_by_file(self) -> dict[Path, list[str]]:
        """Of the stored documents that came from under the run's paths."""
        ids = defaultdict[Path, list[str]](list)
        for held in self._stored.values():
            file = self._file_of(held)
            if file is not None:
                ids[file].append(held.id)
        return {file: own for file, own in ids.items() if any(map(file.is_relative_to, self._roots))}

    def note_blank(self, file: Path, *, is_whole: bool) -> None:
        """For a file, or a row of it, that has been read and has no text."""
        self._read.add(file)
        if is_whole:
            self._emptied.add(file)

    def held(self, name: str) -> Held | None:
        return self._stored.get(name)

    def may_replace(self, held: Held, file: Path) -> bool:
        """Once all files have been read. Within a folder, an id may pass on from a file that no longer has it."""
        holder = self._file_of(held)
        if holder is None:
            return False
        if holder == file or self._is_in_named_source_of_one_file(held):
            return True
        if self._is_stale(held) and (self._settings.prune or self._share_a_root(holder, file)):
            return True
        with suppress(OSError, ValueError):
            return not self._is_named(held) and os.path.samefile(path_of(holder), path_of(file))
        return False

    def refusal(self, held: Held, file: Path) -> str:
        holder = self._file_of(held)
        if holder is not None and self._share_a_root(holder, file):
            taken = f"the id {held.id!r} belongs to {describe(held.origin)}"
            if self._is_in_emptied_subfolder(holder):
                way_out = "If the file has moved, remove the empty folder"
                return f"{taken}, whose folder is empty, as if it were not mounted. {way_out}"
            return f"{taken}. Change one of the ids, or store each file apart, with --id-prefix"
        return clash(held.id, held.origin, self._file_ids(file)[0])

    def to_delete(self) -> Iterator[Held]:
        """The documents of emptied files, and with `prune` those whose file is gone or was read whole without them."""
        for held in self._stored.values():
            if held.id in self._file_of_id:
                continue
            if self._is_emptied(held) or (self._settings.prune and self._is_stale(held)):
                yield held

    def spared(self) -> dict[Path, int]:
        """Each folder that looks like an unmounted share, and how many documents came from it."""
        counts = Counter(self._emptied_subfolders)
        for root in filter(self._is_vacant, self._roots):
            files = map(self._file_of, self._stored.values())
            counts[root] = sum(1 for file in files if file is not None and file.is_relative_to(root))
        return {folder: count for folder, count in counts.items() if count > 0}

    def way_out(self, spared: Path) -> str:
        """What the user can do to have a spared folder's documents go."""
        return "delete them or their collection" if spared in self._roots else "remove the empty folder"

    def rows_left(self) -> Iterator[Path]:
        """The emptied files whose rows are still stored."""
        if self._emptied:
            files = {self._file_of(held) for held in self._stored.values() if not self._is_emptied(held)}
            yield from sorted(self._emptied & files)

    def _is_named(self, held: Held) -> bool:
        return self._named is not None and held.origin is not None and held.origin.startswith(self._named)

    def _is_in_named_source_of_one_file(self, held: Held) -> bool:
        """As with an upload, the source's other files cannot be seen, and the name is the user's word for it."""
        return self._is_one_file and self._is_named(held)

    def _file_of(self, held: Held) -> Path | None:
        """Where its file would be on this machine, unless it is of a source with another name."""
        if held.origin is None:
            return None
        if self._is_named(held):
            return self._named_folder / held.origin.removeprefix(str(self._named))
        return Path(held.origin) if held.origin.startswith("/") else None

    def _share_a_root(self, one: Path, other: Path) -> bool:
        return any(one.is_relative_to(root) and other.is_relative_to(root) for root in self._roots)

    def _file_ids(self, file: Path) -> list[str]:
        """The id that each of the run's paths would give it."""
        roots = (root for root in self._roots if file.is_relative_to(root))
        return [file.name if file == root else str(file.relative_to(root)) for root in roots]

    def _is_emptied(self, held: Held) -> bool:
        """Emptying a file is an edit of its document. Rows that have gone from a table are left to `prune`."""
        file = self._file_of(held) if self._emptied else None
        if file is None or file not in self._emptied:
            return False
        return not file.name.lower().endswith(WITH_ROWS) or held.id.endswith(file.name)

    def _is_stale(self, held: Held) -> bool:
        """Whether its file is surely gone or barred, or has been read. It is for an id that the file did not give."""
        file = self._file_of(held)
        if file is None or file in self.troubled:
            return False
        roots = [root for root in self._roots if file.is_relative_to(root)]
        if not roots:
            return False
        if file in self._read:
            return not self._is_from_wider_root(held.id, file)
        is_barred = not self.barred.isdisjoint([file, *file.parents])
        is_out = is_barred or _is_gone(path_of(file))
        return is_out and not any(map(self._is_vacant, roots)) and not self._is_in_emptied_subfolder(file)

    def _is_in_emptied_subfolder(self, file: Path) -> bool:
        return any(folder in self._emptied_subfolders for folder in file.parents)

    @cached_property
    def _emptied_subfolders(self) -> dict[Path, int]:
        """Those that have nothing in them, as where a share is not mounted, with how many documents came from each.

        One that gave a single document is not among them, since deleting a folder's only file looks the same.
        """
        files = filter(None, map(self._file_of, self._stored.values()))
        by_folder = Counter(file.parent for file in files)
        counts = Counter[Path]()
        for folder, count in by_folder.items():
            roots = [root for root in self._roots if folder.is_relative_to(root)]
            if roots and not any(map(self._is_vacant, roots)):
                for enclosing in (folder, *folder.parents):
                    if enclosing in roots:
                        break
                    counts[enclosing] += count
        return {folder: count for folder, count in counts.items() if count > 1 and _is_empty(path_of(folder))}

    def _is_from_wider_root(self, name: str, file: Path) -> bool:
        """A run over a part of a folder leaves the ids that a run over all of it gave."""
        stem = re.sub(r"#\d+$", "", name.removeprefix(self._settings.fields.id_prefix))
        return str(file).endswith(f"/{stem}") and len(stem) > max(map(len, self._file_ids(file)))

    def _look_if_vacant(self, root: Path) -> bool:
        path = path_of(root)
        if path.is_file() or holds_documents(path, gitignore=self._settings.gitignore):
            return False
        files = {*self._file_of_id.values(), *filter(None, map(self._file_of, self._stored.values()))}
        scans = (file for file in files if is_picture(file.name) and file.is_relative_to(root))
        return not any(os.path.isfile(path_of(file)) for file in scans)


def source_of(file: Path) -> str:
    """Bytes that are no text are spelled as escapes."""
    return os.path.abspath(file).encode(errors="backslashreplace").decode()


def path_of(source: Path | str) -> Path:
    """Undoes `source_of`."""
    return Path(re.sub(r"\\u(dc[0-9a-f]{2})", lambda found: chr(int(found[1], 16)), str(source)))


def _is_empty(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return not any(entries)
    except (OSError, ValueError):
        return False


def _is_gone(file: Path) -> bool:
    """A file that merely cannot be reached is not gone, and nor is one behind a link that leads nowhere."""
    try:
        os.lstat(file)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return not any(os.path.islink(folder) and not os.path.exists(folder) for folder in file.parents)
    except OSError:
        return False
    return False
