"""Generates an answer's tokens after the prefill."""

from collections.abc import Iterator

import torch
from torch import Tensor

from blender.model.cache import KVCache
from blender.model.model import Model
from blender.model.runner import Pulse, extend
from blender.settings import Sampling

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def decode(
    model: Model, cache: KVCache, position: int, logits: Tensor, sampling: Sampling, pulse: Pulse
) -> Iterator[tuple[int, Tensor]]:
    """Yields each token, a stop token too, with the logits that it was taken from.

    logits: [1, vocabulary], for the token at `position`.
    """
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed % 2**64)
    end = min(position + sampling.max_tokens, model.geometry.window)
    counts = torch.zeros_like(logits[-1])
    for at in range(position, end):
        penalties = sampling.frequency_penalty * counts + sampling.presence_penalty * counts.sign()
        token = _sample(logits[-1] - penalties, sampling, generator)
        counts[token] += 1
        yield token, logits
        if token in model.stop_tokens or at == end - 1:
            return
        logits = extend(model, cache, [token], at, pulse)


def log_probs(logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
    """The token's log probability, and then the `top` likeliest tokens', before temperature and penalties."""
    values = logits[-1].log_softmax(-1).nan_to_num(_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    return [(found, float(values[found])) for found in (token, *values.topk(min(top, len(values))).indices.tolist())]


def _sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature < 1e-5:
        return int(logits.argmax())
    chances = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        ordered, tokens = chances.sort(descending=True)
        kept = int((ordered.cumsum(0) < sampling.top_p).sum()) + 1
        chances[tokens[kept:]] = 0
    return int(torch.multinomial(chances, 1, generator=generator))
