"""What a file is read into: Markdown's headings, lists, fences and tables, with no markup within a line."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

from service.ingestion.readers.scripts import spelled

LINE_BREAK, PARAGRAPH_BREAK = "\ufdd6", "\ufdd7"
"""Noncharacters that stand for them within a text. As elements, many of them take the converter very long."""
_BREAKS = re.compile(f" ?[{LINE_BREAK}{PARAGRAPH_BREAK}][ {LINE_BREAK}{PARAGRAPH_BREAK}]*+")
_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408


@dataclass(frozen=True)
class Converted:
    text: str
    title: str | None = None
    page_starts: tuple[int, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_pages(cls, pages: Iterable[str], title: str | None = None) -> Self:
        stripped = (spelled(page).strip("\n") for page in pages)
        texts = [f"{text}\n\n" if text else "" for text in stripped]
        whole = "".join(texts).rstrip("\n")
        starts = tuple(min(at, len(whole)) for at in accumulate(map(len, texts[:-1]), initial=0))
        return cls(whole, title, starts)


def with_breaks(text: str) -> str:
    def spell(found: re.Match[str]) -> str:
        return "\n\n" if PARAGRAPH_BREAK in found[0] or found[0].count(LINE_BREAK) > 1 else "\n"

    return _BREAKS.sub(spell, text).strip("\n")


def numeral(number: int, kind: str) -> str:
    """Of a list item. The kinds are HTML's: a, A, i, I, or any other for digits."""
    if kind in ("a", "A") and 0 < number <= 26:
        marker = chr(ord("a") + number - 1)
    elif kind in ("i", "I") and 0 < number < 4000:
        marker = _roman(number)
    else:
        return str(number)
    return marker.upper() if kind.isupper() else marker


def _roman(number: int) -> str:
    written = ""
    for letters, value in _ROMAN.items():
        times, number = divmod(number, value)
        written += letters * times
    return written


def heading(text: str, level: int) -> str:
    words = with_breaks(text).split()
    return " ".join(["#" * min(level, 6), *words]) if words else ""


def fenced(code: str) -> str:
    fence = "~~~~" if "```" in code else "```"
    return "\n".join([fence, re.sub(f"[{LINE_BREAK}{PARAGRAPH_BREAK}]", "\n", code).strip("\n"), fence])


def table(rows: Iterable[Sequence[str]]) -> str:
    """Every row has a cell for every column, so that each value stays under its header."""
    cells = ([" ".join(with_breaks(cell).split()).replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells if any(row))
