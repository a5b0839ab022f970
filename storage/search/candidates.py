"""The passages that a search may return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import sqlalchemy as sa

from storage.db.numbers import among, numbers_of
from storage.db.schema import passages
from storage.keys import place_of
from storage.search.bounds import UNBOUNDED, Bounds
from storage.search.counts import counted
from storage.search.filters import Comparison, Filter, matching

_SAMPLE = 128  # passages, for their mean length


@dataclass(frozen=True)
class Candidates:
    shelves: list[int]
    count: int
    """Of the passages on the shelves, whatever the filter."""
    mean_terms: float
    without_document: np.ndarray
    allowed: np.ndarray | None
    """With a filter, the numbers of those that pass it."""
    visible: np.ndarray | None = None
    """If the caller's key has a filter, the numbers of those that pass that. Scores must depend on no others."""
    bounds: str = ""

    @classmethod
    def of(
        cls,
        connection: sa.Connection,
        tenant: str,
        collections: Sequence[str],
        wanted: Filter | None,
        excluded: Sequence[str] = (),
        bounds: Bounds = UNBOUNDED,
    ) -> Self:
        """`excluded` has the ids of documents to leave out."""
        collections = list(filter(bounds.covers, collections))
        shelves = [place_of(tenant, name) for name in collections]
        sizes = sa.select(sa.func.count(), sa.func.avg(passages.c.terms)).where(passages.c.shelf.in_(shelves))
        count, mean_terms = counted(connection, ("shelves", *shelves), sizes)
        allowed = visible = None
        if bounds.filter is not None:
            within = matching(connection, bounds.filter, tenant, collections)
            allowed = visible = np.sort(_passages_of(connection, within))
            mean_terms = _mean_terms(connection, visible)
        if wanted or excluded:
            passing = matching(connection, wanted or Filter("$and", ()), tenant, collections)
            if excluded:
                named = Filter("$and", (Comparison("$id", "$in", tuple(excluded)),))
                passing = np.setdiff1d(passing, matching(connection, named, tenant, collections))
            if bounds.filter is not None:
                passing = np.intersect1d(passing, within, assume_unique=True)
            allowed = _passages_of(connection, passing)
        ownerless = numbers_of(connection, passages.c.number, passages.c.document.is_(None))
        return cls(shelves, count, float(mean_terms or 1), ownerless, allowed, visible, bounds.spelling)

    @property
    def count_visible(self) -> int:
        return self.count if self.visible is None else len(self.visible)

    def admit(self, numbers: np.ndarray) -> np.ndarray:
        """A flag for each of these passages on the shelves."""
        if self.allowed is None:
            return np.isin(numbers, self.without_document, invert=True)
        return np.isin(numbers, self.allowed)


def _passages_of(connection: sa.Connection, numbers: np.ndarray) -> np.ndarray:
    return numbers_of(connection, passages.c.number, among(connection, passages.c.document, numbers))


def _mean_terms(connection: sa.Connection, numbers: np.ndarray) -> float | None:
    sample = among(connection, passages.c.number, numbers[:: 1 + len(numbers) // _SAMPLE])
    mean: float | None = connection.scalar(sa.select(sa.func.avg(passages.c.terms)).where(sample))
    return mean


def best(numbers: np.ndarray, scores: np.ndarray, count: int) -> dict[int, float]:
    """The highest scores first, and among equals the older passage. A passage that recurs counts by its best."""
    order = np.lexsort((numbers, -scores))
    found: dict[int, float] = {}
    for index in order:
        if len(found) == count:
            break
        found.setdefault(int(numbers[index]), float(scores[index]))
    return found
