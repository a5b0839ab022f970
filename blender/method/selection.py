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
    """The scores, and a mask of the tokens to recompute: [prompt tokens] each."""
    count = recompute.count
    candidates = context.stored | context.stale
    if count > 0:
        scores = yield from selector.score(context)
    else:
        scores = torch.zeros(len(context.stored))
    if not context.model.geometry.is_hybrid:
        return scores, best_tokens(scores, candidates, count, recompute.passages)
    # A recurrent layer meets only the recomputed tokens, and would take a part of a passage for a part of the next.
    chosen = best_tokens(_best_of_span(scores.nan_to_num(), context.prompt), candidates, count, recompute.passages)
    return scores, _best_of_span(chosen, context.prompt) & candidates


def _best_of_span(values: Tensor, prompt: Prompt) -> Tensor:
    """values: [prompt tokens]. Gives every token of a span the span's highest value."""
    values = values.clone()
    for span in prompt.spans:
        in_span = values[span.positions.start : span.positions.stop]
        in_span.fill_(in_span.max())
    return values


def best_tokens(scores: Tensor, stored: Tensor, count: int, passages: Sequence[range] = ()) -> Tensor:
    """scores, stored: [prompt tokens]. True for `count` stored tokens: the passages' in turn, then the best-scored."""
    priority = torch.full(scores.shape, len(passages))  # the lowest goes first
    for number, passage in reversed(list(enumerate(passages))):
        priority[passage.start : passage.stop] = number
    priority.masked_fill_(~stored, len(passages) + 1)
    by_score = scores.nan_to_num().argsort(descending=True, stable=True)
    order = by_score[priority[by_score].argsort(stable=True)]
    return torch.zeros_like(stored).index_fill_(0, order[:count], True)
