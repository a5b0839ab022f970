"""Finds the tables on a PDF page by how its text lines up, whether or not they have rules."""

import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

_SHORT_WORDS = 4
_NEAR_LINES = 8
_PROSE_LINES = 3
_PROSE_WORDS = 4
_MOSTLY = 0.7
# In font sizes:
_ROW_GAP = 4
_ALIGNED_ROW_GAP = 10
_PROSE_GAP = 1.7
_OFF_ROW = 0.3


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
    rows = _rows(lines)
    taken: set[Line] = set()
    for index, line in enumerate(lines):
        if line in taken:
            continue
        band = _band(lines, index, rows)
        if not band:
            yield line
            continue
        for row in band:
            taken.update(row)
        band.sort(key=lambda row: -row[0].baseline)
        prose = _as_prose(band)
        if prose:
            yield from prose
        else:
            yield Table(rows=_grid(band), size=line.size, header=_cells(band[0]))


def is_right_to_left(text: str) -> bool:
    """By most of its letters."""
    kinds = [] if text.isascii() else list(map(unicodedata.bidirectional, text))
    return kinds.count("R") + kinds.count("AL") > kinds.count("L")


def in_reading_order(cells: Sequence[Cell]) -> Sequence[Cell]:
    return cells[::-1] if is_right_to_left("".join(cell.text for cell in cells)) else cells


def _as_prose(band: Sequence[Sequence[Line]]) -> list[Line]:
    """A column at a time, if these are columns of running text that were written a line at a time across the page."""
    first, size = _cells(band[0]), band[0][0].size
    cells = [cell for row in band for cell in _cells(row)]
    places = [(one.left, one.right) for one in first]
    columns = [[cell for cell in cells if _overlapped(places, cell) == [number]] for number in range(len(first))]

    def is_running(column: list[Cell]) -> bool:
        width = max((cell.right - cell.left for cell in column), default=0)
        full = [len(one.text.split()) >= _PROSE_WORDS and one.right - one.left > 0.8 * width for one in column[:-1]]
        going_on = [
            above.baseline - one.baseline < _PROSE_GAP * size and one.text[0].isalpha() and not one.text[0].isupper()
            for above, one in pairwise(column)
        ]
        return len(column) >= _PROSE_LINES and _share(full) >= _MOSTLY and _share(going_on) >= 0.5

    if sum(map(len, columns)) < len(cells) or not all(map(is_running, columns)):
        return []
    if in_reading_order(first)[0] is not first[0]:
        columns.reverse()
    return [Line([cell], cell.baseline, size) for column in columns for cell in column]


def _share(flags: list[bool]) -> float:
    return flags.count(True) / len(flags)


def lines_up(cells: Sequence[Cell], header: Sequence[Cell]) -> bool:
    """Whether there are several, and each stands under a header cell of its own."""
    under = [tuple(_overlapped([(one.left, one.right) for one in header], cell)) for cell in cells]
    return len(set(under)) == len(cells) > 1 and all(len(own) == 1 for own in under)


def _cells(row: Sequence[Line]) -> list[Cell]:
    return sorted((cell for line in row for cell in line.cells), key=lambda cell: cell.left)


def _rows(lines: Sequence[Line]) -> dict[Line, list[Line]]:
    """Under its first line, each row: lines side by side that were written a column or a wrapped cell at a time."""
    rows: dict[Line, list[Line]] = {}
    last_at_height: dict[int, int] = {}  # the index of the last line that has started a row there

    def is_short(line: Line) -> bool:
        return all(len(cell.text.split()) <= _SHORT_WORDS and len(cell.text) <= 8 * _SHORT_WORDS for cell in line.cells)

    def ends_prose(index: int) -> bool:
        """Whether it goes on from a long line just above, and so is short only because its paragraph ends."""
        above, line = lines[max(0, index - 1)], lines[index]
        is_below = 0 < above.baseline - line.baseline < _PROSE_GAP * line.size and not is_short(above)
        is_single = len(above.cells) == len(line.cells) == 1
        return is_below and is_single and abs(above.cells[0].left - line.cells[0].left) < line.size

    def joins_row(index: int, first_index: int) -> bool:
        """Two short lines join however far apart they were written. If only one is short, they must be near."""
        line, first = lines[index], lines[first_index]
        if ends_prose(index) or ends_prose(first_index):
            return False
        if index - first_index <= _NEAR_LINES:
            are_cells = is_short(line) or is_short(first)
        else:
            are_cells = is_short(line) and is_short(first)
        return are_cells and _cells(rows[first])[-1].right < line.cells[0].left

    for index, line in enumerate(lines):
        height = round(line.baseline)
        for near in (height, height - 1, height + 1):
            first_index = last_at_height.get(near)
            if first_index is not None and joins_row(index, first_index):
                rows[lines[first_index]].append(line)
                break
        else:
            rows[line] = [line]
            last_at_height[height] = index
    return rows


def _band(lines: Sequence[Line], start: int, rows: dict[Line, list[Line]]) -> list[list[Line]]:
    """The rows of the table that starts here, if one does. Lines with one cell may continue a wrapped one."""
    if len(_cells(rows.get(lines[start], ()))) < 2:
        return []
    band = [rows[lines[start]]]
    sure = 0  # how many rows there are up to the last that has several cells
    gaps = _cells(band[0])[1:]
    for row in (rows[lines[index]] for index in range(start + 1, len(lines)) if lines[index] in rows):
        cells, above = _cells(row), band[-1][0]
        bridges = len(cells) == 1 and any(cells[0].left + row[0].size < gap.left < cells[0].right for gap in gaps)
        widest = _ALIGNED_ROW_GAP if lines_up(cells, _cells(band[0])) else _ROW_GAP
        if bridges or abs(above.baseline - row[0].baseline) > widest * above.size or len(band) - sure > _NEAR_LINES:
            break
        band.append(row)
        if len(cells) > 1:
            sure = len(band)
            gaps = max(gaps, cells[1:], key=len)
    if not sure:
        return []
    last = _cells(band[sure - 1])[0]
    return band[:sure] + list(takewhile(lambda row: row[0].cells[0].left > last.right, band[sure:]))


def _overlapped(columns: Sequence[Column], cell: Cell) -> list[int]:
    return [index for index, (left, right) in enumerate(columns) if cell.left < right and left < cell.right]


def _columns(rows: Sequence[Sequence[Cell]]) -> list[Column]:
    """The rows with the most cells come first, so that a cell that spans several columns does not join them."""
    columns: list[Column] = []
    for row in sorted(rows, key=len, reverse=True):
        for cell in row:
            overlapped = _overlapped(columns, cell)
            if not overlapped:
                columns = sorted([*columns, (cell.left, cell.right)])
            elif len(overlapped) == 1:
                (index,) = overlapped
                left, right = columns[index]
                columns[index] = (min(left, cell.left), max(right, cell.right))
    return columns


def _grid(band: Sequence[Sequence[Line]]) -> list[list[str]]:
    """The texts of a table's cells, a row at a time."""
    rows = _with_labels([_cells(row) for row in band], band[0][0].size)
    columns = _columns(rows)
    grid = [[""] * len(columns) for _ in rows]
    for texts, row in zip(grid, rows, strict=True):
        for cell in row:
            for index in _overlapped(columns, cell) or [0]:  # one that spans several stands in each
                texts[index] = f"{texts[index]} {cell.text}".strip()
    # Numbers that are set right need not touch a header that is set left. Such halves never share a row.
    for index in reversed(range(1, len(columns))):
        others = [n for n in (index - 1, index + 1) if 0 <= n < len(grid[0]) and grid[0][n] and not grid[0][index]]
        free = [n for n in others if not any(texts[n] and texts[index] for texts in grid)]
        if free:
            for texts in grid:
                texts[free[0]] += texts[index]
                del texts[index]
    return [texts[::-1] for texts in grid] if is_right_to_left("".join(map("".join, grid))) else grid


def _with_labels(rows: list[list[Cell]], size: float) -> list[list[Cell]]:
    """A label in the first column that is centred on several rows goes into each of them, if all fit that way."""
    header, *body = rows
    second_column = header[1].left if len(header) > 1 else 0
    labels = [row[0] for row in body if row[0].right < second_column and row[0].left <= header[0].right]
    without_labels = ([cell for cell in row if cell not in labels] for row in body)
    rests = [rest for rest in without_labels if rest]
    heights = [statistics.median(cell.baseline for cell in rest) for rest in rests]
    labelled: list[list[Cell]] = []
    for label in labels:
        start = len(labelled)
        ends = (
            end
            for end in range(start, len(rests))
            if abs((heights[start] + heights[end]) / 2 - label.baseline) < _OFF_ROW * size
        )
        end = next(ends, None)
        if end is None:
            return rows
        labelled += ([label, *rest] for rest in rests[start : end + 1])
    return [header, *labelled] if len(labelled) == len(rests) > len(labels) else rows
