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
    if declared:
        return head, filled[1:], fields.delimiter or declared[1]
    return head, filled, fields.delimiter or _DELIMITERS


def whole_table(stream: TextIO, fields: Fields) -> str:
    """For one without a text column. The delimiter is the one that gives the most lines the same number of cells."""
    lines = enumerate(stream, 1)
    head, filled, delimiters = _head(lines, fields)
    first_number, first_line = filled[0]

    def regularity(delimiter: str) -> tuple[int, int]:
        """The most lines that it parts into one number of cells, and that number."""
        counts = Counter(len(next(csv.reader([line], delimiter=delimiter))) for _, line in filled)
        return max(((lines, cells) for cells, lines in counts.items() if cells > 1), default=(0, 0))

    delimiter = max(delimiters, key=regularity)
    regular_lines, _ = regularity(delimiter)
    is_rare = 2 * regular_lines <= len(filled) and len(_cells(first_line, delimiter)) < 2
    if is_rare and delimiters == _DELIMITERS:  # a single column, with a comma here and there
        delimiter = _NO_DELIMITER
    rows: list[list[str]] = []
    for line, cells in _records(chain(head[first_number - 1 :], lines), delimiter):
        if cells is None:
            raise UnreadableError(_BAD_QUOTE, line)
        used = _trimmed(cells)
        if used:
            rows.append(used)
    if max(map(len, rows)) == 1:  # its first row may be no header, so repeats of it stay
        return markdown.table(rows)
    start = next((number for number, row in enumerate(rows) if _count_filled(row) > 1), 0)
    titles = [" ".join(row).strip() for row in rows[:start]]
    header = rows[start]
    body = [row for row in rows[start:] if row != header]
    width = max(map(len, rows))
    padded = (row + [""] * (width - len(row)) for row in [header, *body])
    return "\n\n".join([*titles, markdown.table(padded)])


def table_rows(stream: TextIO, fields: Fields) -> Iterator[Row]:
    lines = enumerate(stream, 1)
    head, filled, delimiters = _head(lines, fields)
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
        else:
            used = _trimmed(cells)
            if used and used != header:  # joined exports repeat their header
                row = _row(line, cells, names, len(used))
                yield replace(row, is_total=True) if _is_total(row, used, fields) else row


def _is_total(row: Row, cells: list[str], fields: Fields) -> bool:
    """It would be a bad row, and has nothing but figures, or those behind a word such as "Total"."""
    if not isinstance(row.values, UnreadableError) and row.values[names_for("text", row.values, fields)[0]]:
        return False
    first, *others = filter(None, cells)
    if _TOTAL.match(first):
        return all(map(_FIGURE.fullmatch, others))
    return not cells[0] and all(map(_FIGURE.fullmatch, [first, *others]))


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


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell)


def _cells(line: str, delimiter: str) -> list[str]:
    return _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))


def _find_header(lines: list[Line], delimiters: str, fields: Fields) -> tuple[int, str]:
    """The line and the delimiter that name a text column. A data cell that reads "text" has wide lines above it."""

    def likeliest_first(split: tuple[int, str, list[str]]) -> tuple[bool, int, int]:
        number, _, cells = split
        return len(cells) < 2, number, -len(cells)

    splits = [(number, delimiter, _cells(line, delimiter)) for number, line in lines for delimiter in delimiters]
    for number, delimiter, cells in sorted(splits, key=likeliest_first):
        if not names_for("text", cells, fields):
            continue
        widest_above = max((_count_filled(other) for earlier, _, other in splits if earlier < number), default=0)
        named = names_for("id", cells, fields) or names_for("title", cells, fields)
        if named or widest_above < max(2, _count_filled(cells)):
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
    to_reread: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterable[str]:
        while True:
            line = to_reread.popleft() if to_reread else next(lines, None)
            if line is None:
                return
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
            to_reread.extendleft(reversed(taken[1:]))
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
