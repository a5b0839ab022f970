"""Puts a PDF page's characters together as lines, paragraphs and tables. Distances are in font sizes."""

import bisect
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from service.ingestion.readers import markdown
from service.ingestion.readers.page_tables import Cell, Line, in_reading_order, is_right_to_left, lines_up, tables_in
from service.ingestion.readers.scripts import LOWERED, RAISED, STRUCK, within

_NEW_LINE = 0.7
_NEW_CELL = 0.9
_NEW_WORD = 0.2
_NEW_PARAGRAPH = 1.7
_AFTER_LIST_MARK = 2.5
_DROP_CAP = 1.8
_BACK = 2  # text that starts so much further back, on another baseline, is another line
_DOWN = 0.3  # to another baseline
_MARGIN_LINES = 3  # a page's header or footer, and one more
_LIST_MARK = re.compile(r"[^\w$€£¥]|\(?(\d{1,2}|[a-z]|[ivx]+)[.)]")


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float


class Glyph(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    size: float
    after_space: bool
    is_guessed: bool = False
    """Whether its font does not say which character it is."""


@dataclass(frozen=True)
class Block:
    text: str
    size: float
    header: Sequence[Cell] = ()
    """A table's."""


def blocks_of(
    glyphs: Iterable[Glyph], rules: Iterable[Box], values: Sequence[tuple[Box, str]], before: Sequence[Block]
) -> list[Block]:
    """`rules` may strike text through, and `values` were filled in or typed over it. `before` is the last page."""
    heights = sorted(((box.bottom + box.top) / 2, box.left, box.right) for box in rules)
    lines = [_line(own, heights) for own in _by_line(glyphs)]
    _join_justified(lines)
    for box, value in values:
        _fill_in(lines, box, value)
    headers = [block.header for block in before[-_MARGIN_LINES:] if block.header]
    _continue_table(lines, headers[-1] if headers else ())
    return _blocks(lines)


def blocks_of_lines(lines: Iterable[list[Glyph]]) -> list[Block]:
    """For text that is already sorted into lines. A glyph may be many characters."""
    return _blocks([_line(glyphs, []) for glyphs in lines])


def _blocks(lines: Sequence[Line]) -> list[Block]:
    blocks: list[Block] = []
    above = None
    for found in tables_in(lines):
        if not isinstance(found, Line):
            blocks.append(Block(markdown.table(found.rows), found.size, found.header))
            above = None
            continue
        text = " ".join(cell.text for cell in in_reading_order(found.cells))
        if above and abs(above.size - found.size) < 0.1 * found.size and _runs_on(above, found):
            blocks[-1] = Block(f"{blocks[-1].text}\n{text}", blocks[-1].size)
        else:
            blocks.append(Block(text, found.size))
        above = found
    return blocks


def _join_justified(lines: list[Line]) -> None:
    """Single words that are evenly spread over the width of the prose above or below them are no cells."""
    for line, neighbour in [*pairwise(lines[::-1]), *pairwise(lines), *pairwise(lines[::-1])]:
        first, last = line.cells[0], line.cells[-1]
        other = neighbour.cells[0]
        size = line.size
        gaps = [after.left - before.right for before, after in pairwise(line.cells)]
        if not gaps or max(gaps) - min(gaps) > _NEW_WORD * size or any(" " in cell.text for cell in line.cells):
            continue
        is_prose = len(neighbour.cells) == 1 and " " in other.text
        is_near = abs(line.baseline - neighbour.baseline) < _NEW_PARAGRAPH * size
        is_as_wide = abs(last.right - other.right) < size / 2 and abs(first.left - other.left) < 3 * size
        if is_prose and is_near and is_as_wide:
            text = " ".join(cell.text for cell in in_reading_order(line.cells))
            line.cells = [first._replace(text=text, right=last.right)]


def _continue_table(lines: list[Line], header: Sequence[Cell]) -> None:
    """Repeats the header above rows that go on from the last page. A whole row without numbers starts a new table."""
    for index, line in enumerate(lines[:_MARGIN_LINES]):
        if lines_up(line.cells, header):
            if len(line.cells) < len(header) or any(re.match(r"\W*\d", cell.text) for cell in line.cells):
                lines.insert(index, Line(list(header), line.baseline + 1.5 * line.size, line.size))
            return


def _runs_on(above: Line, line: Line) -> bool:
    return above.cells[-1].text.endswith("-") or 0 < above.baseline - line.baseline < _NEW_PARAGRAPH * line.size


def _by_line(glyphs: Iterable[Glyph]) -> Iterator[list[Glyph]]:
    line: list[Glyph] = []
    for glyph in glyphs:
        if len(line) == 1 and (line[0].text + glyph.text).isalpha() and line[0].size > _DROP_CAP * glyph.size:
            line[0] = largest = line[0]._replace(baseline=glyph.baseline, size=glyph.size, right=glyph.left)
        if not line:
            largest = glyph
        elif _is_off_line(glyph, largest) or _returns(line, glyph):
            yield line
            line = []
            largest = glyph
        if glyph.size > largest.size:
            largest = glyph
        line.append(glyph)
    if line:
        yield line


def _is_off_line(glyph: Glyph, largest: Glyph) -> bool:
    return abs(glyph.baseline - largest.baseline) > _NEW_LINE * max(glyph.size, largest.size)


def _returns(line: list[Glyph], glyph: Glyph) -> bool:
    """Whether it goes back to start another line, which may lie close to this one."""
    last = line[-1]
    if abs(last.baseline - glyph.baseline) <= _DOWN * last.size:
        return False
    if min(last.size, glyph.size) < 0.9 * max(last.size, glyph.size):  # one of them is raised or lowered
        return False
    back = glyph.left - last.right if is_right_to_left(line[0].text) else last.left - glyph.right
    return back > _BACK * last.size


def _line(glyphs: list[Glyph], rules: list[tuple[float, float, float]]) -> Line:
    """Where the writing changes direction, characters that follow each other are far apart. So places decide there."""
    order = list(range(len(glyphs)))
    if any(is_right_to_left(glyph.text) for glyph in glyphs):
        order.sort(key=lambda at: glyphs[at].left)
    runs = [order[:1]]
    for before, at in pairwise(order):
        is_mark = len(runs) == 1 and len(runs[0]) < 6 and _LIST_MARK.fullmatch("".join(glyphs[n].text for n in runs[0]))
        size = max(glyphs[before].size, glyphs[at].size)
        if _gap(glyphs[before], glyphs[at]) > (_AFTER_LIST_MARK if is_mark else _NEW_CELL) * size:
            runs.append([])
        runs[-1].append(at)
    groups = [[glyphs[at] for at in sorted(run)] for run in runs]
    baseline, size = _usual(glyphs)
    lowest = bisect.bisect(rules, (baseline + 0.15 * size,))
    highest = bisect.bisect(rules, (baseline + 0.55 * size,))
    crossing = rules[lowest:highest]
    return Line([_cell(group, crossing) for group in groups], baseline, size)


def _gap(before: Glyph, glyph: Glyph) -> float:
    """In either direction of writing."""
    return max(glyph.left - before.right, before.left - glyph.right)


def _usual(glyphs: list[Glyph]) -> tuple[float, float]:
    """The baseline and the size of most of them, with the larger ones counting for more."""
    weights = Counter[tuple[float, float]]()
    for glyph in glyphs:
        weights[round(glyph.baseline, 1), round(glyph.size, 1)] += round(glyph.size**3)
    return weights.most_common(1)[0][0]


def _cell(glyphs: list[Glyph], rules: list[tuple[float, float, float]]) -> Cell:
    baseline, size = _usual(glyphs)
    pieces = []
    left, right = min(glyph.left for glyph in glyphs), max(glyph.right for glyph in glyphs)
    strikes = [(start, end) for _, start, end in rules if left - size < start and end < right + size]
    for before, glyph in zip([None, *glyphs], glyphs, strict=False):
        text = glyph.text
        if before and (glyph.after_space or _gap(before, glyph) > _NEW_WORD * size):
            text = " " + text
        rise = (glyph.baseline - baseline) / max(size, 0.1)
        if glyph.size <= size + 0.1 and abs(rise) > (0.1 if glyph.size < 0.9 * size else 0.25):
            text = within(text, RAISED if rise > 0 else LOWERED)
        if any(start < (glyph.left + glyph.right) / 2 < end for start, end in strikes):
            text = within(text, STRUCK)
        pieces.append(text)
    # Where a character is 16 bits wide, PDFium gives the two halves of one that is wider.
    return Cell("".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace"), left, right, baseline)


def _fill_in(lines: list[Line], box: Box, value: str) -> None:
    """It joins the line that it stands on, and otherwise follows the nearest one above it."""
    cell = Cell(value, box.left, box.right, box.bottom)
    beside = [line for line in lines if box.bottom - 0.3 * line.size < line.baseline < box.top]
    if beside:
        line = min(beside, key=lambda one: min(max(c.left - box.right, box.left - c.right) for c in one.cells))
        line.cells.insert(sum(1 for other in line.cells if other.left <= cell.left), cell)
        return
    higher = [(line.baseline, index) for index, line in enumerate(lines) if line.baseline >= box.top]
    index = min(higher)[1] if higher else -1
    lines.insert(index + 1, Line([cell], box.bottom, lines[index].size if lines else 10))
