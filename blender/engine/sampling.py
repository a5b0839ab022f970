"""Draws a token for every row of a batch, on the logits' device and without sorting the vocabulary."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from blender.engine.restrictions import Restriction
from blender.settings import Sampling

Logits = Tensor
"""For code that passes them on without looking."""

_IMPOSSIBLE = -9999.0  # JSON has no infinity
_GROUP = 256  # tokens
_NO_TOKEN = -1  # for a row whose logits are not numbers


class Sampler:
    """One sequence's settings, tokens and random numbers. Having its own keeps it independent of its batch."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], restriction: Restriction | None = None) -> None:
        self.sampling = sampling
        self.tokens: list[int] = []
        self._prompt = prompt
        self._restriction = restriction
        self._in_prompt: Tensor | None = None
        self.random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self.greedy = sampling.temperature < 1e-5 or sampling.top_p < 1e-30
        self.changes_logits = bool(
            restriction or sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        )

    def change(self, logits: Tensor) -> None:
        """logits: [vocabulary], changed in place. Only the repetition penalty counts the prompt's tokens too."""
        sampling = self.sampling
        penalty = sampling.repetition_penalty
        if penalty != 1:
            if self._in_prompt is None:
                self._in_prompt = torch.from_numpy(np.unique(self._prompt)).to(logits.device)
            seen = torch.cat([self._in_prompt, self._in_prompt.new_tensor(list(set(self.tokens)))])
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self.tokens and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = Counter(self.tokens)
            costs = [sampling.frequency_penalty * count + sampling.presence_penalty for count in counts.values()]
            logits[torch.tensor(list(counts), device=logits.device)] -= logits.new_tensor(costs)
        if self._restriction:
            self._restriction.apply(logits, self.tokens)


def sample(samplers: Sequence[Sampler], logits: Tensor) -> list[int | None]:
    """A token for each row of logits: [rows, vocabulary]. A row whose logits are not numbers gets None."""
    if any(sampler.changes_logits for sampler in samplers):
        logits = logits.clone()
        for row, sampler in enumerate(samplers):
            if sampler.changes_logits:
                sampler.change(logits[row])
    greedy_rows = [row for row, sampler in enumerate(samplers) if sampler.greedy]
    random_rows = [row for row, sampler in enumerate(samplers) if not sampler.greedy]
    tokens: dict[int, int] = {}
    if greedy_rows:
        best = _take(logits, greedy_rows).max(-1)
        likeliest = best.indices.masked_fill(best.values.isnan(), _NO_TOKEN)
        tokens.update(zip(greedy_rows, likeliest.tolist(), strict=True))
    if random_rows:
        drawing = [samplers[row] for row in random_rows]
        drawn = _draw_within_top_p(drawing, _probabilities(drawing, _take(logits, random_rows)))
        tokens.update(zip(random_rows, drawn, strict=True))
    return [None if tokens[row] == _NO_TOKEN else tokens[row] for row in range(len(samplers))]


def _take(matrix: Tensor, rows: list[int]) -> Tensor:
    """These ascending rows, without a copy if they are all."""
    return matrix if len(rows) == len(matrix) else matrix[rows]


def _probabilities(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """After temperature, top-k and min-p: [rows, vocabulary padded to whole groups]."""
    vocabulary = logits.shape[1]
    logits = logits / logits.new_tensor([[sampler.sampling.temperature] for sampler in samplers])
    rows = [row for row, sampler in enumerate(samplers) if 0 < sampler.sampling.top_k < vocabulary]
    if rows:
        counts = [samplers[row].sampling.top_k for row in rows]
        floors = logits.new_full([len(logits)], -torch.inf)
        floors[rows] = _take(logits, rows).topk(max(counts)).values[range(len(rows)), [n - 1 for n in counts]]
        logits.masked_fill_(logits < floors[:, None], -torch.inf)
    min_ps = [sampler.sampling.min_p for sampler in samplers]
    if any(min_ps):
        floors = logits.amax(1) + logits.new_tensor(min_ps).log()
        logits.masked_fill_(logits < floors[:, None], -torch.inf)
    probabilities = logits.softmax(-1)
    padding = -vocabulary % _GROUP
    return pad(probabilities, (0, padding)) if padding else probabilities


def _draw_within_top_p(samplers: Sequence[Sampler], weights: Tensor) -> list[int]:
    """Rejection sampling: a token outside the nucleus rules out itself and all that are no likelier.

    Each round halves the remaining mass on average, and at a usual top_p nearly every row needs only one.
    """
    rows = list(range(len(samplers)))
    tokens: dict[int, int] = {}
    while rows:
        drawn = _draw([samplers[row] for row in rows], weights)
        drawn_weights = weights.gather(1, drawn[:, None])
        tokens.update(zip(rows, drawn.masked_fill(drawn_weights[:, 0].isnan(), _NO_TOKEN).tolist(), strict=True))
        top_ps = [samplers[row].sampling.top_p for row in rows]
        if min(top_ps) >= 1:
            break
        weights.mul_((weights - drawn_weights).sign_().clamp_(min=0))  # only the likelier tokens keep their weights
        likelier = weights.sum(1).tolist()
        outside = [at for at, top_p in enumerate(top_ps) if top_p < 1 and likelier[at] >= top_p]
        rows = [rows[at] for at in outside]
        weights = weights[outside]
    return [tokens[row] for row in range(len(samplers))]


def _draw(samplers: Sequence[Sampler], weights: Tensor) -> Tensor:
    """weights: [rows, tokens] -> [rows]. An exponential race among groups of tokens, and then within the winner.

    That takes few random numbers. Unlike a search of the running sum, it is not tipped by another batch's rounding.
    """
    grouped = weights.unflatten(1, (-1, _GROUP))
    count = grouped.shape[1] + _GROUP
    times = np.stack([sampler.random.standard_exponential(count, np.float32) for sampler in samplers])
    of_groups, of_tokens = torch.from_numpy(times.clip(min=1e-20)).to(weights.device).tensor_split([-_GROUP], dim=1)
    group = (grouped.sum(2) / of_groups).argmax(1)
    within: Tensor = (grouped[range(len(grouped)), group] / of_tokens).argmax(1)
    return within.add_(group, alpha=_GROUP)


def log_probs(logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
    """The token's log probability, and then the `top` likeliest tokens', before temperature and penalties."""
    values = logits.log_softmax(-1).nan_to_num(_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    tokens = [token, *values.topk(min(top, len(values))).indices.tolist()]
    return list(zip(tokens, values[tokens].tolist(), strict=True))
