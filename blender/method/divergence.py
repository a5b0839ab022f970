"""How far one distribution of the next token is from another."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_NEVER = -1e4  # in place of minus infinity, whose differences are not numbers


def divergences(reference: Tensor, logits: Tensor) -> Tensor:
    """Each row's KL from the reference's distribution. Both are logits or log probabilities: [rows, vocabulary]."""
    log_probs = reference.log_softmax(-1)
    return (log_probs.exp() * (log_probs - logits.log_softmax(-1))).sum(-1)


def pooled(logits: Tensor, tokens: Tensor) -> Tensor:
    """[rows, count + 1]: the log probabilities of these tokens, [rows, count], and last that of all the others."""
    log_probs = logits.float().log_softmax(-1)
    others = log_probs.scatter(-1, tokens, _NEVER).logsumexp(-1, keepdim=True)
    return torch.cat([log_probs.gather(-1, tokens), others], -1)


@dataclass(frozen=True)
class Likeliest:
    """Distributions in a form that is small enough to keep. KL between pooled ones is a little below the true one."""

    tokens: Tensor
    """[rows, count], the likeliest first."""
    log_probs: Tensor
    """As `pooled` gives them."""

    @classmethod
    def of(cls, logits: Tensor, count: int) -> Self:
        """logits: [rows, vocabulary]."""
        tokens = logits.topk(min(count, logits.shape[1])).indices
        return cls(tokens, pooled(logits, tokens))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Their rows in turn, on the CPU."""
        tokens = torch.cat([part.tokens for part in parts])
        log_probs = torch.cat([part.log_probs for part in parts])
        return cls(tokens.cpu(), log_probs.cpu())
