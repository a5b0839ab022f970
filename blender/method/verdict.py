"""Judges a blend's answer by what exact prefill makes of the same tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from blender.method.divergence import Likeliest, divergences, pooled
from blender.prompt import Prompt
from blender.tokenizer.tokenizer import Tokenizer

# Exact prefill disagrees clearly if it gives a token so much less probability than the blend did, and prefers another
# by this factor. The first keeps out tokens that sampling or a grammar forced on both.
_LESS_LIKELY = 0.15
_PREFERRED = 1.5

_WORD = re.compile(rb"[\w\x80-\xff]+")


@dataclass(frozen=True)
class Verdict:
    kl: float
    """Mean per token, from exact prefill's distribution to the blend's."""
    disagrees: bool


class Comparison:
    def __init__(self, blended: Likeliest, chosen: Tensor) -> None:
        """chosen: [tokens], what the blend took from each of its distributions."""
        self._blended, self._chosen = blended, chosen[:, None]
        self._kls, self._clear = list[float](), list[bool]()

    def add(self, exact: Tensor) -> None:
        """exact: [rows, vocabulary], the logits for the next so many tokens."""
        rows = slice(len(self._kls), len(self._kls) + len(exact))
        tokens, log_probs, chosen = self._blended.tokens[rows], self._blended.log_probs[rows], self._chosen[rows]
        self._kls += divergences(pooled(exact, tokens), log_probs).tolist()
        probs, by_blend = exact.float().softmax(-1), (log_probs[:, :-1].exp() * (tokens == chosen)).sum(-1)
        by_exact = probs.gather(-1, chosen)[:, 0]
        self._clear += ((by_blend - by_exact >= _LESS_LIKELY) & (probs.amax(-1) >= _PREFERRED * by_exact)).tolist()

    def verdict(self, counted: Sequence[bool]) -> Verdict:
        """`counted` says at which tokens a disagreement counts."""
        disagrees = any(clear and counts for clear, counts in zip(self._clear, counted, strict=True))
        return Verdict(max(0, sum(self._kls) / len(self._kls)), disagrees)


class Words:
    """Among look-alike passages exact prefill often quotes the wrong one itself, so it cannot be the only judge.

    There an answer's words are held against the passages that the question names. Elsewhere every token counts.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt

    def unsupported(self, answer: Sequence[int]) -> list[bool]:
        """For each token, whether its word is missing from the named passages. A blend that chose it may be wrong."""
        if not self._prompt.needs.alike:
            return [True] * len(answer)
        named = self._of(self._prompt.needs.passages)
        return [not words <= named for words in self._by_token(answer)]

    def telling(self, answer: Sequence[int]) -> list[bool]:
        """For each token, whether its word is in the named passages alone. A blend that leaves it is wrong."""
        if not (needs := self._prompt.needs).alike:
            return [True] * len(answer)
        others = [span.positions for span in self._prompt.spans if span.positions not in needs.passages]
        alone = self._of(needs.passages) - self._of(others)
        return [bool(words & alone) for words in self._by_token(answer)]

    def _of(self, runs: Sequence[range]) -> set[bytes]:
        texts = (self._tokenizer.decode(self._prompt.tokens[run.start : run.stop]) for run in runs)
        return {word for text in texts for word in _WORD.findall(text.encode().lower())}

    def _by_token(self, answer: Sequence[int]) -> list[set[bytes]]:
        """The words that each token is a part of."""
        pieces = [self._tokenizer.spelling(token) if self._tokenizer.decode([token]) else b" " for token in answer]
        owners, found = [at for at, piece in enumerate(pieces) for _ in piece], [set[bytes]() for _ in pieces]
        for word in _WORD.finditer(b"".join(pieces).lower()):
            for at in owners[word.start() : word.end()]:
                found[at].add(word[0])
        return found
