"""Finds a text's headings, code blocks and tables, as Markdown, reStructuredText, AsciiDoc and Org write them.

Stored texts are cut by them, so a change needs a migration. That rules out a parser whose releases may differ.
Every repeat is bounded or possessive, so the time is linear.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from storage.source_code import definitions, is_source_code

FRONT_MATTER = re.compile(r"\A---\r?\n((?:[^\n]*+\n){1,100}?)---\r?$", re.MULTILINE)

_pattern = partial(re.compile, flags=re.MULTILINE)
_LINE = _pattern(r"[^\n]++")
_TABLE = _pattern(r"[^\n|]*+\|[^\n]*+(?:\n[^\n|]*+\|[^\n]*+)++")
_FENCE = _pattern(r"[ \t]*+(`{3,}+|~{3,}+)[^\n`]*+\n")
_COMMENT = _pattern(r"[ \t]*+<!(?=--)")
_COMMENT_IN_LINE = _pattern(r"<!--.*?-->")
_OPENED = _pattern(r"(#{1,6}+|={1,6}+)[ \t]++(\S[^\n]{0,255}+)$")
_UNDERLINED = _pattern(r"(={3,}+\r?\n)?(\w[^\n|]{0,255}+)\n(={3,}+|-{3,}+|~{3,}+|\^{3,}+)[ \t\r]*+$")
_UNDERLINES = "=-~^"  # in their usual order

_RST_TITLE = _pattern(
    r"(?:(?P<overline>([!-/:-@\[-`{-~])\2++)[ \t\r]*+\n[ \t]*+)?"
    r"(?P<title>(?!\.\. )\S[^\n]{0,255}+)\n"
    r"(?P<underline>([!-/:-@\[-`{-~])\5++)[ \t\r]*+$"
)
_RST_INLINE = _pattern(r"(?::[\w:-]{1,40}:)?`++")
_RST_LONG_UNDERLINE = 4  # from this length it may be shorter than its title
_ASCIIDOC_BLOCK = _pattern(r"(([-.+/=*_])\2{3,}+)[ \t\r]*+$")
_ORG_BLOCK = _pattern(r"(?i)[ \t]*+#\+begin_(\w++)")
_ORG_TITLE = _pattern(r"(?i)#\+title:[ \t]*+(\S[^\n]{0,255}+)$")
_ORG_HEADLINE = _pattern(r"(\*++)[ \t]++(\S[^\n]{0,255}+)$")
_ORG_TAGS = _pattern(r"\s:[\w@#%:]+:\s*$")


@dataclass(frozen=True)
class Mark:
    """The run [start, end) of a text. Without a `heading` it is a code block, a table or front matter."""

    start: int
    end: int
    heading: str | None
    is_table: bool = False
    level: int = 0
    """A heading lies under those of a lower one."""


def marks_of(text: str, source: str | None = None) -> Iterator[Mark]:
    """The source's ending tells the markup, and Markdown's is the default. In code, definitions are the headings."""
    if is_source_code(source):
        return _code_marks(text)
    suffix = PurePosixPath(source or "").suffix.lower()
    if suffix == ".rst":
        return _prose_marks(text, partial(_rst_mark, []))
    if suffix in (".adoc", ".asciidoc"):
        return _prose_marks(text, _asciidoc_mark)
    if suffix == ".org":
        return _prose_marks(text, _org_mark)
    return _prose_marks(text, _markdown_mark)


def _code_marks(text: str) -> Iterator[Mark]:
    for start, end, heading in definitions(text):
        line = text[text.rfind("\n", 0, end) + 1 : end]
        yield Mark(start, end, heading, level=len(line) - len(line.lstrip()))


def _prose_marks(text: str, mark_at: Callable[[str, int], Mark | None]) -> Iterator[Mark]:
    """A line at a time: one search through a long text would hold the GIL for seconds."""
    at = 0
    if front := FRONT_MATTER.match(text):
        at = front.end()
        yield Mark(0, at, None)
    while line := _LINE.search(text, at):
        at = line.end()
        if mark := mark_at(text, line.start()) or _table(text, line.start()):
            at = mark.end
            yield mark


def _markdown_mark(text: str, start: int) -> Mark | None:
    if comment := _COMMENT.match(text, start):
        end = _end_of_block(text, comment.end(), lambda line: "-->" in line)
        return Mark(start, end, None) if text.find("\n", start, end) >= 0 else None
    return _fenced(text, start) or _opened(text, start) or _underlined(text, start)


def _asciidoc_mark(text: str, start: int) -> Mark | None:
    if block := _ASCIIDOC_BLOCK.match(text, start):
        return Mark(start, _end_of_block(text, block.end(), lambda line: line.rstrip() == block[1]), None)
    found = _UNDERLINED.match(text, start)
    if found and abs(len(found[2].rstrip()) - len(found[3])) <= 1:  # any other rule opens a block
        return _underlined(text, start)
    return _fenced(text, start) or _opened(text, start)


def _org_mark(text: str, start: int) -> Mark | None:
    if block := _ORG_BLOCK.match(text, start):
        closing = f"#+end_{block[1].lower()}"
        return Mark(start, _end_of_block(text, block.end(), lambda line: line.strip().lower() == closing), None)
    if title := _ORG_TITLE.match(text, start):
        return _heading(title, title[1], 0)
    if headline := _ORG_HEADLINE.match(text, start):
        return _heading(headline, _ORG_TAGS.sub("", headline[2]), len(headline[1]))
    return None


def _rst_mark(styles: list[tuple[str, bool]], text: str, start: int) -> Mark | None:
    """`styles` has the adornments that have been met. Their order gives the levels."""
    found = _RST_TITLE.match(text, start)
    if not found or not any(map(str.isalnum, found["title"])):
        return None
    if len(found["underline"]) < min(len(found["title"].rstrip()), _RST_LONG_UNDERLINE):
        return None
    style = found["underline"][0], bool(found["overline"])
    if style not in styles:
        styles.append(style)
    return _heading(found, _RST_INLINE.sub("", found["title"]), styles.index(style) + 1)


def _opened(text: str, start: int) -> Mark | None:
    found = _OPENED.match(text, start)
    return _heading(found, _COMMENT_IN_LINE.sub("", found[2]), len(found[1])) if found else None


def _underlined(text: str, start: int) -> Mark | None:
    found = _UNDERLINED.match(text, start)
    if not found:
        return None
    return _heading(found, found[2], 0 if found[1] else _UNDERLINES.index(found[3][0]) + 1)


def _heading(found: re.Match[str], title: str, level: int) -> Mark:
    words = title.split()
    if len(words) > 1 and not words[-1].strip("#="):
        words.pop()
    return Mark(found.start(), found.end(), " ".join(words) or None, level=level)


def _table(text: str, start: int) -> Mark | None:
    found = _TABLE.match(text, start)
    return Mark(start, found.end(), None, is_table=True) if found else None


def _fenced(text: str, start: int) -> Mark | None:
    found = _FENCE.match(text, start)
    if not found:
        return None

    def closes(line: str) -> bool:
        signs = line.lstrip(" \t").rstrip(" \t\r")
        return signs.startswith(found[1]) and not signs.strip("`~")

    return Mark(start, _end_of_block(text, found.end(), closes), None)


def _end_of_block(text: str, start: int, closes: Callable[[str], bool]) -> int:
    """A block that is never closed runs to the text's end."""
    return next((line.end() for line in _LINE.finditer(text, start) if closes(line[0])), len(text))
