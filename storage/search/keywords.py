"""BM25, with the statistics of the searched collections alone."""

import math

import numpy as np
import sqlalchemy as sa

from storage.db.numbers import among, columns_of
from storage.db.schema import postings
from storage.search.candidates import Candidates, best
from storage.search.counts import counted
from storage.search.terms import term_key, terms_of

_K1, _B = 1.2, 0.75
_TERMS_SCORED = 64  # the rarest
_POSTINGS_READ = 30_000
_RESCORED = 4  # times the passages that are wanted


def by_keywords(connection: sa.Connection, candidates: Candidates, text: str, count: int) -> tuple[list[int], float]:
    """The best passages' numbers, and the first one's share of the highest possible score. Each has one of the terms.

    The rarest terms' postings are read whole. In a large collection, the common ones only reorder the best of those.
    """
    keys = {term: [term_key(shelf, term) for shelf in candidates.shelves] for term in set(terms_of(text))}
    counting = sa.select(sa.func.count()).select_from(postings)
    having = {
        t: counted(connection, tuple(own), counting.where(postings.c.term.in_(own)))[0] for t, own in keys.items()
    }
    rarity = {term: math.log((max(candidates.count, own) + 1) / (own + 0.5)) for term, own in having.items()}
    scores: np.ndarray = np.zeros(0)
    numbers, read, narrowed = np.zeros(0, np.int64), 0, False
    for term in sorted(filter(having.get, having), key=lambda term: (having[term], term))[:_TERMS_SCORED]:
        read += having[term]
        if not narrowed and read > _POSTINGS_READ and len(numbers) >= count:
            kept, narrowed = np.argsort(-scores, kind="stable")[: _RESCORED * count], True
            numbers, scores = numbers[kept], scores[kept]
        conditions: list[sa.ColumnElement[bool]] = [postings.c.term.in_(keys[term])]
        if narrowed:
            conditions.append(among(connection, postings.c.passage, numbers))
        elif candidates.allowed is not None and 4 * len(candidates.allowed) < having[term]:
            conditions.append(among(connection, postings.c.passage, candidates.allowed))
        columns = (postings.c.passage, postings.c.occurrences, postings.c.length)
        found, occurrences, lengths = columns_of(connection, columns, *conditions)
        gains = rarity[term] * occurrences / (occurrences + _K1 * (1 - _B + _B * lengths / candidates.mean_terms))
        admitted = candidates.admit(found)
        numbers, places = np.unique(np.concatenate([numbers, found[admitted]]), return_inverse=True)
        scores = np.bincount(places, np.concatenate([scores, gains[admitted]]), len(numbers))
    return best(numbers, scores, count), float(scores.max() / sum(rarity.values())) if len(scores) else 0
