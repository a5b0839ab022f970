"""Cuts a document into segments.

A run that is too long is cut at its best boundary, and so on down. Among boundaries of one kind the best is the one
whose following text hashes lowest. That depends on nearby text alone, so an edit leaves the other segments as they
were, where filling segments from the front would shift every later one.

Stored KV is found by a segment's tokens. A change to these rules turns what users have stored into misses.
"""

import bisect
import re
import zlib
from dataclasses import dataclass

from blender.model.tokenizer import Tokenizer

# Best first: paragraph, line, sentence, word. A cut is made where a match starts.
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (
        r"(?<=\S)[^\S\n]*\n[^\S\n]*\n",
        r"(?<=\S)[^\S\n]*\n",
        r"(?<=[.!?])\s|(?<=[.!?][\"')\]\u201d])\s|(?<=[\u3002\uff01\uff1f])",
        r"(?<=\S)\s",
    )
]
_HASHED_CHARACTERS = 24


@dataclass(frozen=True)
class Segment:
    """The run [start, end) of a text, its tokens, and each token's range within the run."""

    start: int
    end: int
    tokens: tuple[int, ...]
    ranges: list[tuple[int, int]]


def cut(text: str, tokenizer: Tokenizer, limit: int) -> list[Segment]:
    """Segments of about `limit` tokens at most, in order. They cover all but the white space between them."""
    whole = tokenizer.encode(text)
    starts = [start for start, _ in whole.ranges]
    segments = []
    pending = [(0, len(text))]
    while pending:
        start, end = _trim(text, *pending.pop())
        first, last = bisect.bisect_left(starts, start), bisect.bisect_left(starts, end)
        if last - first > limit:
            # The margin keeps a title with its paragraph. It grows with the run, which bounds the work on text whose
            # boundaries all hash alike.
            margin = max(limit // 16, (last - first) // 256, 1)
            middle = _best_boundary(text, starts[first + margin], starts[last - margin])
            middle = starts[(first + last) // 2] if middle is None else middle
            if start < middle < end:
                pending += [(middle, end), (start, middle)]
                continue
        if start < end:
            alone = whole if end - start == len(text) else tokenizer.encode(text[start:end])
            if alone.ids:
                segments.append(Segment(start, end, tuple(alone.ids), alone.ranges))
    return segments


def _trim(text: str, start: int, end: int) -> tuple[int, int]:
    """Drops the white space at both ends, but for one leading space, which is part of the first word's token."""
    run = text[start:end].rstrip()
    blank = len(run) - len(run.lstrip())
    return start + blank - run[:blank].endswith(" "), start + len(run)


def _best_boundary(text: str, low: int, high: int) -> int | None:
    def rank(at: int) -> tuple[int, int]:
        return zlib.crc32(text[at : at + _HASHED_CHARACTERS].encode()), abs(2 * at - low - high)

    for pattern in _BOUNDARIES:
        if found := [match.start() for match in pattern.finditer(text, low, high)]:
            return min(found, key=rank)
    return None
