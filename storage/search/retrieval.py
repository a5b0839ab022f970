"""Searches collections by keywords, by vectors, or by both with their ranks fused."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from storage.db.database import Database
from storage.db.numbers import among
from storage.db.schema import documents, passages
from storage.document import Document, Passage
from storage.search.candidates import Candidates
from storage.search.filters import Filter
from storage.search.keywords import by_keywords
from storage.search.vectors import Vectors

_DEPTH = 50  # of each ranking, at least
_RANK_OFFSET = 2
_TRUSTED_SHARE = 0.3


@dataclass(frozen=True)
class Wording:
    """One way to put the query. It is searched by each of `text` and `vector` that it has."""

    text: str | None
    vector: np.ndarray | None = None
    weight: float = 1


@dataclass(frozen=True)
class Hit:
    """`text` is [start, end) of its document's text."""

    collection: str
    document_id: str
    title: str | None
    text: str
    start: int
    end: int
    heading: str | None
    page: int | None
    metadata: dict[str, Any]
    score: float
    """From 0 to 1, which is first in every ranking."""


@dataclass(frozen=True)
class Found:
    hit: Hit
    passage: Passage
    """As it goes into a prompt, which for a document's first is behind the title line."""


def search(
    database: Database,
    vectors: Vectors | None,
    place: tuple[str, Sequence[str]],
    wordings: Sequence[Wording],
    wanted: Filter | None,
    count: int,
) -> list[Found]:
    """`place` is the tenant and the collections. Best first, by reciprocal rank fusion."""
    depth = max(count, _DEPTH)

    def by_vector(one: Wording) -> tuple[float, list[int]]:
        if one.vector is None or vectors is None:
            return 0, []
        return one.weight, vectors.nearest(connection, candidates, one.vector, depth)

    def by_words(one: Wording) -> tuple[float, list[int]]:
        if one.text is None:
            return 0, []
        numbers, share = by_keywords(connection, candidates, one.text, depth)
        # A paraphrase shares only common words with any passage, and their ranking is noise.
        return one.weight * (1 if one.vector is None else min(1, share / _TRUSTED_SHARE) ** 2), numbers

    with database.snapshot() as connection:
        candidates = Candidates.of(connection, *place, wanted)
        rankings = [*map(by_vector, wordings), *map(by_words, wordings)]
        scores, total = defaultdict[int, float](float), sum(weight for weight, _ in rankings)
        for weight, numbers in rankings:
            for rank, number in enumerate(numbers):
                scores[number] += weight / total * _RANK_OFFSET / (_RANK_OFFSET + rank)
        return _read(connection, place[0], dict(sorted(scores.items(), key=lambda pair: -pair[1])[:count]))


def _read(connection: sa.Connection, tenant: str, scores: dict[int, float]) -> list[Found]:
    rows = connection.execute(sa.select(passages).where(among(connection, passages.c.number, scores))).all()
    described = sa.select(*documents.c["number", "collection", "id", "title", "own_title", "metadata", "tenant"])
    own = among(connection, documents.c.number, {row.document or 0 for row in rows})
    owners, found = {row.number: row for row in connection.execute(described.where(own))}, {}
    for row in rows:
        if (owner := owners.get(row.document)) and owner.tenant == tenant:
            start = row.start - Document("", title=owner.title).text_start
            text, start, title = row.text[max(0, -start) :], max(0, start), owner.title or owner.own_title
            where = (start, start + len(text), row.heading, row.page)
            hit = Hit(owner.collection, owner.id, title, text, *where, owner.metadata, round(scores[row.number], 6))
            found[row.number] = Found(hit, Passage(row.text, owner.id, owner.collection))
    return [found[number] for number in scores if number in found]
