"""Finds the tables on a PDF page by how its text lines up, whether or not they have rules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

_SHORT_WORDS = 4
_NEAR_LINES = 8
_ROW_GAP, _ALIGNED_ROW_GAP = 4, 10  # font sizes


class Cell(NamedTuple):
    text: str
    left: float
    right: float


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
                yield Table(_grid(band), lines[index].size, _cells(band[0]))
            else:
                yield lines[index]
        index += 1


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

    for index, line in enumerate(lines):
        height = round(line.baseline)
        for at, other in (pair for near in (0, -1, 1) for pair in by_height[height + near][-1:]):
            short, row = is_short(line) + is_short(other), rows[other]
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
    rows, columns = [_cells(row) for row in band], list[Column]()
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
    return grid
