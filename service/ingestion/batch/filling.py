"""Reads a corpus, estimates what it will take, stores what has changed, and prunes what has gone."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from rich.filesize import decimal

from service.ingestion.batch.sources import Sources, source_of
from service.ingestion.batch.target import Advance, RejectedError, Target
from service.ingestion.readers.reading import Entry, Problem, Skipped
from service.progress import progress_bar
from storage.document import Document

# A group is what an interrupt can lose the commit of, and what a server is sent at once.
_GROUP_DOCUMENTS = 64
_GROUP_CHARACTERS = 16_000

log = logging.getLogger(__name__)


@dataclass
class Summary:
    documents: int = 0
    unchanged: int = 0
    stored: int = 0
    pruned: int = 0
    skipped_files: int = 0
    tokens: int = 0
    tokens_to_compute: int = 0
    bytes: int = 0
    """What the corpus's KV takes in all. Segments that documents share are counted for each."""
    bytes_to_write: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[dict[str, Any]] = field(default_factory=list)
    pruned_ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Item:
    document: Document
    line: int | None
    missing_tokens: int = 0


@dataclass(frozen=True)
class GroupResult:
    """Of storing a group."""

    stored: int
    tokens: int
    problems: list[Problem]


Spread = Callable[[Iterable[list[Item]], int], Iterable[GroupResult]]
"""Has other processes store some groups, and is told how many those are."""


class Filling:
    """With `dry_run` it changes nothing, and counts as pruned what would be."""

    def __init__(
        self, target: Target, report: Callable[[Problem], None], id_prefix: str = "", *, dry_run: bool
    ) -> None:
        self._target, self._report, self._dry_run = target, report, dry_run
        self.summary = Summary()
        self._sources = Sources(target.sources(), id_prefix)

    def fill(self, corpus: Iterable[Entry | Problem | Skipped], spread: Spread | None = None) -> None:
        """What is to be stored waits in a temporary file, so that no file is parsed twice and memory stays flat."""

        def waiting() -> Iterator[list[Item]]:
            spool.seek(0)
            return _groups(map(_unspool, spool))

        with tempfile.TemporaryFile("w+") as spool:
            for group in _groups(self._entries(corpus)):
                for problem in _in_parts(group, lambda part: self._estimate(part, spool)):
                    self._fail(problem)
            self._announce()
            if not spool.tell():
                return
            with progress_bar("Precomputing", self.summary.tokens_to_compute, "tokens") as advance:
                outcomes: Iterable[GroupResult] = (store_group(self._target, group, advance) for group in waiting())
                if spread:
                    count = sum(1 for _ in waiting())
                    outcomes = spread(waiting(), count)
                for outcome in outcomes:
                    advance(outcome.tokens if spread else 0)
                    self.summary.stored += outcome.stored
                    for problem in outcome.problems:
                        self._fail(problem)

    def prune(self, paths: Sequence[Path]) -> None:
        """Deletes documents that came from under `paths`, if their file is gone or was read whole without them."""
        for name in self._sources.stale(paths):
            self.summary.pruned += 1
            self.summary.pruned_ids.append(name)
            if not self._dry_run:
                self._target.delete(name)

    def _entries(self, corpus: Iterable[Entry | Problem | Skipped]) -> Iterator[Item]:
        for found in corpus:
            if isinstance(found, Skipped):
                self.summary.skipped_files += 1
            elif isinstance(found, Problem):
                self._fail(found)
            else:
                yield from self._item(found)

    def _item(self, entry: Entry) -> Iterator[Item]:
        name, source = str(entry.document.id), source_of(entry.file)
        document, holder = replace(entry.document, source=source), self._sources.note(name, source)
        if holder is None:
            yield Item(document, entry.line)
        elif self._is_stored(same := replace(document, source=holder)):
            yield Item(same, entry.line)
        elif entry.is_named_by_file:
            message = f"the id {name!r} is that of {holder}, which still exists; tell them apart with --id-prefix"
            self._fail(Problem(entry.file, entry.line, message))
        else:
            self._fail(Problem(entry.file, entry.line, f"replaces {name!r} from {holder}", is_warning=True))
            yield Item(document, entry.line)

    def _is_stored(self, document: Document) -> bool:
        with suppress(RejectedError):
            return self._target.estimate([document])[0].unchanged
        return False

    def _fail(self, problem: Problem) -> None:
        told = {"file": (source := source_of(problem.file)), "line": problem.line, "message": problem.message}
        (self.summary.warnings if problem.is_warning else self.summary.errors).append(told)
        if not problem.is_warning:
            self._sources.troubled.add(source)
        self._report(problem)

    def _estimate(self, group: Sequence[Item], spool: IO[str]) -> None:
        summary = self.summary
        for item, estimate in zip(group, self._target.estimate([item.document for item in group]), strict=True):
            summary.documents += 1
            summary.unchanged += estimate.unchanged
            summary.tokens += estimate.tokens
            summary.tokens_to_compute += estimate.missing_tokens
            summary.bytes += estimate.bytes
            summary.bytes_to_write += estimate.missing_bytes
            if not (estimate.unchanged or self._dry_run):
                spool.write(json.dumps(asdict(replace(item, missing_tokens=estimate.missing_tokens))) + "\n")

    def _announce(self) -> None:
        summary, cap, free = self.summary, self._target.max_store_bytes(), self._target.free_bytes()
        log.info(
            "%s of %s documents are new or changed: %s tokens to compute, and about %s to write.",
            *(
                f"{count:,}"
                for count in (summary.documents - summary.unchanged, summary.documents, summary.tokens_to_compute)
            ),
            decimal(summary.bytes_to_write),
        )
        if (
            cap is not None
            and (needed := max(summary.bytes, (self._target.used_bytes() or 0) + summary.bytes_to_write)) > cap
        ):
            message = "The KV will take about %s, so some will be evicted: the store's cap is %s (--max-store-size)."
            log.warning(message, decimal(needed), decimal(cap))
        if free is not None and min(summary.bytes_to_write, cap or summary.bytes_to_write) > free:
            log.warning("The store's disk has only %s free.", decimal(free))


def store_group(target: Target, group: Sequence[Item], advance: Advance) -> GroupResult:
    left = tokens = sum(item.missing_tokens for item in group)

    def computed(count: int) -> None:
        nonlocal left
        advance(min(count, left))
        left -= min(count, left)

    problems = list(_in_parts(group, lambda part: target.store([item.document for item in part], computed)))
    computed(left)
    return GroupResult(len(group) - len(problems), tokens, problems)


def _in_parts(group: Sequence[Item], send: Callable[[Sequence[Item]], None]) -> Iterator[Problem]:
    """Halves a rejected group until what is wrong stands alone."""
    try:
        send(group)
    except RejectedError as error:
        if len(group) == 1:
            yield Problem(Path(str(group[0].document.source)), group[0].line, str(error))
        else:
            yield from _in_parts(group[: len(group) // 2], send)
            yield from _in_parts(group[len(group) // 2 :], send)


def _unspool(line: str) -> Item:
    found = json.loads(line)
    return Item(Document.from_json(found.pop("document")), **found)


def _groups(items: Iterable[Item]) -> Iterator[list[Item]]:
    group, characters = [], 0
    for item in items:
        group.append(item)
        characters += len(item.document.text)
        if len(group) == _GROUP_DOCUMENTS or characters >= _GROUP_CHARACTERS:
            yield group
            group, characters = [], 0
    if group:
        yield group
