"""The order in which a slide's shapes are read. The converter goes by rows, which parts headings from their lists."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from docling.backend.mspowerpoint_backend import MsPowerpointDocumentBackend

_TALLER = 1.5


class SlideBackend(MsPowerpointDocumentBackend):  # type: ignore[misc]
    def _iter_shapes_by_position(self, shapes: Iterable[Any]) -> Iterator[Any]:
        """Rows that line up and end in bodies under headings are read a column at a time. A grid of labels is not."""
        held: list[list[Any]] = []
        for row in _rows(super()._iter_shapes_by_position(shapes)):
            if not (held and _line_up(held[-1], row)):
                yield from (shape for earlier in held for shape in earlier)
                held = []
            held.append(row)
            if len(held) > 1 and all(map(_heads, held[0], row)):
                yield from (shape for column in zip(*held, strict=True) for shape in column)
                held = []
        yield from (shape for earlier in held for shape in earlier)


def _is_placed(shape: Any) -> bool:
    return None not in (shape.left, shape.top, shape.width, shape.height)


def _rows(shapes: Iterable[Any]) -> list[list[Any]]:
    """Shapes without content, such as a card's frame, are left out."""
    rows: list[list[Any]] = []
    for shape in shapes:
        if shape.has_text_frame and not shape.text_frame.text.strip() and shape.element.find(".//{*}oMath") is None:
            continue
        last = rows[-1][-1] if rows and _is_placed(shape) and _is_placed(rows[-1][-1]) else None
        if last is not None and 2 * abs(shape.top - last.top) <= min(shape.height, last.height):
            rows[-1] = sorted([*rows[-1], shape], key=lambda one: one.left)
        else:
            rows.append([shape])
    return rows


def _line_up(upper: Sequence[Any], lower: Sequence[Any]) -> bool:
    pairs = zip(upper, lower, strict=False)
    return len(upper) == len(lower) > 1 and all(a.left < b.left + b.width / 2 < a.left + a.width for a, b in pairs)


def _heads(upper: Any, lower: Any) -> bool:
    """Whether the upper shape looks like the heading of the lower."""
    above, below = _paragraphs(upper), _paragraphs(lower)
    return above > 0 and (below > above or lower.height >= _TALLER * upper.height)


def _paragraphs(shape: Any) -> int:
    return len(shape.text_frame.paragraphs) if shape.has_text_frame else 0
