"""Which passages have a question's rare words."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import chain, pairwise

from storage.search.terms import stem, words_of

_RARE = 1 / 3  # a term that is in a larger share of the passages singles none out
_RIVAL = 0.5  # of the best score, for another passage to be as likely meant
# The score that the first passage needs to cover a question, and each further one, in terms that no other has.
_FIRST_SCORE = 1.0
_FURTHER_SCORE = 2.5
_MOST_COVERING = 3

_COMMON = frozenset(
    stem(word)
    for word in words_of(
        "a about all also an and answer any are as at be been between both but by can could did do does each for from "
        "had has have he her his how i if in into is it its many me more most much not of on one or other please "
        "question s she should so some tell than that the their them there these they this those to us was we were "
        "what when where which who whom whose why will with would you your"
    )
)


class RareWords:
    """Passages go by their positions. A term weighs 1 if one passage alone has it, and less the more have it."""

    def __init__(self, question: str, texts: Mapping[range, str]) -> None:
        asked = _terms(question)
        self._terms = {passage: _terms(text) & asked for passage, text in texts.items()}
        counts = Counter(chain.from_iterable(self._terms.values()))
        rare = {term: count for term, count in counts.items() if count <= _RARE * len(texts)}
        self._weights = {term: 1 - math.log(count) / math.log(len(texts)) for term, count in rare.items()}

    def covering(self, passages: Collection[range]) -> list[range]:
        """The best of them, then the best for the terms that are left, and so on. So a comparison gets both sides."""
        found: list[range] = []
        covered: set[str] = set()
        while passages and len(found) < _MOST_COVERING:
            best = max(passages, key=lambda passage: self._score(passage, covered))
            least = _FURTHER_SCORE if found else _FIRST_SCORE
            if self._score(best, covered) < least:
                break
            found.append(best)
            covered |= self._terms[best]
        return found

    def leading(self, passages: Collection[range]) -> list[range]:
        """The best of them and its rivals, if any has a rare term."""
        scores = {passage: self._score(passage) for passage in passages}
        best = max(scores.values(), default=0)
        return [passage for passage, score in scores.items() if score > 0 and score >= _RIVAL * best]

    def _score(self, passage: range, left_out: Collection[str] = ()) -> float:
        return math.fsum(self._weights.get(term, 0) for term in self._terms[passage].difference(left_out))


def _terms(text: str) -> set[str]:
    """Pairs count too, since an identifier such as "Plan B" or "v2.1" is rare only as a whole."""
    words = list(map(stem, words_of(text)))
    pairs = (f"{first} {second}" for first, second in pairwise(words) if first not in _COMMON)
    return {*words, *pairs} - _COMMON
