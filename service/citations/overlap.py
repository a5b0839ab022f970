"""Finds the sentence of the context that shares most with a sentence of the answer, and with the question."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from service.citations.sentences import sentences_of
from service.citations.sources import Quote, Source
from service.citations.wording import Wording, parts_of_figures, without_pointers

# What a shared term counts for. One that the answer adds to the question counts 1.
_ECHOED, _ASKED, _PAIR = 0.6, 0.4, 0.3
_NEARBY = 0.5  # of that, if it stands only around the sentence
_SUPPORT = 0.4  # the share of an answer's sentence that its source must have


@dataclass(frozen=True)
class _Sentence:
    quote: Quote
    terms: frozenset[str]
    pairs: frozenset[str]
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
        labels = set(Wording.of(f"{source.title or ''}\n{source.label}").terms)
        self._labels |= labels
        heading, paragraph = set[str](), set[str]()
        for start, end in sentences_of(text):
            sentence = text[start:end]
            wording = Wording.of(sentence)
            terms = wording.terms | parts_of_figures(sentence)
            if text.count("\n", last, start) > 1:
                paragraph = set()
            if sentence.startswith("#"):
                heading = set(terms)
            paragraph |= terms
            for term in terms:
                self._holders[term].append(len(self._sentences))
            quote, last = Quote(source, start, end), end
            self._sentences.append(_Sentence(quote, terms, wording.pairs, (labels, heading, paragraph)))

    def trace(self, sentence: str) -> Quote | None:
        """None if it has a figure that stands nowhere, or if no sentence has enough of its words."""
        said = Wording.of(without_pointers(sentence))
        figures = said.figures - self._asked.terms
        if any(figure not in self._holders and figure not in self._labels for figure in figures):
            return None
        added = said.terms - self._asked.terms
        candidates = self._holding(figures) or self._holding(added) or self._holding(said.terms)
        if not candidates:
            return None
        weights = {term: _ASKED * self._rarity(term) for term in self._asked.terms}
        weights |= {term: (1 if term in added else _ECHOED) * self._rarity(term) for term in said.terms}
        best = max(candidates, key=lambda one: _shared(one, weights) + _PAIR * len(one.pairs & said.pairs))
        return best.quote if self._supports(best, said) else None

    def _holding(self, terms: Iterable[str]) -> list[_Sentence]:
        numbers = {number for term in terms for number in self._holders.get(term, ())}
        return [self._sentences[number] for number in sorted(numbers)]

    def _rarity(self, term: str) -> float:
        return math.log(1 + len(self._sentences) / max(1, len(self._holders.get(term, ()))))

    def _supports(self, source: _Sentence, said: Wording) -> bool:
        found = sum(term in source.terms or source.is_near(term) for term in said.terms)
        return found >= _SUPPORT * len(said.terms)


def _shared(sentence: _Sentence, weights: dict[str, float]) -> float:
    own = math.fsum(weight for term, weight in weights.items() if term in sentence.terms)
    near = math.fsum(
        weight for term, weight in weights.items() if term not in sentence.terms and sentence.is_near(term)
    )
    return own + _NEARBY * near
