"""Finds the lines that mean little without what follows them: terms, captions, questions, and those with a colon."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from service.prompts.messages import Run, covers

_LINE = re.compile(r"\S(?:[^\n]*\S)?")
_CAPTION = re.compile(r"(?i)(?:table|tabelle|tableau|tabla|figure|fig\.|listing|example|exhibit|chart)\s[A-Z]?[.-]?\d")
_OF_A_FIGURE = re.compile(r"(?i)\W*(?:fig|chart)")
_ITEM = re.compile(r"[-*+\u2022]\s|[^:]*+:\s++\S")  # of a list, or a field with its value
_SENTENCE_END = re.compile(r"[.!?;,\u3002\uff01\uff1f][\"')\]\u201d\u2019*_]*+$")
_COLONS, _QUESTION_MARKS = (":", "\uff1a"), ("?", "\uff1f")
_EMPHASIS = "*_"
_LONGEST_TERM, _LONGEST_CAPTION = 100, 300  # characters


def introductions(text: str, marked: Sequence[Run]) -> Iterator[Run]:
    """Each from its line to the start of the next. `marked` has the headings, code blocks and tables, in order.

    Among short lines in a row, as in a poem or a list of names, only the last can be a term.
    """
    for line, following in pairwise(_LINE.finditer(text)):
        if covers(marked, line.span()):
            continue
        words = line[0].rstrip(_EMPHASIS)
        is_one_of_many = _may_be_term(following[0]) and not covers(marked, following.span())
        if words.endswith(_COLONS):
            yield max(line.start(), line.end() - _LONGEST_TERM), following.start()
        elif _is_caption_or_question(words) or (_may_be_term(line[0]) and not is_one_of_many):
            yield line.start(), following.start()


def introduces(line: str, *, stands_alone: bool) -> bool:
    """For a page's last line. Only a paragraph of its own can be a term, and a figure's caption is under its figure."""
    words = line.rstrip(_EMPHASIS)
    if words.endswith(_COLONS):
        return True
    if _CAPTION.match(words.lstrip(_EMPHASIS)):
        return len(words) <= _LONGEST_CAPTION and not _OF_A_FIGURE.match(words)
    return stands_alone and (_is_caption_or_question(words) or _may_be_term(line))


def _is_caption_or_question(line: str) -> bool:
    if len(line) > _LONGEST_CAPTION:
        return False
    return line.endswith(_QUESTION_MARKS) or bool(_CAPTION.match(line.lstrip(_EMPHASIS)))


def _may_be_term(line: str) -> bool:
    if len(line) > _LONGEST_TERM or _ITEM.match(line) or line.endswith(_COLONS):
        return False
    is_bold = line.startswith("**") and line.endswith("**")
    return is_bold or not _SENTENCE_END.search(line)
