"""Finds the passages that a text refers to by their titles."""

from collections import Counter
from collections.abc import Iterable, Mapping

import regex

from storage.search.terms import UNSPACED

_TITLE_LENGTHS = range(3, 100)  # in characters
_QUALIFIER = regex.compile(r" ?\([^()]*\)$")  # as in "Delirium (album)", which other texts call "Delirium"
_IN_WORD = rf"[\w--[{UNSPACED}]]"


def referred_to(texts: Iterable[str], passages: Mapping[range, str]) -> list[range]:
    """The passages whose titles stand in the texts, with the same capitals. A title that several share names none."""
    titles = {passage: _title(text) for passage, text in passages.items()}
    counts = Counter(titles.values())
    whole = "\n".join(texts)
    return [passage for passage, title in titles.items() if title and counts[title] == 1 and _names(whole, title)]


def _title(passage: str) -> str | None:
    """Its first line, if that is short and more follows. Of a path of headings, it is the last."""
    first_line, _, rest = passage.strip().partition("\n")
    title = _QUALIFIER.sub("", first_line.rpartition(" > ")[2].strip())
    return title if rest and len(title) in _TITLE_LENGTHS else None


def _names(text: str, title: str) -> bool:
    if title not in text:  # spares most titles the making of a pattern
        return False
    as_whole_words = rf"(?<!{_IN_WORD}){regex.escape(title)}(?!{_IN_WORD})"
    return regex.search(as_whole_words, text, regex.VERSION1) is not None
