"""Draws an answer's tokens from logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blender.settings import Sampling

Logits = Tensor
"""For code that passes them on without looking."""

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Sampler:
    """For one choice. The repetition penalty counts the prompt's tokens too, and the other two only the answer's."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling, self._prompt, self.tokens = sampling, prompt, list[int]()
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if sampling.seed is None else sampling.seed % 2**64)

    def draw(self, logits: Tensor) -> int:
        """logits: [vocabulary]."""
        if logits.isnan().any():
            raise FloatingPointError("the model's logits are not numbers")
        self.tokens.append(self._choose(self._penalize(logits)))
        return self.tokens[-1]

    def _penalize(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.tensor([*{*self._prompt, *self.tokens}])
            logits = logits.index_put(
                (seen,), torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
            )
        if self.tokens and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(self.tokens).bincount(minlength=len(logits))
            logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * counts.sign()
        return logits

    def _choose(self, logits: Tensor) -> int:
        sampling = self._sampling
        if sampling.temperature < 1e-5:
            return int(logits.argmax())
        if 0 < sampling.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
        chances = (logits / sampling.temperature).softmax(-1)
        if sampling.top_p < 1:
            ordered, tokens = chances.sort(descending=True)
            kept = int((ordered.cumsum(0) < sampling.top_p).sum()) + 1
            chances[tokens[kept:]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))


def log_probs(logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
    """The token's log probability, and then the `top` likeliest tokens', before temperature and penalties."""
    values = logits.log_softmax(-1).nan_to_num(_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    return [(found, float(values[found])) for found in (token, *values.topk(min(top, len(values))).indices.tolist())]
