"""QCOMPUTE: runs the question over stored KV, and scores each token by the highest attention that it gets.

The question never sees a token that has no stored KV.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from blender.context import Context
from blender.prompt import Prompt

_QUESTION_END = 128


def question_of(prompt: Prompt) -> Tensor:
    """[prompt tokens], true for the text after the last segment. A long question is probed by its two ends."""
    start, end = prompt.spans[-1].positions.stop, len(prompt.tokens)
    question = torch.zeros(end, dtype=torch.bool)
    question[start : start + _QUESTION_END] = True
    question[max(start, end - _QUESTION_END) :] = True
    return question


def probe_full_view(context: Context) -> Tensor:
    """[layers, prompt tokens]."""
    question = question_of(context.prompt)
    rows, absent, scores = context.rows(question), context.fresh & ~question, []
    last = context.model.geometry.layers - 1
    for layer in range(last + 1):
        rows.write(layer)
        context.place(layer)
        attended, peaks = rows.attend_and_score(layer, absent)
        scores.append(peaks)
        if layer < last:
            rows.absorb(layer, attended)
    return torch.stack(scores)


def probe_digests(context: Context, scoring_layers: Collection[int]) -> Tensor:
    """[scoring layers, prompt tokens], in layer order. It reads the digests and the scoring layers' keys, no more."""
    question = question_of(context.prompt)
    rows, absent, scores = context.rows(question), context.fresh & ~question, []
    last = max(scoring_layers)
    for layer in range(last + 1):
        rows.write(layer)
        if layer in scoring_layers:
            context.place_keys(layer)
            scores.append(rows.attend_and_score(layer, absent)[1])
        if layer < last:
            rows.advance(layer, absent | (context.stored & ~context.place_digests(layer)))
    return torch.stack(scores)
