"""Brings a collection in line with a corpus: first the texts, then their vectors, and last the KV that fits."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from service.ingestion.batch.filling import Report, fill_kv
from service.ingestion.batch.groups import TEXT_GROUP, Item, Spool, in_groups, in_halves
from service.ingestion.batch.settings import SyncSettings
from service.ingestion.batch.sources import Sources, path_of, source_of
from service.ingestion.batch.target import Target
from service.ingestion.batch.unchanged import UnchangedFiles, Unread
from service.ingestion.estimate import Estimate, Revision, Stored
from service.ingestion.readers.reading import Entry, Problem, Skipped, read_corpus
from storage.origins import describe

_SKIPPED_NAMED = 1000
_LOG_SECONDS = 10

log = logging.getLogger(__name__)


@dataclass
class Summary:
    documents: int = 0
    unchanged: int = 0
    stored: int = 0
    pruned: int = 0
    skipped_files: int = 0
    characters: int = 0
    tokens: int = 0
    tokens_to_compute: int = 0
    tokens_left_to_demand: int = 0
    bytes: int = 0
    """What the corpus's KV takes in all. Segments that documents share are counted for each."""
    bytes_to_write: int = 0
    room_bytes: int | None = None
    seconds_to_compute: int | None = None
    """Only in a dry run."""
    errors: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[dict[str, Any]] = field(default_factory=list)
    pruned_ids: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


class Sync:
    """One run."""

    def __init__(self, target: Target, settings: SyncSettings, report: Report) -> None:
        self._target = target
        self._settings = settings
        self._report = report
        self._summary = Summary()
        self._sources = Sources(target.held(), settings)
        self._logged = time.monotonic()
        self._unchanged: UnchangedFiles | None = None
        self._unread_documents: dict[str, Revision] = {}
        self.refused: set[Path] = set()
        """The files with an id that belongs to another."""
        self.spared: set[Path] = set()
        """The folders that were not pruned, since they look like unmounted shares."""

    def files_to_read(self) -> Iterator[Entry | Problem | Skipped]:
        """The corpus, without the files that are known to be stored as they are. The summary still counts those."""
        settings = self._settings
        if settings.marks_file is None:
            return read_corpus(settings.paths, settings.fields, gitignore=settings.gitignore)
        self._unchanged = UnchangedFiles(self._target, settings, self._sources, settings.marks_file)
        return self._unchanged.read()

    def run(self, corpus: Iterable[Entry | Problem | Skipped]) -> Summary:
        with closing(Spool()) as lacking_kv:
            summary = self.store_texts(corpus, lacking_kv)
            if not self._settings.dry_run:
                if summary.stored:
                    log.info("All documents can be found by keyword now. What follows may be interrupted.")
                self._target.embed()
                fill_kv(self._target, lacking_kv, self._settings.spread, self._fail)
        return summary

    def store_texts(self, corpus: Iterable[Entry | Problem | Skipped], lacking_kv: Spool) -> Summary:
        """It adds to `lacking_kv` the documents whose KV is to be computed."""
        with closing(Spool()) as to_update, closing(Spool()) as stored:
            for group in in_groups(self._items(corpus), TEXT_GROUP):
                self._add_or_compare(group, to_update, stored)
            if self._unchanged:
                for unread in self._unchanged.unread.values():
                    self._count_unread(unread)
            # Only when all files have been read is it known whether an id may pass from one to another.
            for group in in_groups(self._unless_taken(to_update), TEXT_GROUP):
                self._fail(*in_halves(group, partial(self._update, stored)))
            self._prune()
            self._plan_kv(stored, lacking_kv)
        if self._unchanged and not self._settings.dry_run:
            self._unchanged.save(self._sources.troubled)
        return self._summary

    def _items(self, corpus: Iterable[Entry | Problem | Skipped]) -> Iterator[Item]:
        for found in corpus:
            file = Path(source_of(found.file))
            if isinstance(found, Skipped):
                self._skip(found, file)
            elif isinstance(found, Problem) and found.blank:
                self._sources.note_blank(file, is_whole=found.blank == "file")
                self._tell(replace(found, is_warning=found.blank == "file"))
            elif isinstance(found, Problem):
                self._fail(found)
            else:
                self._sources.note(str(found.document.id), file)
                document = replace(found.document, source=str(file), origin=self._sources.origin_of(file))
                if self._unchanged:
                    self._unchanged.note(file, document)
                yield Item(document, found.line)

    def _skip(self, found: Skipped, file: Path) -> None:
        self._summary.skipped_files += 1
        if self._summary.skipped_files <= _SKIPPED_NAMED:
            self._summary.skipped.append(str(file))
        if found.is_barred:
            self._sources.barred.add(file)
        if found.is_empty:
            self._sources.note_blank(file, is_whole=True)

    def _add_or_compare(self, group: Sequence[Item], to_update: Spool, stored: Spool) -> None:
        """New documents are stored at once. Comparing them first would cut them twice, which is most of the work."""
        new = []
        others = []
        for item in group:
            if self._settings.dry_run or self._sources.held(str(item.document.id)):
                others.append(item)
            else:
                new.append(item)
        if new:
            self._fail(*in_halves(new, partial(self._add, stored)))
        if others:
            self._fail(*in_halves(others, partial(self._compare, to_update)))
        if time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            done = self._summary
            log.info("%s documents so far, with %.1f MB of text.", f"{done.documents:,}", done.characters / 1e6)

    def _count(self, item: Item, found: Estimate | Stored) -> None:
        self._summary.documents += 1
        self._summary.characters += len(item.document.text)
        self._summary.tokens += found.tokens
        self._summary.bytes += found.bytes

    def _count_unread(self, unread: Unread) -> None:
        for document in unread.documents:
            self._sources.note_unread(document.id, unread.file)
            self._unread_documents[document.id] = document
            self._count_unchanged(document, +1)
            self._summary.tokens_left_to_demand += document.new_tokens
        if unread.warnings:
            message = "is unchanged, and had a warning when it was read. To see that again, touch the file"
            self._tell(Problem(unread.file, None, message, is_warning=True))
        elif not unread.documents:
            self._skip(Skipped(unread.file), unread.file)

    def _count_unchanged(self, document: Revision, times: int) -> None:
        self._summary.documents += times
        self._summary.unchanged += times
        self._summary.characters += times * document.characters
        self._summary.tokens += times * document.tokens
        self._summary.bytes += times * document.bytes

    def _add(self, stored: Spool, group: Sequence[Item]) -> None:
        for item, found in zip(group, self._target.store([item.document for item in group]), strict=True):
            self._count(item, found)
            self._summary.stored += 1
            new = found.tokens - found.kv_tokens
            if new:
                stored.add(replace(item, new_tokens=new, new_bytes=found.bytes * new // found.tokens))

    def _compare(self, to_update: Spool, group: Sequence[Item]) -> None:
        for item, found in zip(group, self._target.estimate([item.document for item in group]), strict=True):
            self._count(item, found)
            if found.unchanged:
                self._summary.unchanged += 1
            compared = replace(item, is_unchanged=found.unchanged)
            if found.new_tokens or not self._is_as_stored(compared):
                size = found.missing_bytes * found.new_tokens // max(found.missing_tokens, 1)
                to_update.add(replace(compared, new_tokens=found.new_tokens, new_bytes=size))

    def _is_as_stored(self, item: Item) -> bool:
        held = self._sources.held(str(item.document.id))
        if held is None or not item.is_unchanged:
            return False
        return (held.origin, held.source) == (item.document.origin, item.document.source)

    def _unless_taken(self, items: Iterable[Item]) -> Iterator[Item]:
        """An id may belong to another file."""
        for item in items:
            held, file = self._sources.held(str(item.document.id)), Path(str(item.document.source))
            if held is None or held.origin == item.document.origin:
                yield item
            elif item.is_unchanged and held.id in self._unread_documents:  # an identical repeat counts once
                self.refused.add(path_of(file))
                self._count_unchanged(self._unread_documents[held.id], -1)
            elif self._sources.may_replace(held, file):
                yield replace(item, document=replace(item.document, replaces=held.origin))
            elif item.is_unchanged:
                self.refused.add(path_of(file))
                message = f"{held.id!r} is stored with the same content, and still belongs to {describe(held.origin)}"
                self._tell(item.problem(message, is_warning=True))
            else:
                self.refused.add(path_of(file))
                self._summary.documents -= 1
                self._fail(item.problem(self._sources.refusal(held, file)))

    def _update(self, stored: Spool, group: Sequence[Item]) -> None:
        documents = [item.document for item in group if not self._is_as_stored(item)]
        if documents and not self._settings.dry_run:
            self._target.store(documents)
            self._summary.stored += sum(1 for item in group if not item.is_unchanged)
        for item in group:
            if item.new_tokens:
                stored.add(item)

    def _prune(self) -> None:
        for held in list(self._sources.to_delete()):
            if self._settings.dry_run or self._target.delete(held):
                self._summary.pruned += 1
                self._summary.pruned_ids.append(held.id)
        if self._settings.prune:
            for folder, count in self._sources.spared().items():
                self.spared.add(path_of(folder))
                message = f"holds no documents, as if it were not mounted, so the {count:,} from it are not pruned"
                self._tell(Problem(folder, None, f"{message}. If they are to go, {self._sources.way_out(folder)}"))
        else:
            for file in self._sources.rows_left():
                self._tell(Problem(file, None, "its earlier rows stay until a run with --prune", is_warning=True))

    def _fitting(self, items: Iterable[Item]) -> Iterator[Item]:
        """The first ones, for as long as there is room. The last may fit only in part."""
        if not self._settings.kv:
            return
        room = math.inf if self._summary.room_bytes is None else self._summary.room_bytes
        for item in items:
            if room <= 0:
                return
            share = min(1, room / max(item.new_bytes, 1))
            room -= item.new_bytes
            yield replace(item, new_tokens=int(share * item.new_tokens), new_bytes=int(share * item.new_bytes))

    def _plan_kv(self, items: Spool, lacking_kv: Spool) -> None:
        summary = self._summary
        summary.room_bytes = self._target.room()
        for item in self._fitting(items):
            lacking_kv.add(item)
            summary.tokens_to_compute += item.new_tokens
            summary.bytes_to_write += item.new_bytes
        summary.tokens_left_to_demand += sum(item.new_tokens for item in items) - summary.tokens_to_compute
        if self._settings.dry_run and summary.tokens_to_compute:
            summary.seconds_to_compute = math.ceil(summary.tokens_to_compute / self._target.tokens_per_second())

    def _fail(self, *problems: Problem) -> None:
        """After an error, nothing that came from its file is pruned."""
        for problem in problems:
            if not problem.is_warning:
                self._sources.troubled.add(Path(source_of(problem.file)))
            self._tell(problem)

    def _tell(self, problem: Problem) -> None:
        told = {"file": source_of(problem.file), "line": problem.line, "message": problem.message}
        if problem.is_warning:
            self._summary.warnings.append(told)
        else:
            self._summary.errors.append(told)
        self._report(problem)
