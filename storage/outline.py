"""A document's own title, and where each of its segments lies: under which headings, in which table, on which page."""

import bisect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from storage.document import Document
from storage.markup import FRONT_MATTER, Mark, marks_of
from storage.source_code import is_source_code
from storage.subjects import as_subject, names_of

_FRONT_TITLE = re.compile(r"^title:[ \t]*+(\S.{0,255})", re.MULTILINE)
_SPACE = re.compile(r"\s*+")
_RULE = re.compile(r"[\s|:=+-]*+")
_HEADER_WITHIN, _HEADER_ROWS = 1 << 12, 5
_TITLE_WITHIN, _LONGEST_TITLE = 1 << 13, 120
_NO_TITLE = re.compile(r"(?i)[\W\d]*+((page|slide|sheet)[\W\d]*+(of[\W\d]*+)?)?")


@dataclass(frozen=True)
class Location:
    """Of a segment. `start` is in its document's body, and pages count from 1."""

    start: int = 0
    heading: str | None = None
    page: int | None = None
    context: str | None = None
    """The header of a table that it begins in, and its document's `columns`."""
    subject: str | None = None
    """Its document's title or its file's name, and its path of headings, a line each."""


def after_space(text: str, at: int) -> int:
    return found.end() if (found := _SPACE.match(text, at)) else at


def own_title(document: Document) -> str | None:
    """The one in the front matter, or else a heading near the start, or else if it has pages its first line.

    A workbook's headings are its sheets' names. A paper's first is its title only if all others lie under it.
    """
    source, text = (document.source or "").lower(), document.text
    if is_source_code(source) or source.endswith((".xlsx", ".ods")):
        return None
    if source.endswith((".docx", ".odt", ".rtf", ".tex")) and not (
        text.startswith("# ") and "\n## " in text and "\n# " not in text
    ):
        return None
    head = document.text[:_TITLE_WITHIN]
    if (front := FRONT_MATTER.match(head)) and (named := _FRONT_TITLE.search(front[1])):
        return named[1].strip().strip("\"'") or None
    heading = next((mark for mark in marks_of(head, source) if not _NO_TITLE.fullmatch(mark.heading or "")), None)
    if heading and head.count("\n\n", 0, heading.start) <= 3:
        return heading.heading
    if not document.page_starts:
        return None
    return next((line.strip()[:_LONGEST_TITLE] for line in head.splitlines() if not _NO_TITLE.fullmatch(line)), None)


def _header(text: str, table: Mark) -> str:
    """Its first row that is mostly filled, since a title may stand above that; and the rule under it."""
    *rows, _ = text[table.start : min(table.end, table.start + _HEADER_WITHIN)].split("\n", _HEADER_ROWS + 1)
    cells = ([cell.strip() for cell in row.strip().removeprefix("|").removesuffix("|").split("|")] for row in rows)
    filled = (n for n, own in enumerate(cells) if 2 * sum(map(bool, own)) > len(own) and not _RULE.fullmatch(rows[n]))
    first = 0 if rows[1:] and _RULE.fullmatch(rows[1]) else next(filled, 0)
    return "\n".join([*rows[first : first + 1], *filter(_RULE.fullmatch, rows[first + 1 : first + 2])])


def locate(document: Document, segments: Iterable[str]) -> Iterator[Location]:
    """The segments are the body's, in order. One that opens with headings lies under the last of them."""
    body, at, table = document.body, 0, None
    names, path = names_of(document, own_title(document)), list[Mark]()
    text, shift, pages, columns = document.text, document.text_start, document.page_starts, document.columns
    marks = (mark for mark in marks_of(text, document.source) if mark.heading or mark.is_table)
    coming = next(marks, None)
    for segment in segments:
        start = max(at, body.find(segment, at))
        at = start + len(segment)
        content, last = after_space(text, max(0, start - shift)), at - 1 - shift  # both within the text
        while coming and coming.start <= min(content, last):
            if coming.heading:
                path = [*(mark for mark in path if mark.level < coming.level), coming]
                content = max(content, after_space(text, coming.end))
            table, coming = coming if coming.is_table else None, next(marks, None)
        header = _header(text, table) if table and table.start < start - shift < table.end else ""
        context = "\n".join(filter(None, (columns, "" if header in segment else header))) or None
        page = max(1, bisect.bisect_right(pages, min(content, last))) if pages else None
        headings = [mark.heading for mark in path if mark.heading]
        has_title_line = start < shift
        subject = as_subject([*(() if has_title_line else names), *headings])
        yield Location(start, headings[-1] if headings else None, page, context, subject)
