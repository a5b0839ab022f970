"""What a prompt is made from, and where passages lie in it."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from blender.tokenizer.tokenizer import Encoding
from storage.document import Document, Passage
from storage.outline import own_title
from storage.subjects import as_subject, label_of, names_of

Run = tuple[int, int]
"""The characters [start, end) of a text."""


def as_line(text: str | None) -> str:
    return f"{text}\n" if text else ""


def best_last(ranked: Sequence[Passage]) -> Sequence[Passage]:
    """The prompt's order for a search's passages. A model heeds the one next to the question most."""
    return ranked[::-1]


def header_of(document: Document) -> str:
    """What stands before a whole document: its file's name in place of a title, or a row's other cells."""
    if document.source is None:
        return ""
    title = document.title or own_title(document)
    names = [name for name in names_of(document, title) if name != title]
    return as_line(label_of(as_subject(names), "")) + as_line(document.columns)


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    documents: Sequence[Document] = ()
    retrieved: Sequence[Passage] = ()
    """In the prompt's order."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Further fields for the chat template, such as tool calls."""
    cites: bool = False
    """Whether the retrieved passages are numbered, from the last one on, for the answer to refer to."""

    def label(self, index: int) -> str:
        """What stands before a retrieved passage. It ends its line, so that the passage keeps its tokens."""
        passage = self.retrieved[index]
        number = f"[{len(self.retrieved) - index}]" if self.cites else None
        return as_line(number) + as_line(passage.label) + as_line(passage.context)

    @property
    def context(self) -> str:
        """What stands before the content."""
        bodies = [header_of(document) + document.body for document in self.documents]
        bodies += [self.label(index) + passage.text for index, passage in enumerate(self.retrieved)]
        return "".join(f"{body}\n\n" for body in bodies)

    @property
    def text(self) -> str:
        return self.context + self.content


@dataclass(frozen=True)
class Piece:
    """The characters [start, end) of a text are a passage's from `offset` on."""

    start: int
    end: int
    passage: Passage
    offset: int = 0
    encoding: Encoding | None = field(default=None, compare=False)
    """The passage's, if it is at hand."""
    sent: str | None = None
    """The characters themselves, if they differ from the passage's in white space or escapes."""
    foreign: bool = False
    """Whether the passage was found in the store, outside the collections that the request names."""
    unnumbered: str | None = None
    """`sent` with spaces for its line numbers, if it was found through them."""

    @property
    def text(self) -> str:
        return self.sent or self.passage.text[self.offset : self.offset + self.end - self.start]

    @property
    def origin(self) -> int:
        """Where the whole passage would start."""
        return self.start - self.offset

    def moved(self, by: int) -> Self:
        return replace(self, start=self.start + by, end=self.end + by)

    def within(self, start: int, end: int) -> Self:
        """The part of it in these characters of the text, which may be empty."""
        start = max(start, self.start)
        end = max(start, min(end, self.end))
        kept = slice(start - self.start, end - self.start)
        sent = self.sent[kept] if self.sent is not None else None
        unnumbered = self.unnumbered[kept] if self.unnumbered is not None else None
        return replace(self, start=start, end=end, offset=start - self.origin, sent=sent, unnumbered=unnumbered)

    def as_sent(self) -> Self:
        """As a passage of its own, which belongs to the same document."""
        passage = replace(self.passage, text=self.text, opening=None, is_as_sent=True)
        return replace(self, passage=passage, offset=0, encoding=None, sent=None, unnumbered=None)


@dataclass(frozen=True)
class Layout:
    """A message's text as the model sees it, and its pieces in order."""

    text: str
    pieces: Sequence[Piece]
    plain: Sequence[Run] = ()
    """The runs in which passages may have been pasted, and which may be learned from."""
    marked: Sequence[Run] = ()
    """The runs that the request gave as documents or marked as segments."""


def gaps(run: Run, taken: Iterable[Run]) -> Iterator[Run]:
    """The parts of a run outside `taken`, which is in order."""
    start, end = run
    for low, high in taken:
        if start < min(low, end):
            yield start, min(low, end)
        start = max(start, high)
    if start < end:
        yield start, end


def runs_of(pieces: Iterable[Piece]) -> list[Run]:
    return [(piece.start, piece.end) for piece in pieces]


def joined(runs: Iterable[Run]) -> list[Run]:
    """In order, with those that touch or overlap as one."""
    ordered = sorted(runs)
    whole = (0, max((end for _, end in ordered), default=0))
    uncovered = gaps(whole, ordered)
    return list(gaps(whole, uncovered))


def covers(runs: Sequence[Run], inner: Run) -> bool:
    """Whether one of the runs, which are in order and apart, has all of `inner`."""
    at = bisect.bisect_right(runs, inner[0], key=lambda run: run[0])
    return at > 0 and inner[1] <= runs[at - 1][1]
