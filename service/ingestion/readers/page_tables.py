"""Finds the tables on a PDF page by how its text lines up, whether or not they have rules."""

import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

_SHORT_WORDS = 4
_NEAR_LINES = 8
_ROW_GAP, _ALIGNED_ROW_GAP = 4, 10  # font sizes
_PROSE_GAP, _OFF_ROW = 1.7, 0.3  # the same
_PROSE_LINES, _PROSE_WORDS, _MOSTLY = 3, 4, 0.7


class Cell(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float


@dataclass(eq=False)
class Line:
    cells: list[Cell]
    baseline: float
    size: float


@dataclass(frozen=True)
class Table:
    rows: list[list[str]]
    size: float
    header: list[Cell]


Column = tuple[float, float]


def tables_in(lines: Sequence[Line]) -> Iterator[Line | Table]:
    """Lines that are in no table keep the order of the page's content, which is how columns of prose are read."""
    rows, index, taken = _rows(lines), 0, set[Line]()
    while index < len(lines):
        if lines[index] not in taken:
            if band := _band(lines, index, rows):
                taken.update(line for row in band for line in row)
                band.sort(key=lambda row: -row[0].baseline)
                if prose := _as_prose(band):
                    yield from prose
                else:
                    yield Table(_grid(band), lines[index].size, _cells(band[0]))
            else:
                yield lines[index]
        index += 1


def is_right_to_left(text: str) -> bool:
    """By most of its letters."""
    kinds = [] if text.isascii() else list(map(unicodedata.bidirectional, text))
    return kinds.count("R") + kinds.count("AL") > kinds.count("L")


def in_reading_order(cells: Sequence[Cell]) -> Sequence[Cell]:
    return cells[::-1] if is_right_to_left("".join(cell.text for cell in cells)) else cells


def _as_prose(band: Sequence[Sequence[Line]]) -> list[Line]:
    """A column at a time, if these are columns of running text that were written a line at a time across the page."""
    first, size = _cells(band[0]), band[0][0].size
    cells, places = [cell for row in band for cell in _cells(row)], [(one.left, one.right) for one in first]
    columns = [[cell for cell in cells if _overlapped(places, cell) == [number]] for number in range(len(first))]

    def is_running(column: list[Cell]) -> bool:
        width = max((cell.right - cell.left for cell in column), default=0)
        full = [len(one.text.split()) >= _PROSE_WORDS and one.right - one.left > 0.8 * width for one in column[:-1]]
        going_on = [
            above.baseline - one.baseline < _PROSE_GAP * size and one.text[0].isalpha() and not one.text[0].isupper()
            for above, one in pairwise(column)
        ]
        return len(column) >= _PROSE_LINES and statistics.mean(full) >= _MOSTLY and statistics.mean(going_on) >= 0.5

    if sum(map(len, columns)) < len(cells) or not all(map(is_running, columns)):
        return []
    columns = columns[::-1] if in_reading_order(first)[0] is not first[0] else columns
    return [Line([cell], cell.baseline, size) for column in columns for cell in column]


def lines_up(cells: Sequence[Cell], header: Sequence[Cell]) -> bool:
    """Whether there are several, and each stands under a header cell of its own."""
    under = [tuple(_overlapped([(one.left, one.right) for one in header], cell)) for cell in cells]
    return len(set(under)) == len(cells) > 1 and all(len(own) == 1 for own in under)


def _cells(row: Sequence[Line]) -> list[Cell]:
    return sorted((cell for line in row for cell in line.cells), key=lambda cell: cell.left)


def _rows(lines: Sequence[Line]) -> dict[Line, list[Line]]:
    """Under its first line, each row: lines side by side that were written a column or a wrapped cell at a time."""
    rows, by_height = dict[Line, list[Line]](), defaultdict[int, list[tuple[int, Line]]](list)

    def is_short(line: Line) -> bool:
        return all(len(cell.text.split()) <= _SHORT_WORDS and len(cell.text) <= 8 * _SHORT_WORDS for cell in line.cells)

    def ends_prose(index: int) -> bool:
        """Whether it goes on from a long line just above, and so is short only because its paragraph ends."""
        above, line = lines[max(0, index - 1)], lines[index]
        is_below = 0 < above.baseline - line.baseline < _PROSE_GAP * line.size and not is_short(above)
        is_single = len(above.cells) == len(line.cells) == 1
        return is_below and is_single and abs(above.cells[0].left - line.cells[0].left) < line.size

    for index, line in enumerate(lines):
        height = round(line.baseline)
        for at, other in (pair for near in (0, -1, 1) for pair in by_height[height + near][-1:]):
            short, row = (
                (is_short(line) + is_short(other)) * (not ends_prose(index) and not ends_prose(at)),
                rows[other],
            )
            if (short == 2 or (short and index - at <= _NEAR_LINES)) and _cells(row)[-1].right < line.cells[0].left:
                row.append(line)
                break
        else:
            rows[line] = [line]
            by_height[height].append((index, line))
    return rows


def _band(lines: Sequence[Line], start: int, rows: dict[Line, list[Line]]) -> list[list[Line]]:
    """The rows of the table that starts here, if one does. Lines with one cell may continue a wrapped one."""
    if len(_cells(rows.get(lines[start], ()))) < 2:
        return []
    band, sure = [rows[lines[start]]], 0
    gaps = _cells(band[0])[1:]
    for row in (rows[lines[index]] for index in range(start + 1, len(lines)) if lines[index] in rows):
        cells, above = _cells(row), band[-1][0]
        bridges = len(cells) == 1 and any(cells[0].left + row[0].size < gap.left < cells[0].right for gap in gaps)
        widest = _ALIGNED_ROW_GAP if lines_up(cells, _cells(band[0])) else _ROW_GAP
        if bridges or abs(above.baseline - row[0].baseline) > widest * above.size or len(band) - sure > _NEAR_LINES:
            break
        band.append(row)
        if len(cells) > 1:
            sure, gaps = len(band), max(gaps, cells[1:], key=len)
    if not sure:
        return []
    last = _cells(band[sure - 1])[0]
    return band[:sure] + list(takewhile(lambda row: row[0].cells[0].left > last.right, band[sure:]))


def _overlapped(columns: Sequence[Column], cell: Cell) -> list[int]:
    return [index for index, (left, right) in enumerate(columns) if cell.left < right and left < cell.right]


def _grid(band: Sequence[Sequence[Line]]) -> list[list[str]]:
    rows, columns = _with_labels([_cells(row) for row in band], band[0][0].size), list[Column]()
    for cell in (cell for row in sorted(rows, key=len, reverse=True) for cell in row):
        if not (own := _overlapped(columns, cell)):
            columns = sorted([*columns, (cell.left, cell.right)])
        elif len(own) == 1:
            columns[own[0]] = (min(columns[own[0]][0], cell.left), max(columns[own[0]][1], cell.right))
    grid = [[""] * len(columns) for _ in rows]
    for texts, row in zip(grid, rows, strict=True):
        for cell in row:
            for index in _overlapped(columns, cell) or [0]:  # one that spans several stands in each
                texts[index] = f"{texts[index]} {cell.text}".strip()
    # Numbers that are set right need not touch a header that is set left. Such halves never share a row.
    for index in reversed(range(1, len(columns))):
        others = [n for n in (index - 1, index + 1) if 0 <= n < len(grid[0]) and grid[0][n] and not grid[0][index]]
        if free := [n for n in others if not any(texts[n] and texts[index] for texts in grid)]:
            for texts in grid:
                texts[free[0]] += texts[index]
                del texts[index]
    return [texts[::-1] for texts in grid] if is_right_to_left("".join(map("".join, grid))) else grid


def _with_labels(rows: list[list[Cell]], size: float) -> list[list[Cell]]:
    """A label in the first column that is centred on several rows goes into each of them, if all fit that way."""
    (header, *body), others = rows, rows[0][1].left if len(rows[0]) > 1 else 0
    labels = [row[0] for row in body if row[0].right < others and row[0].left <= header[0].right]
    rests = [rest for row in body if (rest := [cell for cell in row if cell not in labels])]
    heights, labelled = [statistics.median(cell.baseline for cell in rest) for rest in rests], list[list[Cell]]()
    for label in labels:
        start = len(labelled)
        ends = (
            end
            for end in range(start, len(rests))
            if abs((heights[start] + heights[end]) / 2 - label.baseline) < _OFF_ROW * size
        )
        if (end := next(ends, None)) is None:
            return rows
        labelled += ([label, *rest] for rest in rests[start : end + 1])
    return [header, *labelled] if len(labelled) == len(rests) > len(labels) else rows
