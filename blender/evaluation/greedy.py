"""Greedy decoding outside the server's scheduler, of one sequence or of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from blender.engine.decode import Decoder, Input
from blender.engine.sparse import Sparsity
from blender.kvcache.block_table import BlockTable
from blender.models.model import Model


@dataclass(frozen=True)
class Continuation:
    """At most `limit` tokens from `position` on. logits: [1, vocabulary], for the first of them."""

    cache: BlockTable
    position: int
    logits: Tensor
    limit: int
    sparse: bool = False


def greedy_batch(
    model: Model, batch: Sequence[Continuation], sparsity: Sparsity | None = None
) -> list[tuple[list[int], Tensor]]:
    """Each one's tokens, and the logits that they were taken from. The caches share a pool."""
    tokens, logits = [[int(one.logits[-1].argmax())] for one in batch], [[one.logits[-1]] for one in batch]

    def unfinished(row: int) -> bool:
        room = min(batch[row].limit, model.geometry.max_model_len - batch[row].position)
        return tokens[row][-1] not in model.stop_tokens and len(tokens[row]) < room

    decoder = Decoder(batch[0].cache.pool, len(batch), sparsity)
    while rows := list(filter(unfinished, range(len(batch)))):
        inputs = [
            Input(batch[row].cache, tokens[row][-1], batch[row].position + len(tokens[row]) - 1, batch[row].sparse)
            for row in rows
        ]
        for row, found in zip(rows, decoder.step(inputs).cpu(), strict=True):
            tokens[row].append(int(found.argmax()))
            logits[row].append(found)
    return [(answer, torch.stack(steps)) for answer, steps in zip(tokens, logits, strict=True)]


def greedy(model: Model, cache: BlockTable, position: int, logits: Tensor, limit: int) -> tuple[list[int], Tensor]:
    return greedy_batch(model, [Continuation(cache, position, logits, limit)])[0]
