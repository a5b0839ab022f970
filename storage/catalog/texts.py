"""Reads stored texts as UTF-8, and uses them in pieces. One emoji makes a Python string take four bytes a character."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import sqlalchemy as sa

from storage.db.schema import Utf8WithoutNul, documents

_PIECE = 1 << 16


def size_of_text(connection: sa.Connection) -> sa.ColumnElement[int]:
    """In bytes."""
    if connection.dialect.name == "sqlite":
        return sa.func.length(sa.cast(documents.c.text, sa.LargeBinary))
    return sa.func.octet_length(documents.c.text)


def has_text(connection: sa.Connection, number: int, text: str) -> bool:
    with _utf8(connection, number) as stored:
        at = 0
        for start in range(0, len(text), _PIECE):
            piece = text[start : start + _PIECE].encode()
            if stored[at : at + len(piece)] != piece:
                return False
            at += len(piece)
        return at == len(stored)


def body_in_pieces(connection: sa.Connection, number: int, overlap: int) -> Iterator[str]:
    """Any run of up to `overlap` characters lies whole in one of them."""
    title = connection.scalar(sa.select(documents.c.title).filter_by(number=number))
    with _utf8(connection, number) as stored:
        for start in range(0, len(stored), _PIECE):
            run = bytes(stored[start : start + _PIECE + 4 * overlap])
            piece = run.decode(errors="ignore")  # an end may cut a character
            yield f"{title}\n{piece}" if title and not start else piece


def _utf8(connection: sa.Connection, number: int) -> AbstractContextManager["sqlite3.Blob | bytes"]:
    """Empty if the document has just been deleted. SQLite reads only the slices that are asked for."""
    if not isinstance(driver := connection.connection.driver_connection, sqlite3.Connection):
        whole = sa.func.convert_to(documents.c.text, "UTF8", type_=Utf8WithoutNul())
        return nullcontext(connection.scalar(sa.select(whole).where(documents.c.number == number)) or b"")
    try:
        return driver.blobopen(documents.name, documents.c.text.name, number, readonly=True)
    except sqlite3.OperationalError as error:
        if "no such rowid" not in str(error):
            raise
        return nullcontext(b"")
