"""Turns a plan's count, its passages and a scorer's scores into the tokens to recompute."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blender.method.context import Context
from blender.method.plan import Recompute
from blender.method.selectors import Selector
from blender.prompt import Prompt
from blender.work import Work


def choose_tokens(selector: Selector, context: Context, recompute: Recompute) -> Work[tuple[Tensor, Tensor]]:
    """The scores, and the tokens that with the edges make up the count: [prompt tokens] each."""
    count = max(0, recompute.count - len(recompute.edges))
    candidates = (context.stored | context.stale).index_fill(0, torch.tensor(recompute.edges).long(), False)
    scores = (yield from selector.score(context)) if count else torch.zeros(len(context.stored))
    if not context.model.geometry.is_hybrid:
        return scores, best_tokens(scores, candidates, count, recompute.passages)
    # A recurrent layer meets only the recomputed tokens, and would take a part of a passage for a part of the next.
    chosen = best_tokens(_best_of_span(scores.nan_to_num(), context.prompt), candidates, count, recompute.passages)
    return scores, _best_of_span(chosen, context.prompt) & candidates


def _best_of_span(values: Tensor, prompt: Prompt) -> Tensor:
    values = values.clone()
    for own in (values[span.positions.start : span.positions.stop] for span in prompt.spans):
        own.fill_(own.max())
    return values


def best_tokens(scores: Tensor, stored: Tensor, count: int, passages: Sequence[range] = ()) -> Tensor:
    """scores, stored: [prompt tokens]. True for `count` stored tokens: the passages' in turn, then the best-scored."""
    turns = torch.full(scores.shape, len(passages))
    for turn, passage in reversed(list(enumerate(passages))):
        turns[passage.start : passage.stop] = turn
    order = scores.nan_to_num().argsort(descending=True, stable=True)
    order = order[turns.masked_fill(~stored, len(passages) + 1)[order].argsort(stable=True)]
    return torch.zeros_like(stored).index_fill_(0, order[:count], True)
