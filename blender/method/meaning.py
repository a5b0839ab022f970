"""Ranks passages by what a question means, with a cross-encoder."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import regex

from blender.kernels.choice import choose_device
from blender.models.reranker import Reranker
from blender.work import Work, finish
from storage.search.languages import ENGLISH, language_of
from storage.search.terms import words_of

_LOWER_CASE_WORDS = regex.compile(r"\b\p{Ll}+\b")  # names are in no vocabulary
_KNOWN = 0.7  # the share of a text's words that the model must know
_PAIRS_A_TURN = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Meaning:
    """Gives each text's logit for a question, as a `Rank` does. `run` takes the work to the model's thread."""

    model: Reranker
    run: Callable[[Work[list[float]]], list[float]] = finish

    def __call__(self, question: str, texts: Sequence[str]) -> list[float] | None:
        if not (self._can_read(question) and self._can_read(" ".join(texts))):
            return None
        logits: list[float] = []
        for first in range(0, len(texts), _PAIRS_A_TURN):
            pairs = [self.model.pair(question, text) for text in texts[first : first + _PAIRS_A_TURN]]
            logits += self.run(self.model.logits(pairs))
        return logits

    def _can_read(self, text: str) -> bool:
        """In another language it would go by shared words alone, and yet seem sure."""
        words = _LOWER_CASE_WORDS.findall(text)
        known = sum(1 for word in words if self.model.knows(word))
        return known >= _KNOWN * len(words) and language_of(words_of(text)) == ENGLISH


def load_record_model(name: str, device: str) -> Reranker | None:
    """A failure is no reason not to answer."""
    if name == "none":
        return None
    try:
        return Reranker(name, choose_device(device))
    except Exception as error:  # a model of another kind can fail in any way
        log.warning("Without --record-model, a question that names no look-alike has them all recomputed. %s", error)
        return None
