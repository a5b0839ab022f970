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

    def verdict(self, counted: Sequence[bool] | None = None) -> Verdict:
        """`counted` says at which tokens a disagreement counts, if not at all of them."""
        clear = self._clear if counted is None else compress(self._clear, counted)
        return Verdict(max(0, sum(self._kls) / len(self._kls)), any(clear))
