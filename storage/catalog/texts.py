"""Statements on documents' texts, which may be very long."""

from collections.abc import Iterator

import sqlalchemy as sa

from storage.db.schema import documents
from storage.document import Document

_PIECE = 1 << 16


def size_of_text(connection: sa.Connection) -> sa.ColumnElement[int]:
    """In bytes."""
    if connection.dialect.name == "sqlite":
        return sa.func.length(sa.cast(documents.c.text, sa.LargeBinary))
    return sa.func.octet_length(documents.c.text)


def has_text(connection: sa.Connection, number: int, text: str) -> bool:
    """The text is given apart, or SQLAlchemy would keep it with the cached statement."""
    same = sa.exists().where(documents.c.number == number, documents.c.text == sa.bindparam("given"))
    return bool(connection.scalar(sa.select(same), {"given": text}))


def body_in_pieces(connection: sa.Connection, number: int, overlap: int) -> Iterator[str]:
    """Any run of up to `overlap` characters lies whole in one of them. There are none if it has just been deleted."""
    row = connection.execute(sa.select(*documents.c["text", "title"]).filter_by(number=number)).first()
    body = Document(row.text, title=row.title).body if row else ""
    return (body[start : start + _PIECE + overlap] for start in range(0, len(body), _PIECE))
