"""Judges a blend's answer by what exact prefill makes of the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

from torch import Tensor

from blender.method.divergence import Likeliest, divergences, pooled

# Exact prefill disagrees clearly if it gives a token so much less probability than the blend did, and prefers another
# by this factor. The first keeps out tokens that sampling or a grammar forced on both.
_LESS_LIKELY = 0.15
_PREFERRED = 1.5


@dataclass(frozen=True)
class Verdict:
    kl: float
    """Mean per token, from exact prefill's distribution to the blend's."""
    disagrees: bool


class Comparison:
    """Takes exact prefill's logits for an answer in parts, and keeps only two figures for each token."""

    def __init__(self, blended: Likeliest, chosen: Tensor) -> None:
        """chosen: [tokens], what the blend took from each of its distributions."""
        self._blended = blended
        self._chosen = chosen[:, None]
        self._kls: list[float] = []
        self._disagreements: list[bool] = []

    def add(self, exact: Tensor) -> None:
        """exact: [rows, vocabulary], the logits for the next so many tokens."""
        rows = slice(len(self._kls), len(self._kls) + len(exact))
        tokens = self._blended.tokens[rows]
        log_probs = self._blended.log_probs[rows]
        chosen = self._chosen[rows]
        self._kls += divergences(pooled(exact, tokens), log_probs).tolist()
        # The probability that each side gives the chosen token. The blend's is 0 if that is not among its likeliest.
        by_blend = log_probs[:, :-1].exp().masked_fill(tokens != chosen, 0).sum(-1)
        exact_probs = exact.float().softmax(-1)
        by_exact = exact_probs.gather(-1, chosen)[:, 0]
        is_less_likely = by_blend - by_exact >= _LESS_LIKELY
        prefers_another = exact_probs.amax(-1) >= _PREFERRED * by_exact
        self._disagreements += (is_less_likely & prefers_another).tolist()

    def verdict(self, counted: Sequence[bool] | None = None) -> Verdict:
        """`counted` says at which tokens a disagreement counts, if not at all of them."""
        disagreements = self._disagreements if counted is None else compress(self._disagreements, counted)
        return Verdict(kl=max(0, sum(self._kls) / len(self._kls)), disagrees=any(disagreements))
