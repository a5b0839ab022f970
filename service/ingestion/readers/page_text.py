"""Writes the blocks of a PDF's or a scan's pages as text."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from service.ingestion.readers import markdown
from service.ingestion.readers.page_layout import Block

_HEADING_SIZE = 1.15  # times the usual size
_TITLE_SIZE = 1.5
_LONGEST_HEADING = 200
_PAGES_NAMED = 20
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_BROKEN_WORD = re.compile(r"\b([^\W\d_]++)-\n([^\W\d_]++)(\S*+) ?")


def written(pages: list[list[Block]]) -> Iterator[str]:
    """Headings are told by their size, and a word that a line's end has broken by the words around it."""
    sizes = Counter[float]()
    words: set[str] = set()
    for block in (block for page in pages for block in page):
        sizes[round(block.size, 1)] += len(block.text)
        words.update(re.findall(r"\w+(?:-\w+)?", _BROKEN_WORD.sub(" ", block.text).lower()))
    del sizes[0]  # a scan's, whose headings are marked already
    usual = sizes.most_common(1)[0][0] if sizes else math.inf

    def mend(found: re.Match[str]) -> str:
        first, second = found[1].lower(), found[2].lower()
        is_compound = f"{first}-{second}" in words or (first + second not in words and {first, second} <= words)
        if second in ("and", "or") and first + second not in words and not found[3]:
            return found[0]  # as in "pre- and post-war"
        starts_a_name = found[2][0].isupper() and not found[1].isupper()
        hyphen = "-" if is_compound or first in _TENS or starts_a_name else ""
        line_end = "\n" if found[0].endswith(" ") else ""
        return f"{found[1]}{hyphen}{found[2]}{found[3]}{line_end}"

    def write(block: Block) -> str:
        text = _BROKEN_WORD.sub(mend, block.text)
        if block.size >= _HEADING_SIZE * usual and len(text) <= _LONGEST_HEADING and not block.header:
            return markdown.heading(text, 1 if block.size >= _TITLE_SIZE * usual else 2)
        return text

    return ("\n\n".join(map(write, page)) for page in pages)


def pages_named(numbers: Sequence[int]) -> str:
    """For a warning."""
    named = ", ".join(map(str, numbers[:_PAGES_NAMED]))
    if len(numbers) > _PAGES_NAMED:
        named += f" and {len(numbers) - _PAGES_NAMED} more"
    return f"pages {named}" if len(numbers) > 1 else f"page {named}"
