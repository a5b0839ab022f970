"""Searches collections by keywords, by vectors, or by both with their ranks fused."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from storage.db.database import Database
from storage.db.numbers import among
from storage.db.schema import documents, passages
from storage.document import Document, Passage
from storage.search.bounds import UNBOUNDED, Bounds
from storage.search.candidates import Candidates
from storage.search.filters import Filter
from storage.search.keywords import Matches, by_keywords
from storage.search.vectors import Vectors
from storage.subjects import label_of

_DEPTH = 50  # of each ranking, at least
_RANK_OFFSET = 2
_TRUSTED_SHARE = 0.3
_NAMED_WEIGHT, _FOREIGN_WEIGHT = 3, 0.05
_RELATED_SHARE = 0.2
_RELATED_COSINES = {20: 0.245, 2000: 0.32}  # by the number of passages: among more, some are near by chance


@dataclass(frozen=True)
class Wording:
    """One way to put the query. It is searched by each of `text` and `vector` that it has."""

    text: str | None
    vector: np.ndarray | None = None
    weight: float = 1
    is_foreign: bool = False
    """Whether it is in a language that the embedding model does not read."""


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
    context: str | None
    """What explains it: its table's header, or its row's other columns."""
    metadata: dict[str, Any]
    score: float
    """From 0 to 1, which is first in every ranking. If it is reranked, the rerank model's."""


@dataclass(frozen=True)
class Found:
    hit: Hit
    passage: Passage
    """As it goes into a prompt, which for a document's first is behind the title line."""


@dataclass(frozen=True)
class Extent:
    """What is searched."""

    tenant: str
    collections: Sequence[str]
    filter: Filter | None = None
    excluded: Sequence[str] = ()
    """Documents' ids."""
    bounds: Bounds = UNBOUNDED


def search(
    database: Database, vectors: Vectors | None, extent: Extent, wordings: Sequence[Wording], count: int
) -> tuple[list[Found], bool]:
    """Best first, by reciprocal rank fusion; and whether any passage seems to be about the query."""
    depth, rankings, is_related = max(count, _DEPTH), list[tuple[float, Sequence[int]]](), False
    with database.snapshot() as connection:
        candidates = Candidates.of(
            connection, extent.tenant, extent.collections, extent.filter, extent.excluded, extent.bounds
        )
        near = np.interp(
            np.log1p(candidates.count_visible), np.log([*_RELATED_COSINES]), [*_RELATED_COSINES.values()]
        ).item()
        for one in wordings:
            matches = Matches() if one.text is None else by_keywords(connection, candidates, one.text, depth)
            if one.vector is None or vectors is None:
                rankings.append((one.weight, matches.numbers))
                is_related |= matches.is_telling
            else:
                cosines = vectors.nearest(connection, candidates, one.vector, depth)
                waiting = matches.shares.keys() - vectors.embedded(connection, matches.shares)
                nearest = _with_waiting(cosines, waiting, matches, near)
                rankings += [(one.weight * weight, numbers) for weight, numbers in _weighed(one, nearest, matches)]
                is_near = max(cosines.values(), default=0) >= near
                is_related |= is_near or matches.share >= _RELATED_SHARE or bool(matches.named)
        scores, total = defaultdict[int, float](float), sum(weight for weight, _ in rankings)
        for weight, numbers in rankings:
            for rank, number in enumerate(numbers):
                scores[number] += weight / total * _RANK_OFFSET / (_RANK_OFFSET + rank)
        first = dict(sorted(scores.items(), key=lambda pair: -pair[1])[:count])
        return _read(connection, extent.tenant, first), is_related


def _with_waiting(cosines: Mapping[int, float], waiting: Collection[int], matches: Matches, near: float) -> list[int]:
    """The ranking by vector, with the keywords' passages that are still `waiting` for theirs.

    Left out, they would count as the farthest of all. So each is taken to be just `near` enough to be related, and
    nearer as far as its words can be trusted, up to the nearest passage's cosine.
    """
    nearest = max([near, *cosines.values()])
    guessed = {
        number: nearest - (nearest - near) * (1 - _trust(share) * (share / matches.share))
        for number, share in matches.shares.items()
        if number in waiting
    }
    both = {**guessed, **cosines}
    return sorted(both, key=lambda number: -both[number])


def _trust(share: float) -> float:
    """A paraphrase shares only common words with any passage, and their ranking is noise."""
    return min(1, share / _TRUSTED_SHARE) ** 3


def _weighed(wording: Wording, nearest: Sequence[int], matches: Matches) -> Iterator[tuple[float, Sequence[int]]]:
    """The rankings of a search with a vector, each by how far it can be trusted."""
    exact_first = sorted(nearest, key=lambda number: number not in matches.exact)
    yield _FOREIGN_WEIGHT if wording.is_foreign else 1, exact_first
    yield 1 if wording.is_foreign else _trust(matches.share), matches.numbers
    if matches.named:  # to an embedding, one id is much like another
        yield _NAMED_WEIGHT, matches.named


def _read(connection: sa.Connection, tenant: str, scores: dict[int, float]) -> list[Found]:
    rows = connection.execute(sa.select(passages).where(among(connection, passages.c.number, scores))).all()
    described = sa.select(*documents.c["number", "collection", "id", "title", "own_title", "metadata", "tenant"])
    own = among(connection, documents.c.number, {row.document or 0 for row in rows})
    owners, found = {row.number: row for row in connection.execute(described.where(own))}, {}
    for row in rows:
        if (owner := owners.get(row.document)) and owner.tenant == tenant:
            start = row.start - Document("", title=owner.title).text_start
            text, start, title = row.text[max(0, -start) :], max(0, start), owner.title or owner.own_title
            where = (start, start + len(text), row.heading, row.page, row.context)
            hit = Hit(owner.collection, owner.id, title, text, *where, owner.metadata, round(scores[row.number], 6))
            label = label_of(row.subject, row.text)
            passage = Passage(row.text, owner.id, owner.collection, page=row.page, context=row.context, label=label)
            found[row.number] = Found(hit, passage)
    return [found[number] for number in scores if number in found]
