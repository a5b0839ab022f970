"""An RTF table has no columns: each row says where its cells end. So a merged cell is only a wider one."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

CELL = "\ufdda"  # a noncharacter, as in scripts.py
WORDS = ("trowd", "clvmrg", "clmrg", "cellx")
_MOST_CELLS = 256


@dataclass(frozen=True)
class Row:
    """Each cell as its right edge, behind "^" if it continues the cell above, or "<" the one before."""

    cells: tuple[str, ...] = ()
    merged: str = ""

    def after(self, word: str, number: int) -> "Row":
        if word == "trowd":
            return Row()
        if word == "cellx":
            return Row((*self.cells[:_MOST_CELLS], f"{self.merged}{number}"))
        return Row(self.cells, "^" if word == "clvmrg" else "<")

    def __str__(self) -> str:
        return " ".join(self.cells)


NO_CELLS = Row()


def rows_of(lines: Iterable[str]) -> list[list[str]]:
    """A line has cells that each end in CELL, and then a `Row`. A merged cell's text stands in each that it spans."""
    parsed = [_parsed(line) for line in lines]
    columns = max((_edges(cells) for _, cells in parsed), key=len)
    middles = [(left + right) / 2 for left, right in pairwise([0, *columns])]
    rows: list[list[str]] = []
    for texts, cells in parsed:
        edges = _edges(cells)
        spanning = [bisect.bisect_left(edges, middle) for middle in middles]
        if len(texts) < 2 or not cells:
            rows.append(texts)
            continue
        if len(edges) == len(columns) or not set(spanning) >= set(range(len(texts))):  # or it does not line up
            spanning = list(range(len(texts)))
        above = rows[-1] if rows else []
        row: list[str] = []
        for column, cell in enumerate(index for index in spanning if index < len(texts)):
            text = texts[cell].strip()
            if not text and cells[cell].startswith("^") and column < len(above):
                text = above[column]
            elif not text and cells[cell].startswith("<") and row:
                text = row[-1]
            row.append(text)
        rows.append(row)
    return rows


def _parsed(line: str) -> tuple[list[str], list[str]]:
    """Its texts, and what `Row` says of as many cells, if it does."""
    *texts, last = line.split(CELL)
    cells = last.split()
    fits = len(cells) == len(texts) and all(cell.lstrip("^<-").isdecimal() for cell in cells)
    return texts, cells if fits else []


def _edges(cells: list[str]) -> list[int]:
    return [int(cell.lstrip("^<")) for cell in cells]
