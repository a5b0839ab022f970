"""Statements on documents, for a caller that has a transaction."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import sqlalchemy as sa

from storage.catalog.deletions import count_deletion, deletions_of
from storage.catalog.learned import forget, forget_copies
from storage.catalog.texts import body_in_pieces, has_text
from storage.db.numbers import among, inserted
from storage.db.schema import attributes, documents, learned, passages, segments
from storage.document import Document
from storage.errors import IdTakenError
from storage.keys import Scope, place_of
from storage.kv.references import in_parts, let_go
from storage.origins import clash
from storage.outline import Location, locate, own_title
from storage.search import indexing
from storage.search.bounds import parse_bounds
from storage.search.filters import index_metadata
from storage.search.indexing import Indexed, PassageRow

_OVERLAP = 256  # characters, for an anchor or a short learned text


@dataclass(frozen=True, slots=True)
class SegmentRow:
    text: str
    tokens: int
    key: str
    model: int = 0
    """Stands for the model, recipe and dtype that the key is of."""


@dataclass
class Change:
    """What a change to documents leaves to be done once it is committed."""

    hidden: list[int] = field(default_factory=list)
    """Passages that are to be removed, if they are still hidden."""
    keys: set[str] = field(default_factory=set)
    """Those that were claimed or let go."""
    drops_text: bool = False
    removed: int = 0
    """The rows that its tables no longer have."""


def document_of(row: sa.Row[*tuple[Any, ...]]) -> Document:
    pages = tuple(row.page_starts or ())
    return Document(row.text, row.id, row.title, row.metadata, row.collection, row.source, pages, row.cuts or ())


def passage_rows(document: Document, rows: Sequence[SegmentRow]) -> list[PassageRow]:
    places = locate(document, (row.text for row in rows))
    return [PassageRow(row.text, row.tokens, place) for row, place in zip(rows, places, strict=True)]


def number_if_same(connection: sa.Connection, tenant: str, collection: str, document: Document) -> int | None:
    """Wherever it was read from."""
    if (number := number_of_text(connection, tenant, collection, document)) is None:
        return None
    row = connection.execute(sa.select(*documents.c["metadata", "page_starts"]).filter_by(number=number)).first()
    given = (document.metadata, document.page_starts)
    return number if row and (row.metadata, tuple(row.page_starts or ())) == given else None


def number_of_text(connection: sa.Connection, tenant: str, collection: str, document: Document) -> int | None:
    """If the document is stored with this title and text, whatever its metadata."""
    same = {"tenant": tenant, "collection": collection, "id": document.id, "title": document.title}
    number: int | None = connection.scalar(sa.select(documents.c.number).filter_by(**same))
    return number if number is not None and has_text(connection, number, document.text) else None


def origins_of(connection: sa.Connection, tenant: str, collection: str, ids: Collection[str]) -> dict[str, str | None]:
    """Of the documents that exist among `ids`."""
    own = sa.select(*documents.c["id", "origin"]).filter_by(tenant=tenant, collection=collection)
    return {row.id: row.origin for row in with_ids(connection, own, ids)}


def check_origins(connection: sa.Connection, tenant: str, collection: str, given: Sequence[Document]) -> None:
    """A file replaces only what came from it, or from the origin that it names. A write by id replaces anything."""
    from_files = {str(document.id): document for document in given if document.origin is not None}
    for name, holder in origins_of(connection, tenant, collection, from_files).items():
        if holder is None or holder not in (from_files[name].origin, from_files[name].replaces):
            raise IdTakenError(f"Nothing was replaced: {clash(name, holder)}.")


def rows_lacking(
    connection: sa.Connection, scope: Scope, collection: str, tables: Collection[str], kept: Collection[str]
) -> list[int]:
    """The numbers of the caller's documents that have one of these origins, and none of the `kept` ids."""
    own = sa.select(*documents.c["number", "id"]).filter_by(tenant=scope.tenant, collection=collection)
    numbers = []
    for some in in_parts(tables):
        rows = connection.execute(own.where(documents.c.origin.in_(some)))
        numbers += [row.number for row in rows if row.id not in kept]
    return parse_bounds(scope.bounds).numbers(connection, among(connection, documents.c.number, numbers))


def with_ids(
    connection: sa.Connection, query: sa.Select[*tuple[Any, ...]], ids: Collection[str]
) -> Iterator[sa.Row[*tuple[Any, ...]]]:
    """The rows of a select from `documents`, for any number of ids."""
    for some in in_parts(ids):
        yield from connection.execute(query.where(documents.c.id.in_(some)))


def put_text(connection: sa.Connection, scope: Scope, collection: str, document: Document, change: Change) -> int:
    """Returns the document's number. A changed text loses its passages."""
    address = {"tenant": scope.tenant, "collection": collection, "id": document.id}
    content = {
        **{name: getattr(document, name) for name in ("title", "text", "metadata", "source", "origin")},
        "page_starts": document.page_starts,
        "own_title": None if document.source is None else own_title(document),
        "salt": scope.salt,
    }
    earlier = sa.select(*documents.c["number", "title", "metadata", "source"]).filter_by(**address)
    if (old := connection.execute(earlier).first()) is None:
        content["since"] = deletions_of(connection, scope.tenant)
        number = inserted(connection, documents, address | content)
    else:
        if document.origin is None and document.source == old.source:  # it is sent back as it was fetched
            del content["origin"]
        if is_same := has_text(connection, old.number, document.text):
            del content["text"]
        if not is_same or old.title != document.title:
            content["cuts"] = None
            _drop_text(connection, old.number, scope.tenant, change)
            content["since"] = deletions_of(connection, scope.tenant)
        elif document.is_row and old.metadata != document.metadata:  # prompts have held its other cells
            count_deletion(connection, scope.tenant)
            _forget_prefixes(connection, old.number)
            content["since"] = deletions_of(connection, scope.tenant)
        change.drops_text |= old.metadata != document.metadata
        # Not through `values`: SQLAlchemy caches the statement, and would keep the text with it.
        connection.execute(documents.update().filter_by(number=(number := old.number)), content)
    index_metadata(connection, number, place_of(scope.tenant, collection), document)
    return number


def put_segments(
    connection: sa.Connection,
    number: int,
    claimed: Sequence[SegmentRow],
    rows: Sequence[PassageRow],
    indexed: Sequence[int],
    place: tuple[str, str],
    change: Change,
) -> None:
    """`indexed` has the rows' hidden passages, and `place` is the tenant and the collection."""
    _claim(connection, number, claimed, change)
    if is_cut_so(connection, number, rows):
        return
    change.hidden += indexing.hide(connection, number)
    if not (indexed and indexing.reveal(connection, indexed, number)):  # another process has come in between
        indexing.hide(connection, number)
        own = [Indexed.of(row, place_of(place[0]), place_of(*place)) for row in rows]
        indexing.add_all(connection, own, document=number)


def is_cut_so(connection: sa.Connection, number: int, rows: Sequence[PassageRow]) -> bool:
    columns = passages.c["text", "tokens", "start", "heading", "page", "context", "subject"]
    cut = sa.select(*columns).filter_by(document=number)
    with connection.execute(cut.order_by(passages.c.number)) as found:
        stored = (PassageRow(text, tokens, Location(*place)) for text, tokens, *place in found)
        return all(one == other for one, other in zip_longest(stored, rows))


def keys_of(connection: sa.Connection, number: int) -> set[str]:
    return set(connection.scalars(sa.select(segments.c.key).filter_by(document=number)))


def _claim(connection: sa.Connection, number: int, rows: Sequence[SegmentRow], change: Change) -> None:
    tokens = Counter[str]()
    for row in rows:
        tokens[row.key] += row.tokens
    # Without passages the text is new, and any other KV that the document has may be an earlier text's.
    if not connection.scalar(sa.select(sa.exists().where(passages.c.document == number))):
        drop_kv(connection, number, change, keep=tokens)
    change.keys.update(tokens)
    for some in in_parts(tokens.keys() - keys_of(connection, number)):
        fields = {"document": number, "model": rows[0].model, "computed": False}
        connection.execute(segments.insert(), [{"key": key, "tokens": tokens[key], **fields} for key in some])
        forget(connection, learned.c.key.in_(some))  # the document takes the files over, and along when it is deleted


def drop_kv(connection: sa.Connection, number: int, change: Change, keep: Collection[str] = ()) -> None:
    change.keys |= (dropped := keys_of(connection, number) - set(keep))
    for some in in_parts(dropped):
        connection.execute(segments.delete().filter_by(document=number).where(segments.c.key.in_(some)))
    let_go(connection, dropped)
    forget(connection, learned.c.document == number)


def delete(connection: sa.Connection, number: int, tenant: str, change: Change) -> None:
    drop_kv(connection, number, change)
    _drop_text(connection, number, tenant, change)
    connection.execute(attributes.delete().filter_by(document=number))
    connection.execute(documents.delete().filter_by(number=number))


def _drop_text(connection: sa.Connection, number: int, tenant: str, change: Change) -> None:
    """What was learned of a passage goes when the passage is removed. A text from before format 5 may have none."""
    change.hidden += (hidden := indexing.hide(connection, number))
    change.drops_text = True
    count_deletion(connection, tenant)
    _forget_prefixes(connection, number)
    if not hidden:
        forget_copies(connection, place_of(tenant), body_in_pieces(connection, number, _OVERLAP))


def _forget_prefixes(connection: sa.Connection, number: int) -> None:
    forget(connection, sa.and_(learned.c.document == number, learned.c.passage.is_not(None)))
