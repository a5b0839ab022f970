"""Parts a text into sentences. A table's row, a list's item and a heading are each one at least."""

from collections.abc import Iterator

import regex

from service.prompts.messages import Run

LONGEST = 1000
"""Characters. A longer run without an end is cut."""

_SHORTEST_WRAPPED, _SHORTEST_UNMARKED = 40, 40
_CLOSERS = r"[\p{Pe}\p{Pf}\"'*_]{0,4}+"
_ENDS = regex.compile(
    rf"""
    (?P<line>\n)
    | (?P<stop>[.!?\u2026]) {_CLOSERS} (?:\ ?\[[\w, ]{{1,16}}\]){{0,8}}+ (?=\s{{1,8}}+[^\p{{Ll}}\s])
      (?!\ \[[\w, ]{{0,16}}+\Z)  # in a stream, a reference such as [2] may be on its way
    | [\p{{Sentence_Terminal}}--[.!?\uff0e]]{{1,4}}+ {_CLOSERS} (?=[^\n])
    | (?<=[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}]) [!?\uff0e] {_CLOSERS} (?=[^\n])
    | (?P<unmarked>(?<=[\p{{Thai}}\p{{Lao}}])\ (?=[\p{{Thai}}\p{{Lao}}]))
    """,
    regex.VERBOSE | regex.VERSION1,
)
_ABBREVIATION = regex.compile(
    r"(?r)(?<![\w\u00b0/'\u2019-])(?:\p{Lu}|\p{L}\.\p{L}|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Rev|Gen|Col|Lt|Capt|Gov|Sen|Hon"
    r"|vs?|cf|ca?|approx|al|bzw|vgl|Nr|Mme|Sra?)\Z"
)
_BEFORE_NUMBER = regex.compile(
    r"(?ri)\b(?:nos?|figs?|vol|pp?|art|sec|ch|abs|[bdr]|est|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec)\Z"
)
_NUMBER_NEXT = regex.compile(r"\s+\d")
_AFTER_ORDINAL = regex.compile(
    r"(?<=\d\.)\s+(?:Januar|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember|Jahrhundert)"
)
_NUMBERING = regex.compile(r"[\s#*_>(-]*+(?:\d{1,3}(?:\.\d{1,3})*+|[a-z]|[IVX]{1,4})")
_ITEM = regex.compile(
    r"[ \t]*+(?:[-*+\u2022\u25e6\u2013] |\d{1,3}[.)] |\(\w{1,3}\) |[#|>=`~]|-{3}|[\w -]{1,32}: |\r?\n|\Z)"
)
_STRUCTURED = regex.compile(r"[ \t]*+(?:#|[\w -]{1,32}: \S{1,32}$)|.*(?:\||\S\t|[:;{}]\s*$)")
_WORD = regex.compile(r"[\p{L}\p{N}]")


def sentences_of(text: str, *, may_be_wrapped: bool = True) -> Iterator[Run]:
    """Those that have a word, without the space around them. `may_be_wrapped` lets one go on in the next line."""
    start = 0
    for end in (*_ends(text, may_be_wrapped), len(text)):
        while start < end:
            stop = end if end - start <= LONGEST else _last_space(text, start)
            part = text[start:stop]
            if _WORD.search(part):
                yield stop - len(part.lstrip()), start + len(part.rstrip())
            start = stop


def _last_space(text: str, start: int) -> int:
    space = text.rfind(" ", start + LONGEST // 2, start + LONGEST)
    return start + LONGEST if space < 0 else space


def _ends(text: str, may_be_wrapped: bool) -> Iterator[int]:
    start = line = 0
    is_row = _is_row(text, 0)
    for found in _ENDS.finditer(text):
        at, after = found.span()
        if found["line"]:
            is_end = not (may_be_wrapped and _goes_on(text, line, at))
            line, is_row = after, _is_row(text, after)
        elif is_row:
            is_end = False
        elif found["unmarked"]:
            is_end = at - start >= _SHORTEST_UNMARKED
        else:
            is_end = found["stop"] != "." or _is_full_stop(text, start, at)
        if is_end:
            start = after
            yield after


def _is_row(text: str, line: int) -> bool:
    return text.startswith("|", line)


def _goes_on(text: str, line: int, end: int) -> bool:
    """Whether the line from `line` to `end` was broken only for its width."""
    if end - line < _SHORTEST_WRAPPED or _ITEM.match(text, end + 1):
        return False
    return not _STRUCTURED.match(text[line:end])


def _is_full_stop(text: str, start: int, dot: int) -> bool:
    before = text[max(start, dot - 16) : dot]
    if dot - start <= 16 and _NUMBERING.fullmatch(before) and _opens_line(text, start):
        return False
    if _BEFORE_NUMBER.search(before) and _NUMBER_NEXT.match(text, dot + 1):
        return False
    return not (_ABBREVIATION.search(before) or _AFTER_ORDINAL.match(text, dot + 1))


def _opens_line(text: str, at: int) -> bool:
    return at == 0 or text[at - 1] == "\n"
