"""Reads stored texts as UTF-8, and uses them in pieces. One emoji makes a Python string take four bytes a character."""

from collections.abc import Iterator

import sqlalchemy as sa

from storage.db.schema import documents, utf8_of

_PIECE = 1 << 16


def has_text(connection: sa.Connection, number: int, text: str) -> bool:
    stored, at = _utf8(connection, number), 0
    for start in range(0, len(text), _PIECE):
        if not stored.startswith(piece := text[start : start + _PIECE].encode(), at):
            return False
        at += len(piece)
    return at == len(stored)


def body_in_pieces(connection: sa.Connection, number: int, overlap: int) -> Iterator[str]:
    """Any run of up to `overlap` characters lies whole in one of them."""
    title, stored = connection.scalar(sa.select(documents.c.title).filter_by(number=number)), _utf8(connection, number)
    for start in range(0, len(stored), _PIECE):
        piece = stored[start : start + _PIECE + 4 * overlap].decode(errors="ignore")  # an end may cut a character
        yield f"{title}\n{piece}" if title and not start else piece


def _utf8(connection: sa.Connection, number: int) -> bytes:
    """Empty if the document has just been deleted."""
    return connection.scalar(sa.select(utf8_of(connection, documents.c.text)).filter_by(number=number)) or b""
