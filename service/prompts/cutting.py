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

from blender.tokenizer.tokenizer import Encoding, Tokenizer
from service.prompts.introductions import introductions
from service.prompts.messages import Run, covers, joined
from service.prompts.page_breaks import page_breaks
from storage.document import Cuts
from storage.markup import marks_of
from storage.outline import after_space
from storage.source_code import is_source_code

# A cut is made where a match starts.
_PARAGRAPH = re.compile(r"(?<=\S)[^\S\n]*+\n[^\S\n]*+\n")
_LINE = re.compile(r"(?<=\S)[^\S\n]*+\n")
_SENTENCE = re.compile(r"(?<=[.!?])\s|(?<=[.!?][\"')\]\u201d])\s|(?<=[\u3002\uff01\uff1f])")
_WORD = re.compile(r"(?<=\S)\s")
_BOUNDARIES = (_PARAGRAPH, _LINE, _SENTENCE, _WORD)  # the best first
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
        # Code blocks and tables.
        self.blocks = [(mark.start + 1, mark.end) for mark in marks if not mark.heading]
        # From within a heading to the start of what it heads. Headings in a row make one run.
        self.headings = joined((mark.start, after_space(text, mark.end)) for mark in marks if mark.heading)
        self.sections = [start for start, _ in self.headings]
        is_code = is_source_code(source)
        introducing = () if is_code else introductions(text, [(mark.start, mark.end) for mark in marks])
        # The same for terms and captions too, which do not open a section.
        self.introductions = joined([*self.headings, *introducing])

    def splits_introduction(self, at: int) -> bool:
        return covers(self.introductions, (at - 1, at))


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
            part = part[: _end_of_part(part, structure)]
        pages_within = pages[bisect.bisect_right(pages, start) : bisect.bisect_left(pages, start + len(part))]
        breaks = page_breaks(part, [at - start for at in pages_within], structure.headings, source)
        yield from _Cutter(part, tokenizer, limit, structure).segments(start, breaks)
        start += len(part)


def _end_of_part(part: str, structure: _Structure) -> int:
    """A text that is too long to tokenise at once is first cut in the second half of each part."""
    everything = joined([*structure.introductions, *structure.blocks])
    for avoided in (everything, structure.introductions, structure.headings, []):
        end = _best(part, len(part) // 2, len(part), _BOUNDARIES, avoided)
        if end:
            return end
    return len(part)


def cut_at(text: str, tokenizer: Tokenizer, cuts: Cuts) -> Iterator[Segment]:
    for start, end in cuts:
        alone = tokenizer.encode(text[start:end])
        yield Segment(start, end, tuple(alone.ids), alone.ranges)


class _Cutter:
    def __init__(self, text: str, tokenizer: Tokenizer, limit: int, structure: _Structure) -> None:
        self._text = text
        self._tokenizer = tokenizer
        self._limit = limit
        self._structure = structure
        self._starts = array("q")
        """Each token's first character."""
        self._whole: Encoding | None = None
        """The text's tokens, if they were made in one go. A text that is one segment needs no others."""
        for number, part in enumerate(tokenizer.encode_in_parts(text)):
            self._starts.extend(start for start, _ in part.ranges)
            self._whole = part if number == 0 else None

        short_blocks = [(start, end) for start, end in structure.blocks if self._tokens(start - 1, end) <= limit]
        edges = [at for start, end in short_blocks for at in (start - 1, end)]
        self._block_edges = [at for at in edges if not structure.splits_introduction(at)]
        introducing = [(start + 1, end + 1) for start, end in structure.introductions]
        self._kept_if_possible = joined([*introducing, *structure.blocks])
        self._kept_whole = joined([*introducing, *short_blocks])
        self._introductions = joined(introducing)

    def _tokens(self, start: int, end: int) -> int:
        return bisect.bisect_left(self._starts, end) - bisect.bisect_left(self._starts, start)

    def segments(self, offset: int, breaks: Sequence[int]) -> Iterator[Segment]:
        """`offset` is where the text stands in its document. It is cut at each of `breaks`."""
        text = self._text
        pending = list(pairwise([0, *breaks, len(text)]))
        pending.reverse()  # it is a stack, with the first run on top
        while pending:
            start, end = _trim(text, *pending.pop())
            middle = self._middle(start, end)
            if middle is not None and start < middle < end:
                pending += [(middle, end), (start, middle)]
            elif start < end:
                alone = self._encode(start, end)
                if alone.ids:
                    yield Segment(offset + start, offset + end, tuple(alone.ids), alone.ranges)

    def _encode(self, start: int, end: int) -> Encoding:
        if self._whole and end - start == len(self._text):
            return self._whole
        return self._tokenizer.encode(self._text[start:end])

    def _middle(self, start: int, end: int) -> int | None:
        """Where to cut the run, if anywhere."""
        text, starts, limit = self._text, self._starts, self._limit
        first, last = bisect.bisect_left(starts, start), bisect.bisect_left(starts, end)
        # A margin keeps a title with its paragraph, and a very short section with its neighbour. It grows with the
        # run, which bounds the work on text whose boundaries all hash alike.
        margin = max(limit // 16, (last - first) // 256, 1)
        section_margin = max(limit // 8, (last - first) // 256, 1)
        if last - first > 2 * section_margin:
            low, high = starts[first + section_margin], starts[last - section_margin]
            section = _lowest(text, low, high, _between(self._structure.sections, low, high))
            if section is not None:
                return section
        if last - first <= limit:
            return None
        low, high = starts[first + margin], starts[last - margin]
        return (
            _best(text, low, high, (_PARAGRAPH, _LINE), self._kept_if_possible)
            or _lowest(text, low, high, _between(self._block_edges, after_space(text, start) + 1, end))
            or _best(text, low, high, _BOUNDARIES, self._kept_whole)
            or _best(text, low, high, _BOUNDARIES, self._introductions)
            or _best(text, low, high, _BOUNDARIES, [])
            or starts[(first + last) // 2]
        )


def _trim(text: str, start: int, end: int) -> tuple[int, int]:
    """Drops the white space at both ends, but for one leading space, which is part of the first word's token."""
    run = text[start:end].rstrip()
    blank = len(run) - len(run.lstrip())
    if run[:blank].endswith(" "):
        blank -= 1
    return start + blank, start + len(run)


def _between(places: Sequence[int], low: int, high: int) -> Sequence[int]:
    return places[bisect.bisect_left(places, low) : bisect.bisect_left(places, high)]


def _best(text: str, low: int, high: int, kinds: Sequence[re.Pattern[str]], avoided: Sequence[Run]) -> int | None:
    """A boundary in [low, high) and outside `avoided`, of the first of `kinds` that has one there."""
    for pattern in kinds:
        places = (match.start() for match in pattern.finditer(text, low, high))
        allowed = (at for at in places if not covers(avoided, (at, at + 1)))
        found = _lowest(text, low, high, allowed)
        if found is not None:
            return found
    return None


def _lowest(text: str, low: int, high: int, places: Iterable[int]) -> int | None:
    """The place whose following text hashes lowest. Of equals, the one nearest to the middle of [low, high)."""

    def rank(at: int) -> tuple[int, int]:
        return zlib.crc32(text[at : at + _HASHED_CHARACTERS].encode()), abs(2 * at - low - high)

    return min(places, key=rank, default=None)
