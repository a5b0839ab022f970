"""Finds the sentence of the context that shares most with a sentence of the answer, and with the question."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from service.citations.sentences import sentences_of
from service.citations.sources import Quote, Source
from service.citations.wording import Wording, without_pointers
from storage.search.terms import names_in

_ASKED = 0.4  # what a term of the question counts for, where one that the answer adds counts 1
_PAIR = 0.3  # for two words in a row
_NEARBY = 0.5  # of a term's weight, if it stands only around the sentence
_SOME, _MUCH, _MOST, _NEARLY_ALL = 0.2, 0.35, 0.5, 0.7  # shares of a sentence's terms, by their rarity


@dataclass(frozen=True)
class _Sentence:
    quote: Quote
    terms: frozenset[str]
    stems: tuple[str, ...]
    surroundings: tuple[set[str], ...]
    """The terms of its source's labels, its heading and its paragraph, which other sentences share."""

    def is_near(self, term: str) -> bool:
        return any(term in terms for terms in self.surroundings)


class Overlap:
    """Making it takes time linear in the sources, and so does each `trace`."""

    def __init__(self, sources: Sequence[Source], question: str) -> None:
        self._asked = Wording.of(question)
        self._sentences: list[_Sentence] = []
        self._holders: dict[str, list[int]] = defaultdict(list)
        self._labels: set[str] = set()
        for source in sources:
            self._add(source)

    def _add(self, source: Source) -> None:
        text, last = source.text, 0
        labelled = Wording.of(f"{source.title or ''}\n{source.label}")
        labels = {*labelled.terms, *labelled.parts}
        self._labels |= labels
        heading, paragraph = set[str](), set[str]()
        for start, end in sentences_of(text):
            wording = Wording.of(text[start:end])
            terms = wording.terms | wording.parts
            if text.count("\n", last, start) > 1:
                paragraph = set()
            if text.startswith("#", start):
                heading = set(terms)
            paragraph |= terms
            for term in terms:
                self._holders[term].append(len(self._sentences))
            quote, last = Quote(source, start, end), end
            self._sentences.append(_Sentence(quote, terms, wording.stems, (labels, heading, paragraph)))

    def trace(self, sentence: str) -> Quote | None:
        """None if it has a figure that stands nowhere, or if no sentence has enough of its words."""
        sentence = without_pointers(sentence)
        said = Wording.of(sentence)
        added = said.terms - self._asked.terms
        unknown = {figure for figure in said.figures if figure not in self._holders and figure not in self._labels}
        # A figure of the question may just be repeated, as in "In 2015 the winner was Ann", or be what is claimed.
        if unknown & added or (unknown and not added & (said.figures | names_in(sentence))):
            return None
        candidates = self._holding(said.figures & added) or self._holding(said.terms)
        if not candidates and said.terms & self._labels:
            candidates = self._holding(self._asked.terms)
        weights = {term: _ASKED * self._rarity(term) for term in self._asked.terms}
        # An answer often says the question again, which must not outweigh what it adds.
        weights |= {term: self._rarity(term) for term in added or said.terms}
        pairs = set(pairwise(said.stems)).difference(pairwise(self._asked.stems))
        best = max(candidates, key=lambda one: _score(one, weights, pairs), default=None)
        return best.quote if best and self._supports(best, said.terms, added) else None

    def _holding(self, terms: Iterable[str]) -> list[_Sentence]:
        numbers = {number for term in terms for number in self._holders.get(term, ())}
        return [self._sentences[number] for number in sorted(numbers)]

    def _rarity(self, term: str) -> float:
        return math.log(1 + len(self._sentences) / max(1, len(self._holders.get(term, ()))))

    def _supports(self, source: _Sentence, said: frozenset[str], added: frozenset[str]) -> bool:
        """It must have some of what the answer adds to the question, or an invented answer would get a source."""
        of_all, of_added = self._share(source, said), self._share(source, added)
        if not added:
            return of_all >= _NEARLY_ALL
        if of_added >= _MOST:
            return of_all >= _SOME
        return of_all >= _MUCH and of_added >= _SOME

    def _share(self, source: _Sentence, terms: frozenset[str]) -> float:
        found = [term for term in terms if term in source.terms or source.is_near(term)]
        return math.fsum(map(self._rarity, found)) / math.fsum(map(self._rarity, terms)) if terms else 1


def _score(sentence: _Sentence, weights: dict[str, float], pairs: set[tuple[str, str]]) -> float:
    own = math.fsum(weight for term, weight in weights.items() if term in sentence.terms)
    near = math.fsum(
        weight for term, weight in weights.items() if term not in sentence.terms and sentence.is_near(term)
    )
    return own + _NEARBY * near + _PAIR * len(pairs.intersection(pairwise(sentence.stems)))
