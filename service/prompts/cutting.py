"""Cuts a document into segments.

A run that is too long is cut at its best boundary, and so on down. Among boundaries of one kind the best is the one
whose following text hashes lowest. That depends on nearby text alone, so an edit leaves the other segments as they
were, where filling segments from the front would shift every later one.

Stored KV is found by a segment's tokens, so a change to these rules needs a migration that stores the
documents' cuts.
"""

import bisect
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from blender.tokenizer.tokenizer import Tokenizer
from service.prompts.introductions import introductions
from service.prompts.messages import Run, covers, joined
from storage.document import Cuts
from storage.markup import marks_of
from storage.outline import after_space
from storage.source_code import is_source_code

# Best first. A cut is made where a match starts.
_PARAGRAPH, _LINE, _SENTENCE, _WORD = _BOUNDARIES = [
    re.compile(pattern)
    for pattern in (
        r"(?<=\S)[^\S\n]*+\n[^\S\n]*+\n",
        r"(?<=\S)[^\S\n]*+\n",
        r"(?<=[.!?])\s|(?<=[.!?][\"')\]\u201d])\s|(?<=[\u3002\uff01\uff1f])",
        r"(?<=\S)\s",
    )
]
_HASHED_CHARACTERS = 24
_PART_CHARACTERS = 1 << 18  # tokenised at once


@dataclass(frozen=True)
class Segment:
    """The run [start, end) of a text, its tokens, and each token's range within the run."""

    start: int
    end: int
    tokens: tuple[int, ...]
    ranges: list[tuple[int, int]]


class _Structure:
    """Where in a text a cut belongs, and where it does not. A run of each list holds the places within it."""

    def __init__(self, text: str, source: str | None) -> None:
        marks = list(marks_of(text, source))
        self.blocks = [(mark.start + 1, mark.end) for mark in marks if not mark.heading]
        # From within a heading to the start of what it heads. Headings in a row make one run.
        self.leads = joined((mark.start, after_space(text, mark.end)) for mark in marks if mark.heading)
        self.sections = [start for start, _ in self.leads]
        is_code = is_source_code(source)
        introducing = () if is_code else introductions(text, [(mark.start, mark.end) for mark in marks])
        # The same for terms and captions too, which do not open a section.
        self.openings = joined([*self.leads, *introducing])

    def parts_heading(self, at: int) -> bool:
        return covers(self.leads, (at - 1, at))

    def parts_opening(self, at: int) -> bool:
        return covers(self.openings, (at - 1, at))


def cut(
    text: str, tokenizer: Tokenizer, limit: int, pages: Sequence[int] = (), *, source: str | None = None
) -> Iterator[Segment]:
    """Segments of about `limit` tokens at most, in order. They cover all but the white space between them.

    `pages` has the places where pages start. The ending of `source` tells the markup.
    """
    start = 0
    while start < len(text):
        part = text[start : start + _PART_CHARACTERS]
        structure = _Structure(part, source)
        if start + len(part) < len(text):
            avoided = [joined([*structure.openings, *structure.blocks]), structure.openings, structure.leads, []]
            found = (_best(part, len(part) // 2, len(part), _BOUNDARIES, runs) for runs in avoided)
            part = part[: next(filter(None, found), len(part))]
        own = pages[bisect.bisect_right(pages, start) : bisect.bisect_left(pages, start + len(part))]
        yield from _Cutter(part, tokenizer, limit, structure).segments(start, [at - start for at in own])
        start += len(part)


def cut_at(text: str, tokenizer: Tokenizer, cuts: Cuts) -> Iterator[Segment]:
    for start, end in cuts:
        alone = tokenizer.encode(text[start:end])
        yield Segment(start, end, tuple(alone.ids), alone.ranges)


class _Cutter:
    def __init__(self, text: str, tokenizer: Tokenizer, limit: int, structure: _Structure) -> None:
        self._text, self._tokenizer, self._limit, self._structure = text, tokenizer, limit, structure
        self._starts, self._whole = array("q"), None
        for number, part in enumerate(tokenizer.encode_in_parts(text)):
            self._starts.extend(start for start, _ in part.ranges)
            self._whole = None if number else part
        self._fitting = [run for run in structure.blocks if self._tokens(run[0] - 1, run[1]) <= limit]
        self._edges = [at for start, end in self._fitting for at in (start - 1, end) if not structure.parts_opening(at)]
        leads = [(start + 1, end + 1) for start, end in structure.openings]
        self._kept_whole, self._kept_if_possible = (joined([*leads, *own]) for own in (self._fitting, structure.blocks))
        self._leads = joined(leads)

    def _tokens(self, start: int, end: int) -> int:
        return bisect.bisect_left(self._starts, end) - bisect.bisect_left(self._starts, start)

    def segments(self, offset: int, pages: Sequence[int]) -> Iterator[Segment]:
        text, sections = self._text, self._structure.sections
        # A heading at the foot of a page goes with the next.
        breaks = [
            sections[bisect.bisect_left(sections, at) - 1] if self._structure.parts_heading(at) else at for at in pages
        ]
        pending = list(pairwise([0, *breaks, len(text)]))[::-1]
        while pending:
            start, end = _trim(text, *pending.pop())
            if (middle := self._middle(start, end)) is not None and start < middle < end:
                pending += [(middle, end), (start, middle)]
            elif start < end:
                alone = (end - start == len(text) and self._whole) or self._tokenizer.encode(text[start:end])
                if alone.ids:
                    yield Segment(offset + start, offset + end, tuple(alone.ids), alone.ranges)

    def _middle(self, start: int, end: int) -> int | None:
        """Where to cut the run, if anywhere."""
        text, starts, limit = self._text, self._starts, self._limit
        first, last = bisect.bisect_left(starts, start), bisect.bisect_left(starts, end)
        # A margin keeps a title with its paragraph, and a very short section with its neighbour. It grows with the
        # run, which bounds the work on text whose boundaries all hash alike.
        margin, least = (max(limit // share, (last - first) // 256, 1) for share in (16, 8))
        if last - first > 2 * least:
            low, high = starts[first + least], starts[last - least]
            if (section := _lowest(text, low, high, _between(self._structure.sections, low, high))) is not None:
                return section
        if last - first <= limit:
            return None
        low, high = starts[first + margin], starts[last - margin]
        return (
            _best(text, low, high, (_PARAGRAPH, _LINE), self._kept_if_possible)
            or _lowest(text, low, high, _between(self._edges, after_space(text, start) + 1, end))
            or _best(text, low, high, _BOUNDARIES, self._kept_whole)
            or _best(text, low, high, _BOUNDARIES, self._leads)
            or _best(text, low, high, _BOUNDARIES, [])
            or starts[(first + last) // 2]
        )


def _trim(text: str, start: int, end: int) -> tuple[int, int]:
    """Drops the white space at both ends, but for one leading space, which is part of the first word's token."""
    run = text[start:end].rstrip()
    blank = len(run) - len(run.lstrip())
    return start + blank - run[:blank].endswith(" "), start + len(run)


def _between(places: Sequence[int], low: int, high: int) -> Sequence[int]:
    return places[bisect.bisect_left(places, low) : bisect.bisect_left(places, high)]


def _best(text: str, low: int, high: int, kinds: Sequence[re.Pattern[str]], avoided: Sequence[Run]) -> int | None:
    for pattern in kinds:
        places = (match.start() for match in pattern.finditer(text, low, high))
        if (found := _lowest(text, low, high, (at for at in places if not covers(avoided, (at, at + 1))))) is not None:
            return found
    return None


def _lowest(text: str, low: int, high: int, places: Iterable[int]) -> int | None:
    def rank(at: int) -> tuple[int, int]:
        return zlib.crc32(text[at : at + _HASHED_CHARACTERS].encode()), abs(2 * at - low - high)

    return min(places, key=rank, default=None)
