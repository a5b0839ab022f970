"""Finds the passages that a text refers to by their titles."""

from collections import Counter
from collections.abc import Iterable, Mapping

import regex

from storage.search.terms import UNSPACED

_TITLE_LENGTHS = range(3, 100)  # in characters
_QUALIFIER = regex.compile(r" ?\([^()]*\)$")  # as in "Delirium (album)", which other texts call "Delirium"
_OUTSIDE_WORDS = regex.compile(rf"[\W{UNSPACED}]")


def referred_to(texts: Iterable[str], passages: Mapping[range, str]) -> list[range]:
    """The passages whose titles stand in the texts, with the same capitals, the first text's first.

    A title that several passages share names none.
    """
    titles = {passage: _title(text) for passage, text in passages.items()}
    counts = Counter(titles.values())
    unique = {passage: _with_edges(title) for passage, title in titles.items() if title and counts[title] == 1}
    found = (passage for text in map(_with_edges, texts) for passage, title in unique.items() if title in text)
    return list(dict.fromkeys(found))


def _title(passage: str) -> str | None:
    """Its first line, if that is short and more follows. Of a path of headings, it is the last."""
    first_line, _, rest = passage.strip().partition("\n")
    title = _QUALIFIER.sub("", first_line.rpartition(" > ")[2].strip())
    return title if rest and len(title) in _TITLE_LENGTHS else None


def _with_edges(text: str) -> str:
    """With a line break wherever a word may start or end. A title has none, so it then matches only whole words."""
    return "\n" + _OUTSIDE_WORDS.sub(r"\n\g<0>\n", text) + "\n"
