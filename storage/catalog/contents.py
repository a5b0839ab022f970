"""What is stored of documents, in brief. It reads their texts, and tokenises none."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from storage.catalog.documents import document_of, with_ids
from storage.catalog.texts import size_of_text
from storage.db.schema import documents, passages, segments
from storage.document import MAX_METADATA

_BYTES_AT_ONCE = 64 << 20


@dataclass(frozen=True)
class Contents:
    id: str
    digest: str
    characters: int
    passage_tokens: list[int]
    segment_tokens: dict[str, int]
    """By key, for one model under every salt."""


def contents_of(connection: sa.Connection, place: tuple[str, str], ids: Sequence[str], model: int) -> list[Contents]:
    """Of the documents that exist among `ids`. `place` is the tenant and the collection."""
    sizes = sa.select(documents.c.number, size_of_text(connection)).filter_by(tenant=place[0], collection=place[1])
    found = [(row[0], row[1]) for row in with_ids(connection, sizes, ids)]
    return [one for numbers in _by_size(found) for one in _contents(connection, numbers, model)]


def _by_size(sizes: Sequence[tuple[int, int]]) -> Iterator[list[int]]:
    """PostgreSQL's driver holds all of a result at once."""
    numbers, total = [], 0
    for number, size in sizes:
        numbers.append(number)
        total += size + MAX_METADATA
        if total >= _BYTES_AT_ONCE:
            yield numbers
            numbers, total = [], 0
    if numbers:
        yield numbers


def _contents(connection: sa.Connection, numbers: Sequence[int], model: int) -> Iterator[Contents]:
    passage_tokens = defaultdict[int, list[int]](list)
    cut = sa.select(*passages.c["document", "tokens"]).where(passages.c.document.in_(numbers))
    for row in connection.execute(cut.order_by(passages.c.number)):
        passage_tokens[row.document].append(row.tokens)

    segment_tokens = defaultdict[int, dict[str, int]](dict)
    claimed = sa.select(*segments.c["document", "key", "tokens"]).where(segments.c.document.in_(numbers))
    for row in connection.execute(claimed.where(sa.func.coalesce(segments.c.model, model) == model)):
        segment_tokens[row.document][row.key] = row.tokens or 0

    for row in connection.execute(sa.select(documents).where(documents.c.number.in_(numbers))):
        digest = replace(document_of(row), origin=row.origin).digest()
        yield Contents(row.id, digest, len(row.text), passage_tokens[row.number], segment_tokens[row.number])
