"""Spares a sync the files that an earlier one has read, if all that they gave is still stored.

A file's mark is a hash of its stamp, of how it is read, and of the documents that it gave, as the target held them.
The next run makes the hash again from what the target holds then, so a change on either side has the file read.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from service.ingestion.batch.marks import Marks, hash_of, load_marks, save_marks
from service.ingestion.batch.settings import SyncSettings
from service.ingestion.batch.sources import Sources, source_of
from service.ingestion.batch.stamps import stamp_of, stamp_of_readers
from service.ingestion.batch.target import Target
from service.ingestion.estimate import Revision
from service.ingestion.readers.reading import Entry, Problem, Skipped, is_read, read_corpus
from storage.document import Document

_IDS_A_CALL = 1000


@dataclass(frozen=True)
class Unread:
    file: Path
    documents: list[Revision]
    warnings: int


class UnchangedFiles:
    """For one run. As a container, it has the files that must be read."""

    def __init__(self, target: Target, settings: SyncSettings, sources: Sources, marks_file: Path) -> None:
        self._target = target
        self._settings = settings
        self._marks_file = marks_file
        paths = [source_of(path) for path in settings.paths]
        self._reading = hash_of(stamp_of_readers(), paths, settings.source, asdict(settings.fields))
        self._earlier = load_marks(marks_file)
        self._marks = Marks()
        self._held = sources.ids_by_file() if self._earlier else {}
        self._revisions = self._revisions_of([name for ids in self._held.values() for name in ids])
        self._stamps: dict[Path, str | None] = {}
        self._digests = defaultdict[Path, dict[str, str]](dict)
        self._warnings = Counter[Path]()
        self._always_read: set[Path] = set()
        self._bytes_to_compute = 0
        self.unread: dict[Path, Unread] = {}

    def read(self) -> Iterator[Entry | Problem | Skipped]:
        settings = self._settings
        corpus = read_corpus(
            settings.paths, settings.fields, self, gitignore=settings.gitignore, on_repeat=self._note_repeat
        )
        for found in corpus:
            file = Path(source_of(found.file))
            if isinstance(found, Problem) and found.blank is None:
                self._warnings[file] += 1
            elif isinstance(found, Problem) or (isinstance(found, Skipped) and found.is_barred):
                self._always_read.add(file)  # what is blank or barred has a say in pruning
            yield found

    def __contains__(self, path: object) -> bool:
        assert isinstance(path, Path)
        if not is_read(path):
            return True  # it is skipped or refused without being opened
        file = Path(source_of(path))
        if file not in self._stamps:  # paths may overlap
            self._stamps[file] = stamp_of(path)
            self._look_up(file)
        return file not in self.unread

    def note(self, file: Path, document: Document) -> None:
        """For one that has been read, as it is to be stored."""
        self._digests[file][str(document.id)] = document.digest()

    def save(self, troubled: Collection[Path]) -> None:
        """Once the texts are stored. A file with an error gets no mark, and so is read and reported again."""
        left_out = {*troubled, *self.unread, *self._always_read}
        files = [file for file, stamp in self._stamps.items() if stamp and file not in left_out]
        stored = self._revisions_of([name for file in files for name in self._digests[file]])
        for file in files:
            documents = [stored[name] for name in self._digests[file] if name in stored]
            if self._warnings[file] and not documents:
                continue  # it could not be read, which may pass
            if {one.id: one.digest for one in documents} == self._digests[file]:
                self._marks[self._mark(file, documents)] = self._warnings[file]
        save_marks(self._marks_file, self._marks)

    def _note_repeat(self, path: Path) -> None:
        """A document that another file gave first falls to this one when that goes, which only reading shows."""
        self._always_read.add(Path(source_of(path)))

    def _look_up(self, file: Path) -> None:
        """Adds the file to `unread` if its mark is as it was, unless it lacks KV for which there is room."""
        ids = self._held.get(file, [])
        documents = [self._revisions[name] for name in ids if name in self._revisions]
        mark = self._mark(file, documents)
        if mark not in self._earlier or len(documents) < len(ids):
            return
        new_bytes = sum(one.new_bytes for one in documents)
        if new_bytes and self._settings.kv and self._bytes_to_compute < self._room:
            self._bytes_to_compute += new_bytes
            return
        self._marks[mark] = self._earlier[mark]
        self.unread[file] = Unread(file, documents, self._earlier[mark])

    @cached_property
    def _room(self) -> float:
        room = self._target.room()
        return math.inf if room is None else room

    def _mark(self, file: Path, documents: Iterable[Revision]) -> str:
        stored = sorted((one.digest, one.segments_digest) for one in documents)
        return hash_of(self._reading, str(file), self._stamps[file], stored)

    def _revisions_of(self, ids: Sequence[str]) -> dict[str, Revision]:
        parts = (ids[start : start + _IDS_A_CALL] for start in range(0, len(ids), _IDS_A_CALL))
        return {one.id: one for part in parts for one in self._target.revisions(part)}
