"""Brings a collection in line with a corpus: first the texts, then their vectors, and last the KV that fits."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from service.ingestion.batch.groups import (
    KV_GROUP,
    TEXT_GROUP,
    GroupResult,
    Item,
    Spool,
    fill_group,
    in_groups,
    in_halves,
)
from service.ingestion.batch.sources import Sources, source_of
from service.ingestion.batch.target import Target
from service.ingestion.estimate import Estimate, Stored
from service.ingestion.readers.reading import Entry, Problem, Skipped
from service.progress import progress_bar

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


Spread = Callable[[Iterable[list[Item]], int], Iterable[GroupResult]]
"""Has other processes compute some groups, and is told how many those are."""


@dataclass(frozen=True)
class SyncSettings:
    paths: Sequence[Path]
    id_prefix: str = ""
    dry_run: bool = False
    """It then changes nothing, and counts what it would do."""
    prune: bool = False
    kv: bool = True
    spread: Spread | None = None


class Sync:
    """One run."""

    def __init__(self, target: Target, settings: SyncSettings, report: Callable[[Problem], None]) -> None:
        self._target, self._settings, self._report, self._summary = target, settings, report, Summary()
        self._sources = Sources(target.sources(), settings.paths, settings.id_prefix)
        self._logged = time.monotonic()

    def run(self, corpus: Iterable[Entry | Problem | Skipped]) -> Summary:
        summary, settings = self._summary, self._settings
        with closing(Spool()) as read, closing(Spool()) as stored:
            for group in in_groups(self._items(corpus), TEXT_GROUP):
                self._take(group, read, stored)
            self._sources.follow_moves()
            for group in in_groups(self._unless_taken(read), TEXT_GROUP):
                self._fail(*in_halves(group, partial(self._update, stored)))
            if settings.prune:
                self._prune()
            self._plan_kv(stored)
            if not settings.dry_run:
                if summary.stored:
                    log.info("All documents can be found by keyword now. What follows may be interrupted.")
                self._target.embed()
                self._fill(stored)
        return summary

    def _items(self, corpus: Iterable[Entry | Problem | Skipped]) -> Iterator[Item]:
        for found in corpus:
            if isinstance(found, Skipped):
                self._summary.skipped_files += 1
                self._summary.skipped += [source_of(found.file)] * (self._summary.skipped_files <= _SKIPPED_NAMED)
                self._sources.barred.update([Path(source_of(found.file))] * found.is_barred)
            elif isinstance(found, Problem):
                self._fail(found)
            else:
                self._sources.note(str(found.document.id), source := source_of(found.file))
                yield Item(replace(found.document, source=source), found.line, found.is_named_by_file)

    def _take(self, group: Sequence[Item], read: Spool, stored: Spool) -> None:
        """New documents are stored at once. Comparing them first would cut them twice, which is most of the work."""
        is_new = [not (self._settings.dry_run or self._sources.is_known(str(item.document.id))) for item in group]
        for wanted, send in ((True, partial(self._add, stored)), (False, partial(self._compare, read))):
            if some := [item for item, new in zip(group, is_new, strict=True) if new == wanted]:
                self._fail(*in_halves(some, send))
        if time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged, done = time.monotonic(), self._summary
            log.info("%s documents so far, with %.1f MB of text.", f"{done.documents:,}", done.characters / 1e6)

    def _count(self, item: Item, found: Estimate | Stored) -> None:
        self._summary.documents += 1
        self._summary.characters += len(item.document.text)
        self._summary.tokens += found.tokens
        self._summary.bytes += found.bytes

    def _add(self, stored: Spool, group: Sequence[Item]) -> None:
        for item, found in zip(group, self._target.store([item.document for item in group]), strict=True):
            self._count(item, found)
            self._summary.stored += 1
            if new := found.tokens - found.kv_tokens:
                stored.add(replace(item, new_tokens=new, new_bytes=found.bytes * new // found.tokens))

    def _compare(self, spool: Spool, group: Sequence[Item]) -> None:
        for item, found in zip(group, self._target.estimate([item.document for item in group]), strict=True):
            self._count(item, found)
            self._summary.unchanged += found.unchanged
            self._sources.compare(found.id, source := str(item.document.source), is_unchanged=found.unchanged)
            if found.new_tokens or not (found.unchanged and self._sources.is_stored_from(found.id, source)):
                size = found.missing_bytes * found.new_tokens // max(found.missing_tokens, 1)
                spool.add(replace(item, is_unchanged=found.unchanged, new_tokens=found.new_tokens, new_bytes=size))

    def _unless_taken(self, items: Iterable[Item]) -> Iterator[Item]:
        """An id may belong to another file."""
        for item in items:
            name = str(item.document.id)
            if (holder := self._sources.holder(name, str(item.document.source))) is None:
                yield item
            elif item.is_unchanged:
                yield replace(item, document=replace(item.document, source=holder))
            elif item.is_named_by_file:
                self._summary.documents -= 1
                taken = f"the id {name!r} is that of {holder}, which still exists"
                self._fail(item.problem(f"{taken}; tell them apart with --id-prefix"))
            else:
                self._fail(item.problem(f"replaces {name!r} from {holder}", is_warning=True))
                yield item

    def _update(self, stored: Spool, group: Sequence[Item]) -> None:
        def is_as_stored(item: Item) -> bool:
            return item.is_unchanged and self._sources.is_stored_from(str(item.document.id), str(item.document.source))

        if (documents := [item.document for item in group if not is_as_stored(item)]) and not self._settings.dry_run:
            self._target.store(documents)
            self._summary.stored += sum(not item.is_unchanged for item in group)
        for item in group:
            if item.new_tokens:
                stored.add(item)

    def _prune(self) -> None:
        """Deletes documents that came from under the paths, if their file is gone or was read whole without them."""
        for name in self._sources.stale():
            self._summary.pruned += 1
            self._summary.pruned_ids.append(name)
            if not self._settings.dry_run:
                self._target.delete(name)
        for folder, count in self._sources.left_behind.items():
            message = f"is gone, and shares too few files with these paths to be taken for them; {count} documents stay"
            self._fail(*[Problem(folder, None, message, is_warning=True)] * bool(count))

    def _fitting(self, items: Iterable[Item]) -> Iterator[Item]:
        """The first ones, for as long as there is room. The last may fit only in part."""
        room = math.inf if self._summary.room_bytes is None else self._summary.room_bytes
        for item in items if self._settings.kv else ():
            if room <= 0:
                return
            share, room = min(1, room / max(item.new_bytes, 1)), room - item.new_bytes
            yield replace(item, new_tokens=int(share * item.new_tokens), new_bytes=int(share * item.new_bytes))

    def _plan_kv(self, items: Spool) -> None:
        summary = self._summary
        summary.room_bytes = self._target.room()
        for item in self._fitting(items):
            summary.tokens_to_compute += item.new_tokens
            summary.bytes_to_write += item.new_bytes
        summary.tokens_left_to_demand = sum(item.new_tokens for item in items) - summary.tokens_to_compute
        if self._settings.dry_run and summary.tokens_to_compute:
            summary.seconds_to_compute = math.ceil(summary.tokens_to_compute / self._target.tokens_per_second())

    def _fill(self, items: Spool) -> None:
        def groups() -> Iterator[list[Item]]:
            return in_groups(self._fitting(items), KV_GROUP)

        if not (count := sum(1 for _ in groups())):
            return
        spread = self._settings.spread
        with progress_bar("Precomputing", self._summary.tokens_to_compute, "tokens") as advance:
            for outcome in (
                spread(groups(), count) if spread else (fill_group(self._target, g, advance) for g in groups())
            ):
                advance(outcome.tokens if spread else 0)
                self._fail(*outcome.problems)

    def _fail(self, *problems: Problem) -> None:
        for problem in problems:
            told = {"file": (source := source_of(problem.file)), "line": problem.line, "message": problem.message}
            (self._summary.warnings if problem.is_warning else self._summary.errors).append(told)
            if not problem.is_warning:
                self._sources.troubled.add(source)
            self._report(problem)
