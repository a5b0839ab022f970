"""Where a text with pages is cut: at each page's start, or ahead of the lines that introduce that page."""

import bisect
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from service.prompts.introductions import introduces
from service.prompts.messages import Run, covers

_PARAGRAPH = re.compile(r"\S[^\n]*+(?:\n[^\S\n]*+\S[^\n]*+)*+")
_PAGE_NUMBER = re.compile(r"(?i)\W*+(?:\w{1,6}\W++)?(?:\d++|[ivx]++)(?:\W++(?:\w{1,3}\W++)?\d++)?\W*+")
_SLIDES = (".pptx", ".odp")
_MOST_FOOTERS = 2  # paragraphs on a page


def page_breaks(text: str, page_starts: Sequence[int], headings: Sequence[Run], source: str | None) -> list[int]:
    """One for each of `page_starts`. A run of `headings` goes on to the start of what it heads."""
    if not page_starts:
        return []
    pages = [list(_PARAGRAPH.finditer(text, start, end)) for start, end in pairwise([0, *page_starts, len(text)])]
    endings = Counter(_without_numbers(paragraph[0]) for page in pages for paragraph in page[-_MOST_FOOTERS:])
    has_slides = (source or "").lower().endswith(_SLIDES)
    sections = [start for start, _ in headings]
    breaks: list[int] = []
    for page, next_start in zip(pages, page_starts, strict=False):
        place = next_start
        if not has_slides and not covers(headings, (next_start, next_start + 1)):
            place = _introduction(_without_footers(page, endings), headings) or next_start
        if covers(headings, (place - 1, place)):
            place = sections[bisect.bisect_left(sections, place) - 1]
        breaks.append(max([place, *breaks[-1:]]))
    return breaks


def _without_numbers(paragraph: str) -> str:
    return re.sub(r"\d+", "", paragraph)


def _without_footers(page: list[re.Match[str]], endings: Counter[str]) -> list[re.Match[str]]:
    """A footer is a page's number, or what other pages end with too, unless that is a caption or has a colon."""
    kept = list(page)
    while kept and len(page) - len(kept) < _MOST_FOOTERS:
        last = kept[-1][0]
        is_repeated = endings[_without_numbers(last)] > 1
        if introduces(last, stands_alone=False) or not (is_repeated or _PAGE_NUMBER.fullmatch(last)):
            break
        kept.pop()
    return kept


def _introduction(page: list[re.Match[str]], headings: Sequence[Run]) -> int | None:
    """Where its last paragraph starts, if that introduces what follows. A page is never left empty."""
    if len(page) < 2:
        return None
    before, last = page[-2:]
    lines = last[0].rstrip().split("\n")
    if covers(headings, last.span()):
        return last.end()
    if last[0].startswith("|"):
        return None
    if lines[-1].endswith(":"):
        return last.start()
    is_under_a_table = before[0].startswith("|")
    if introduces(" ".join(lines), stands_alone=len(lines) == 1) and not (is_under_a_table and _is_its_caption(page)):
        return last.start()
    return None


def _is_its_caption(page: list[re.Match[str]]) -> bool:
    """Whether the last paragraph belongs to the table above it, since that has no caption ahead of it."""
    return len(page) < 3 or not introduces(page[-3][0], stands_alone=False)
