"""Greedy decoding for references, which must not depend on the scheduler or the prefix cache that they check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from blender.engine.decode import Decoder, Input
from blender.kvcache.block_table import BlockTable
from blender.models.model import Model
from blender.work import Work, finish


@dataclass(frozen=True)
class Continuation:
    """At most `limit` tokens from `position` on. logits: [1, vocabulary], for the first of them."""

    cache: BlockTable
    position: int
    logits: Tensor
    limit: int


def greedy_batch(
    model: Model,
    batch: Sequence[Continuation],
    observe: Callable[[int, Tensor], object] = lambda *_: None,
) -> Work[list[list[int]]]:
    """Each one's tokens. The caches share a pool. `observe` gets each token's row and logits: [1, vocabulary]."""
    tokens: list[list[int]] = [[] for _ in batch]

    def take(row: int, logits: Tensor) -> None:
        tokens[row].append(int(logits.argmax()))
        observe(row, logits)

    def unfinished(row: int) -> bool:
        room = min(batch[row].limit, model.geometry.max_model_len - batch[row].position)
        return tokens[row][-1] not in model.stop_tokens and len(tokens[row]) < room

    for row, one in enumerate(batch):
        take(row, one.logits[-1:])
    decoder = Decoder(batch[0].cache.pool, len(batch))
    while rows := list(filter(unfinished, range(len(batch)))):
        inputs = [Input(batch[row].cache, tokens[row][-1], batch[row].position + len(tokens[row]) - 1) for row in rows]
        for row, found in zip(rows, (yield from decoder.stepping(inputs)).cpu().split(1), strict=True):
            take(row, found)
    return tokens


def greedy(model: Model, cache: BlockTable, position: int, logits: Tensor, limit: int) -> tuple[list[int], Tensor]:
    """The tokens, and the logits that they were taken from."""
    batch, steps = [Continuation(cache, position, logits, limit)], list[Tensor]()
    (tokens,) = finish(greedy_batch(model, batch, observe=lambda _, own: steps.append(own)))
    return tokens, torch.cat(steps)
