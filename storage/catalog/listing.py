"""Documents without their texts, a page at a time."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import sqlalchemy as sa

from storage.db.schema import documents, passages, segments

PAGE_CHARACTERS = 8 << 20


@dataclass(frozen=True)
class Listing:
    id: str
    title: str | None
    metadata: dict[str, Any]
    source: str | None
    tokens: int
    segments: int
    """0 if it is from before format 5, and its job has not got to it."""
    kv_tokens: int
    origin: str | None


def page_of(
    connection: sa.Connection,
    place: tuple[str, str],
    start: str,
    limit: int,
    with_kv: sa.ColumnElement[bool],
    *only: sa.ColumnElement[bool],
) -> tuple[list[Listing], bool]:
    """In the order of their ids, from `start` on, and whether more follow. Long metadata makes for a shorter page.

    `place` is the tenant and the collection, and `with_kv` says which segments have their KV.
    """
    own = (documents.c.tenant == place[0], documents.c.collection == place[1], documents.c.id >= start, *only)
    fields = (documents.c.title, documents.c.source, documents.c.origin, sa.cast(documents.c.metadata, sa.Text))
    weights = sa.select(*map(sa.func.length, fields)).where(*own).order_by(documents.c.id).limit(limit + 1)
    sums = list(accumulate(sum(filter(None, row)) for row in connection.execute(weights)))
    count = max(1, sum(so_far <= PAGE_CHARACTERS for so_far in sums[:limit]))
    sizes = [
        sa.select(size).where(passages.c.document == documents.c.number).scalar_subquery()
        for size in (sa.func.coalesce(sa.func.sum(passages.c.tokens), 0), sa.func.count())
    ]
    for size in (
        sa.func.coalesce(sa.func.sum(segments.c.tokens), 0),
        sa.func.count() - sa.func.count(segments.c.tokens),
    ):
        sizes.append(sa.select(size).where(segments.c.document == documents.c.number, with_kv).scalar_subquery())
    title = sa.func.coalesce(documents.c.title, documents.c.own_title)
    query = sa.select(documents.c.id, title, *documents.c["metadata", "source", "origin"], *sizes).where(*own)
    return list(map(_listing, connection.execute(query.order_by(documents.c.id).limit(count)))), len(sums) > count


def _listing(row: sa.Row[*tuple[Any, ...]]) -> Listing:
    """A segment from before format 5 has no count of its own, and is taken for one of average length."""
    name, title, metadata, source, origin, tokens, count, counted, uncounted = row
    kv_tokens = min(tokens, counted + tokens * uncounted // max(count, 1))
    return Listing(name, title, metadata, source, tokens, count, kv_tokens, origin)
