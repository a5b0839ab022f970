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

    def next_input(row: int) -> Input:
        position = batch[row].position + len(tokens[row]) - 1
        return Input(batch[row].cache, tokens[row][-1], position)

    for row, continuation in enumerate(batch):
        take(row, continuation.logits[-1:])
    decoder = Decoder(batch[0].cache.pool, len(batch))
    rows = [row for row in range(len(batch)) if unfinished(row)]
    while rows:
        logits = yield from decoder.stepping([next_input(row) for row in rows])
        for row, row_logits in zip(rows, logits.cpu().split(1), strict=True):
            take(row, row_logits)
        rows = [row for row in rows if unfinished(row)]
    return tokens


def greedy(model: Model, cache: BlockTable, position: int, logits: Tensor, limit: int) -> tuple[list[int], Tensor]:
    """The tokens, and the logits that they were taken from."""
    batch = [Continuation(cache, position, logits, limit)]
    steps: list[Tensor] = []
    (tokens,) = finish(greedy_batch(model, batch, observe=lambda _, step: steps.append(step)))
    return tokens, torch.cat(steps)
