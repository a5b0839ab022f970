"""BM25, with the statistics of the searched collections alone, as far as the caller may read them."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

import numpy as np
import sqlalchemy as sa

from storage.db.numbers import among, columns_of
from storage.db.schema import postings
from storage.search.candidates import Candidates, best
from storage.search.counts import counted, counted_part
from storage.search.languages import COMMON, language_of
from storage.search.terms import exact_terms, identifiers_in, names_in, query_terms, stem, term_key, words_of

_K1, _B = 1.2, 0.75
_TERMS_SCORED = 64  # the rarest
_POSTINGS_READ = 30_000
_RESCORED = 4  # times the passages that are wanted
_IDENTIFIER_WEIGHT = 3  # more than its parts, which count as words too
_NAMED, _NAMED_SHARE = 3, 0.002  # a name that more passages have singles none out


@dataclass(frozen=True)
class Matches:
    numbers: Sequence[int] = ()
    """The best passages. Each has one of the terms."""
    share: float = 0
    """The first one's, of the highest possible score."""
    named: Sequence[int] = ()
    """Those that hold a rare identifier of the query, or else the first ones as far as they hold a rare name."""
    is_telling: bool = False
    """Whether any passage has a word that is not one of its language's commonest."""
    shares: Mapping[int, float] = field(default_factory=dict)
    """The share of each of the best passages that has such a word."""
    exact: Set[int] = frozenset()
    """Those that hold a date or a signed word of the query, which an embedding does not tell from others."""


def _read(connection: sa.Connection, keys: Sequence[int], only: np.ndarray | None) -> list[np.ndarray]:
    """A term's passages, with its occurrences in each and their lengths."""
    conditions: list[sa.ColumnElement[bool]] = [postings.c.term.in_(keys)]
    if only is not None:
        conditions.append(among(connection, postings.c.passage, only))
    return columns_of(connection, (postings.c.passage, postings.c.occurrences, postings.c.length), *conditions)


def _if_few(numbers: np.ndarray | None, listed: int) -> np.ndarray | None:
    """Passages that are quicker to look up than a term's `listed` postings are to read."""
    return numbers if numbers is not None and 4 * len(numbers) < listed else None


def _count_visible(
    connection: sa.Connection, candidates: Candidates, keys: Mapping[str, Sequence[int]], listed: Mapping[str, int]
) -> tuple[dict[str, int], dict[str, list[np.ndarray]]]:
    """How many visible passages have each term. Were others to count, a score would tell whether they have a word.

    The rarest terms' postings are returned too, since they are scored next.
    """
    having, kept = dict(listed), dict[str, list[np.ndarray]]()
    visible = candidates.visible
    if visible is None:
        return having, kept

    def count(term: str) -> int:
        columns = kept.get(term) or _read(connection, keys[term], _if_few(visible, listed[term]))
        return int(np.isin(columns[0], visible).sum())

    read = 0
    for term in sorted(filter(listed.get, listed), key=listed.__getitem__):
        read += listed[term]
        if read <= _POSTINGS_READ:
            kept[term] = _read(connection, keys[term], _if_few(visible, listed[term]))
            having[term] = count(term)
        else:
            name = (candidates.bounds, *keys[term])
            having[term] = counted_part(connection, name, listed[term], partial(count, term))
    return having, kept


def by_keywords(connection: sa.Connection, candidates: Candidates, text: str, count: int) -> Matches:
    """The rarest terms' postings are read whole. In a large collection, common ones only reorder the best of those."""
    keys = {
        term: [term_key(shelf, form) for shelf in candidates.shelves for form in sorted(forms)]
        for term, forms in query_terms(text).items()
    }
    counting = sa.select(sa.func.count()).select_from(postings)
    listed = {
        t: counted(connection, tuple(own), counting.where(postings.c.term.in_(own)))[0] for t, own in keys.items()
    }
    having, at_hand = _count_visible(connection, candidates, keys, listed)
    rarity = {term: math.log((max(candidates.count_visible, own) + 1) / (own + 0.5)) for term, own in having.items()}
    identifiers = set(filter(having.get, identifiers_in(text)))
    rarity |= {term: _IDENTIFIER_WEIGHT * rarity[term] for term in identifiers}
    scores: np.ndarray = np.zeros(0)
    numbers, read, narrowed, holding = np.zeros(0, np.int64), 0, False, dict[str, np.ndarray]()
    for term in sorted(filter(having.get, having), key=lambda term: (having[term], term))[:_TERMS_SCORED]:
        read += listed[term]
        if not narrowed and read > _POSTINGS_READ and len(numbers) >= count:
            kept, narrowed = np.argsort(-scores, kind="stable")[: _RESCORED * count], True
            numbers, scores = numbers[kept], scores[kept]
        if narrowed:
            columns = _read(connection, keys[term], numbers)
        else:
            columns = at_hand.get(term) or _read(connection, keys[term], _if_few(candidates.allowed, listed[term]))
        found, occurrences, lengths = columns
        gains = rarity[term] * occurrences / (occurrences + _K1 * (1 - _B + _B * lengths / candidates.mean_terms))
        holding[term] = found[admitted := candidates.admit(found)]
        numbers, places = np.unique(np.concatenate([numbers, holding[term]]), return_inverse=True)
        scores = np.bincount(places, np.concatenate([scores, gains[admitted]]), len(numbers))
    if not len(scores):
        return Matches()
    ranking, common = best(numbers, scores, count), set(map(stem, COMMON[language_of(words_of(text))]))
    rare = {term for term in holding if having[term] <= max(_NAMED, _NAMED_SHARE * candidates.count_visible)}
    identified, named = (
        {n for term in own & rare for n in holding[term].tolist()} for own in (identifiers, names_in(text))
    )
    first = [number for number in ranking if number in identified] or list(takewhile(named.__contains__, ranking))
    uncommon = np.concatenate([numbers[:0], *(own for term, own in holding.items() if term not in common)])
    highest, ranked = sum(rarity.values()), np.array(list(ranking))
    shares = {number: ranking[number] / highest for number in ranked[np.isin(ranked, uncommon)].tolist()}
    exact = {number for term in exact_terms(text) & holding.keys() for number in holding[term].tolist()}
    return Matches(list(ranking), float(scores.max() / highest), first, len(uncommon) > 0, shares, exact)
