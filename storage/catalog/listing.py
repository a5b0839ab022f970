"""Documents without their texts, a page at a time."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import sqlalchemy as sa

from storage.db.schema import documents, passages

PAGE_CHARACTERS = 8 << 20


@dataclass(frozen=True)
class Listing:
    id: str
    title: str | None
    metadata: dict[str, Any]
    source: str | None
    tokens: int
    segments: int
    """0 while it waits for a job."""


def page_of(
    connection: sa.Connection, tenant: str, collection: str, start: str, limit: int
) -> tuple[list[Listing], bool]:
    """In the order of their ids, from `start` on, and whether more follow. Long metadata makes for a shorter page."""
    own = (documents.c.tenant == tenant, documents.c.collection == collection, documents.c.id >= start)
    fields = (documents.c.title, documents.c.source, sa.cast(documents.c.metadata, sa.Text))
    weights = sa.select(*map(sa.func.length, fields)).where(*own).order_by(documents.c.id).limit(limit + 1)
    sums = list(accumulate(sum(filter(None, row)) for row in connection.execute(weights)))
    count = max(1, sum(so_far <= PAGE_CHARACTERS for so_far in sums[:limit]))
    sizes = [
        sa.select(size).where(passages.c.document == documents.c.number).scalar_subquery()
        for size in (sa.func.coalesce(sa.func.sum(passages.c.tokens), 0), sa.func.count())
    ]
    title = sa.func.coalesce(documents.c.title, documents.c.own_title)
    query = sa.select(documents.c.id, title, documents.c.metadata, documents.c.source, *sizes).where(*own)
    return [Listing(*row) for row in connection.execute(query.order_by(documents.c.id).limit(count))], len(sums) > count
