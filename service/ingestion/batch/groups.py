"""Documents on their way through a batch: in groups, and in a temporary file between its steps."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from service.ingestion.batch.target import Advance, RejectedError, Target
from service.ingestion.readers.reading import Problem
from storage.document import Document


@dataclass(frozen=True)
class GroupSize:
    """A group is what an interrupt can lose, and what a server is sent at once. It ends at either limit."""

    documents: int
    characters: int


TEXT_GROUP = GroupSize(documents=500, characters=1_000_000)  # indexing is quicker in large ones
KV_GROUP = GroupSize(documents=64, characters=16_000)


@dataclass(frozen=True)
class Item:
    document: Document
    line: int | None
    is_unchanged: bool = False
    new_tokens: int = 0
    new_bytes: int = 0

    def problem(self, message: str, *, is_warning: bool = False) -> Problem:
        return Problem(Path(str(self.document.source)), self.line, message, is_warning)


@dataclass(frozen=True)
class GroupResult:
    """Of computing a group's KV."""

    tokens: int
    problems: list[Problem]


class Spool:
    """Items in a temporary file, so that no file is parsed twice and memory stays flat."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`close` closes it)

    def add(self, item: Item) -> None:
        self._file.write(json.dumps(asdict(item)) + "\n")

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        for line in self._file:
            fields = json.loads(line)
            document = Document.from_json(fields.pop("document"))
            yield Item(document, **fields)

    def close(self) -> None:
        self._file.close()


def in_groups(items: Iterable[Item], most: GroupSize) -> Iterator[list[Item]]:
    group, characters = [], 0
    for item in items:
        group.append(item)
        characters += len(item.document.text)
        if len(group) == most.documents or characters >= most.characters:
            yield group
            group, characters = [], 0
    if group:
        yield group


def in_halves(group: Sequence[Item], send: Callable[[Sequence[Item]], None]) -> Iterator[Problem]:
    """Halves a rejected group until what is wrong stands alone."""
    try:
        send(group)
    except RejectedError as error:
        if len(group) == 1:
            yield group[0].problem(str(error))
        else:
            yield from in_halves(group[: len(group) // 2], send)
            yield from in_halves(group[len(group) // 2 :], send)


def fill_group(target: Target, group: Sequence[Item], advance: Advance) -> GroupResult:
    """Computes its KV. In all, `advance` hears of the tokens that were planned, however many had to be computed."""
    tokens = sum(item.new_tokens for item in group)
    left = tokens

    def computed(count: int) -> None:
        nonlocal left
        advance(min(count, left))
        left -= min(count, left)

    problems = list(in_halves(group, lambda part: target.fill([item.document for item in part], computed)))
    computed(left)
    return GroupResult(tokens, problems)
