"""QCOMPUTE: runs the question over stored KV, and scores each token by the highest attention that it gets.

The question never sees a token that has no KV yet.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.functional import pad

from blender.method.context import Context
from blender.models.model import Geometry
from blender.prompt import LEAD_TOKENS, Prompt
from blender.runner import PrefillBatch
from blender.work import Work
from storage.kv.segment import DIGEST_PARTS, layer_parts


def question_of(prompt: Prompt, max_model_len: int) -> tuple[Tensor, Tensor]:
    """Where the question's tokens are in the prompt, and the positions that they are probed at: [rows] each.

    The lead could not see the segments from where it stands, so for the probe it moves behind them.
    """
    room, start = min(LEAD_TOKENS, max_model_len - len(prompt.tokens)), prompt.tail_start
    taken, lead = prompt.question(room), min(room, len(prompt.lead))
    return torch.tensor(taken), torch.tensor([*range(start, start + lead), *(at + lead for at in taken[lead:])])


def _start(context: Context) -> tuple[PrefillBatch, Tensor]:
    """The question's rows, and which positions they must not see: [positions]."""
    taken, positions = question_of(context.prompt, context.model.geometry.max_model_len)
    absent = pad(context.fresh, (0, int(positions[-1]) + 1 - len(context.fresh)), value=True)
    return context.rows_at(taken, positions), absent.index_fill(0, positions, False).to(context.model.kernels.device)


def seeing_layers(geometry: Geometry, tokens: int) -> tuple[int, ...]:
    """The layers that see so many tokens back, or if none does, those that see the furthest.

    Any other would score the early passages 0, and give the late ones all of its attention.
    """
    sights = [min(spec.sliding_window or tokens, tokens) for spec in geometry.specs]
    return tuple(layer for layer, sight in enumerate(sights) if sight == max(sights))


def probe_full_view(context: Context, scoring_layers: Collection[int]) -> Work[Tensor]:
    """[scoring layers, prompt tokens], in layer order."""
    (rows, absent), scores = _start(context), []
    last = max(scoring_layers)
    for layer in range(last + 1):
        yield None
        rows.write(layer)
        yield from context.layer_arrival(layer)
        context.place(layer)
        if layer not in scoring_layers:
            rows.advance(layer, absent)
            continue
        attended, peaks = rows.attend_and_score(layer, rows.queries(layer), absent)
        scores.append(peaks)
        if layer < last:
            rows.absorb(layer, attended)
    return torch.stack(scores)[:, : len(context.stored)].cpu()


def probe_digests(context: Context, scoring_layers: Collection[int]) -> Work[Tensor]:
    """[scoring layers, prompt tokens], in layer order. It reads the digests and the scoring layers' keys, no more."""
    (rows, absent), scores = _start(context), []
    last = max(scoring_layers)
    for layer in range(last + 1):
        yield None
        rows.write(layer)
        if layer in scoring_layers:
            yield from context.arrival(*layer_parts(layer, 1))
            context.place_keys(layer)
            scores.append(rows.attend_and_score(layer, rows.queries(layer), absent)[1])
        if layer < last:
            yield from context.arrival(*DIGEST_PARTS)
            left_out = context.place_digests(layer)
            rows.advance(layer, absent | pad(left_out, (0, len(absent) - len(left_out))))
    return torch.stack(scores)[:, : len(context.stored)].cpu()
