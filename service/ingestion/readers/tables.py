"""The rows of a CSV or TSV file, one at a time."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import TextIO

from service.ingestion.readers import markdown
from service.ingestion.readers.records import Fields, UnreadableError
from service.ingestion.readers.rows import NoRowsError, Row, listed, name_for, names_for

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"
_OTHER_DELIMITER = re.compile(r"[\^~:#\x01\x1f]")
_HEADER_SEARCH = 50  # lines
_MAX_CELL = 1 << 25  # characters; it bounds what an unclosed quote draws into memory
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_BAD_QUOTE = "a quote is left open, or is not doubled inside its cell; mend it, or check --delimiter"
_TOTAL = re.compile(
    r"(?i)\W*(grand |sub-?)?(tota+l|sum|gesamt|insgesamt|somme|razem|итог|всего|合计|合計|总计|總計|합계)"
)
_FIGURE = re.compile(r"\D{0,4}\d[\d\s.,:'-]*+\D{0,12}")

Line = tuple[int, str]


def _head(lines: Iterator[Line], fields: Fields) -> tuple[list[Line], list[Line], str]:
    """The first lines, those of them that have cells, and the delimiters that there may be."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    head = list(islice(lines, _HEADER_SEARCH))
    filled = [line for line in head if line[1].strip(_DELIMITERS + ' "\n')]
    declared = _SEP_LINE.fullmatch(filled[0][1]) if filled else None
    return head, filled[bool(declared) :], fields.delimiter or (declared[1] if declared else _DELIMITERS)


def whole_table(stream: TextIO, fields: Fields) -> str:
    """For one without a text column. The delimiter is the one that gives the most lines the same number of cells."""
    head, filled, delimiters = _head(lines := enumerate(stream, 1), fields)

    def regularity(delimiter: str) -> tuple[int, int]:
        counts = Counter(len(next(csv.reader([line], delimiter=delimiter))) for _, line in filled)
        return max(((lines, cells) for cells, lines in counts.items() if cells > 1), default=(0, 0))

    delimiter = max(delimiters, key=regularity)
    is_rare = 2 * regularity(delimiter)[0] <= len(filled) and len(_cells(filled[0][1], delimiter)) < 2
    if is_rare and delimiters == _DELIMITERS:  # a single column, with a comma here and there
        delimiter = _NO_DELIMITER
    rows: list[list[str]] = []
    for line, cells in _records(chain(head[filled[0][0] - 1 :], lines), delimiter):
        if cells is None:
            raise UnreadableError(_BAD_QUOTE, line)
        rows += filter(None, [_trimmed(cells)])
    if max(map(len, rows)) == 1:  # its first row may be no header, so repeats of it stay
        return markdown.table(rows)
    start = next((number for number, row in enumerate(rows) if sum(map(bool, row)) > 1), 0)
    titles, header, width = [" ".join(row).strip() for row in rows[:start]], rows[start], max(map(len, rows))
    body = (row + [""] * (width - len(row)) for row in [header, *(row for row in rows[start:] if row != header)])
    return "\n\n".join([*titles, markdown.table(body)])


def table_rows(stream: TextIO, fields: Fields) -> Iterator[Row]:
    head, filled, delimiters = _head(lines := enumerate(stream, 1), fields)
    if not filled:
        return
    start, delimiter = _find_header(filled, delimiters, fields)
    records = _records(chain(head[start - 1 :], lines), delimiter)
    header: list[str] = []
    names: list[str] = []
    for line, cells in records:
        if cells is None:
            if not header:
                raise UnreadableError(_BAD_QUOTE, line)
            yield Row(line, UnreadableError(_BAD_QUOTE))
        elif not header:
            header = _trimmed(cells)
            names = _column_names(header, line, fields)
        elif (used := _trimmed(cells)) and used != header:  # joined exports repeat their header
            row = _row(line, cells, names, len(used))
            yield replace(row, is_total=True) if _is_total(row, used, fields) else row


def _is_total(row: Row, cells: list[str], fields: Fields) -> bool:
    """It would be a bad row, and has nothing but figures, or those behind a word such as "Total"."""
    if not isinstance(row.values, UnreadableError) and row.values[names_for("text", row.values, fields)[0]]:
        return False
    first, *others = filter(None, cells)
    is_labelled = bool(_TOTAL.match(first))
    return (is_labelled or not cells[0]) and all(map(_FIGURE.fullmatch, others if is_labelled else [first, *others]))


def _row(line: int, cells: list[str], names: list[str], used: int) -> Row:
    if used <= len(names) <= len(cells):
        return Row(line, dict(zip(names, map(str.strip, cells), strict=False)))
    message = f"the header has {len(names)} cells and this row has {len(cells)}; check its quotes, or --delimiter"
    return Row(line, UnreadableError(message))


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _cells(line: str, delimiter: str) -> list[str]:
    return _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))


def _find_header(lines: list[Line], delimiters: str, fields: Fields) -> tuple[int, str]:
    """The line and the delimiter that name a text column. A data cell that reads "text" has wide lines above it."""
    splits = [(number, own, _cells(line, own)) for number, line in lines for own in delimiters]
    for number, delimiter, cells in sorted(splits, key=lambda split: (len(split[2]) < 2, split[0], -len(split[2]))):
        above = max((sum(map(bool, other)) for earlier, _, other in splits if earlier < number), default=0)
        named = names_for("id", cells, fields) or names_for("title", cells, fields)
        if names_for("text", cells, fields) and (named or above < max(2, sum(map(bool, cells)))):
            return number, delimiter
    is_one_column = all(len(cells) < 2 for *_, cells in splits)
    lacks_delimiter = is_one_column and names_for("text", _OTHER_DELIMITER.split(lines[0][1]), fields)
    if not (fields.text or fields.id or fields.title or lacks_delimiter):
        raise NoRowsError
    number, _, cells = next((split for split in splits if len(split[2]) > 1), splits[0])
    what = "text column" if fields.text is None else f"column {fields.text!r}"
    fix = "name it with --text-field" + (", or set --delimiter" if len(cells) < 2 else "")
    raise UnreadableError(f"has no {what} among {listed(cells)}; {fix}", number)


def _column_names(header: list[str], line: int, fields: Fields) -> list[str]:
    try:
        for role in ("text", "id", "title"):
            name_for(role, header, fields)
    except UnreadableError as error:
        raise UnreadableError(str(error), line) from None
    return [
        name if name and name not in header[:index] else f"{name} column {index + 1}".strip()
        for index, name in enumerate(header)
    ]


def _records(lines: Iterator[Line], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's first line, and its cells or None for bad quoting. The lines that a bad quote took are reread."""
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterable[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error:
            number, text = taken[0]
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            yield number, _loose_cells(text, delimiter)


def _loose_cells(line: str, delimiter: str) -> list[str] | None:
    """The cells of a line whose quotes pair up, though not as CSV has them."""
    if line.count('"') % 2:
        return None
    if delimiter == "\t":  # many TSV files have no quoting, so a quote there is part of the text
        return line.rstrip("\n").split("\t")
    unpadded = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([unpadded], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None
