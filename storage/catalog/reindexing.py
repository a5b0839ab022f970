"""Makes the indexes anew from the texts, for a catalog whose tables have just been brought to today's format."""

import sqlalchemy as sa

from storage.catalog.documents import document_of
from storage.db.schema import anchors, attributes, documents, passages, postings, vectors
from storage.document import Document
from storage.keys import place_of
from storage.outline import Location, locate, own_title
from storage.search.filters import index_metadata
from storage.search.indexing import Indexed, PassageRow, index

# The first format whose indexes are those of today's code. A change to them needs a new format here.
_INDEXED_AS_TODAY = 6


def reindex(connection: sa.Connection, version: int) -> None:
    """`version` is the format that it had."""
    if version < _INDEXED_AS_TODAY:
        _index_all(connection)


def _index_all(connection: sa.Connection) -> None:
    for table in (anchors, postings, attributes):
        connection.execute(table.delete())
    _index(connection, None, None)
    for number in connection.scalars(sa.select(documents.c.number)).all():
        document = document_of(row := connection.execute(sa.select(documents).filter_by(number=number)).one())
        index_metadata(connection, number, place_of(row.tenant, row.collection), document)
        if document.source is not None:
            connection.execute(documents.update().filter_by(number=number).values(own_title=own_title(document)))
        _index(connection, number, document)


def _index(connection: sa.Connection, number: int | None, document: Document | None) -> None:
    """A document's passages, or those of none."""
    own = connection.execute(sa.select(passages).filter_by(document=number).order_by(passages.c.number)).all()
    places = locate(document, (row.text for row in own)) if document else [Location()] * len(own)
    for row, place in zip(own, places, strict=True):
        indexed = Indexed.of(PassageRow(row.text, row.tokens, place), row.space, row.shelf)
        placed = passages.update().filter_by(number=row.number)
        connection.execute(placed.values(terms=indexed.terms.total(), **vars(place)))
        index(connection, {row.number: indexed})
        if (place.subject, place.context) != (row.subject, row.context):  # they are embedded with it
            connection.execute(vectors.delete().filter_by(passage=row.number))
