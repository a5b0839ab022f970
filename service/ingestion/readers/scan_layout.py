"""Puts the pieces of text that OCR has found on a page in reading order, for the layout that PDF pages get."""

import cmath
import statistics
from collections.abc import Iterator, Sequence
from itertools import groupby

from service.ingestion.readers import markdown
from service.ingestion.readers.ocr import Piece
from service.ingestion.readers.page_layout import Block, Glyph, blocks_of_lines

_BOX_HEIGHT = 1.2  # in font sizes
_HEADING_SIZE = 1.45  # boxes' heights vary too much to tell smaller headings
_LONGEST_HEADING = 200
_SAME_LINE = 0.5
_PROSE_LINES = 3
_PROSE_CHARACTERS = 20
_MOSTLY = 0.6
_LOST_WIDTH = 4  # in heights. Specks, stamps and signatures are shorter.


def blocks_of_scan(pieces: Sequence[Piece]) -> list[Block]:
    """Headings are marked here. The blocks have no size, since pixels cannot be compared with other pages' points."""
    glyphs = _straightened([piece for piece in pieces if piece.is_sure])
    if not glyphs:
        return []
    usual = statistics.median(glyph.size for glyph in glyphs for _ in glyph.text)
    lines = [_levelled(line, usual) for column in _columns(glyphs) for line in _lines(column)]
    blocks = []
    for block in blocks_of_lines(lines):
        is_heading = block.size > usual + 1 and len(block.text) <= _LONGEST_HEADING and not block.header
        blocks.append(Block(markdown.heading(block.text, 1) if is_heading else block.text, 0))
    return blocks


def has_lost_text(pieces: Sequence[Piece]) -> bool:
    return any(not piece.is_sure and piece.width > _LOST_WIDTH * piece.height for piece in pieces)


def _straightened(pieces: Sequence[Piece]) -> list[Glyph]:
    """From the top down, with a skewed page turned level. As in a PDF, heights count upwards."""
    corners = [[complex(x, -y) for x, y in piece.corners] for piece in pieces]
    slope = sum((right - left) * abs(right - left) for left, right, _, _ in corners)  # long lines show it best
    turn = cmath.rect(1, -cmath.phase(slope))
    glyphs = []
    for piece, own in zip(pieces, corners, strict=True):
        middle = sum(own) / 4 * turn
        left, right = middle.real - piece.width / 2, middle.real + piece.width / 2
        glyphs.append(Glyph(piece.text, left, right, middle.imag, piece.height / _BOX_HEIGHT, after_space=True))
    return sorted(glyphs, key=lambda glyph: -glyph.baseline)


def _columns(glyphs: list[Glyph]) -> list[list[Glyph]]:
    """Parts running text that stands side by side. A table's columns stay together."""
    gutters = sorted({round(one.left - one.size / 2) for one in glyphs if len(one.text) >= _PROSE_CHARACTERS})
    for gutter in gutters:
        start = 0
        for _, same in groupby(glyphs, lambda one: one.left < gutter < one.right):  # noqa: B023
            band = list(same)
            left = [one for one in band if one.right <= gutter]
            right = [one for one in band if one.left >= gutter]
            if _is_prose(left) and _is_prose(right):
                parts = (glyphs[:start], left, right, glyphs[start + len(band) :])
                return [column for part in parts for column in _columns(part)]
            start += len(band)
    return [glyphs]


def _is_prose(glyphs: Sequence[Glyph]) -> bool:
    """Its lines are long, and many go on from the one before."""
    if len(glyphs) < _PROSE_LINES:
        return False
    long = [one for one in glyphs if len(one.text) >= _PROSE_CHARACTERS]
    going_on = [one for one in glyphs[1:] if one.text[0].isalpha() and not one.text[0].isupper()]
    return len(long) / len(glyphs) >= _MOSTLY and len(going_on) / (len(glyphs) - 1) >= 0.5


def _lines(glyphs: Sequence[Glyph]) -> Iterator[list[Glyph]]:
    line: list[Glyph] = []
    for glyph in glyphs:
        if line and line[0].baseline - glyph.baseline > _SAME_LINE * min(line[0].size, glyph.size):
            yield line
            line = []
        line.append(glyph)
    if line:
        yield line


def _levelled(line: Sequence[Glyph], usual: float) -> list[Glyph]:
    """With one height and size, or the boxes' small differences would pass for superscripts and headings."""
    baseline = statistics.mean(glyph.baseline for glyph in line)
    size = min(glyph.size for glyph in line)
    size = size if size >= _HEADING_SIZE * usual else usual
    return [glyph._replace(baseline=baseline, size=size) for glyph in sorted(line, key=lambda glyph: glyph.left)]
