"""One decode step: the next tokens of several sequences go through the layers, which are read once for all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blender.engine.sparse import Sparsity
from blender.kernels.interface import DecodeMetadata
from blender.kvcache.block_table import BlockTable, SlotMapping
from blender.models.model import Model
from blender.runner import ForwardBatch
from blender.specs import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True)
class Input:
    cache: BlockTable
    token: int
    position: int
    sparse: bool = False


def step(model: Model, inputs: Sequence[Input], sparsity: Sparsity | None = None) -> Tensor:
    """Returns logits: [inputs, vocabulary], on the device. The caches share a pool. A step can be run again.

    A sequence that is not sparse may have several inputs, at consecutive positions.
    """
    for one in inputs:
        one.cache.reserve(one.position, one.position + 1)
    kernels, pool = model.kernels, inputs[0].cache.pool
    slot_mapping, metadata = _address(inputs)
    searches = {}
    if sparsity and any(one.sparse for one in inputs):
        searches = sparsity.searches([one.position + 1 for one in inputs], [one.sparse for one in inputs])
        for one in inputs:
            if one.sparse:
                sparsity.catch_up(one.cache, one.position)

    rows, chosen = ForwardBatch(model, pool, torch.tensor([one.token for one in inputs]), slot_mapping), None
    for layer, weights in enumerate(model.layers):
        rows.write(layer)
        group, queries, pages = pool.config.layer_to_group[layer][0], rows.queries(layer), pool.pages[layer]
        if sparsity and layer in searches:
            kernels.hash_keys(pages, slot_mapping.slots[group], sparsity.matrix, pool.codes[layer])
            chosen = kernels.choose(queries, sparsity.matrix, pool.codes[layer], metadata[group], searches[layer])
        selective = layer in searches or (sparsity and layer in sparsity.reusing)
        rows.absorb(
            layer, kernels.step(queries, pages, metadata[group], weights.scoring, chosen if selective else None)
        )
    for one in inputs:
        one.cache.coded += bool(searches) and one.sparse
    return rows.logits()


def _address(inputs: Sequence[Input]) -> tuple[SlotMapping, list[DecodeMetadata]]:
    """The slot mapping, and each group's block tables."""
    pool, positions = inputs[0].cache.pool, np.array([one.position for one in inputs])
    groups, end = pool.config.groups, int(positions.max()) + 1
    tables = np.zeros((len(groups), len(inputs), blocks_for(end)), dtype=np.int64)
    for row, one in enumerate(inputs):
        count = blocks_for(one.position + 1)
        tables[:, row, :count] = one.cache.blocks[:, :count].clip(min=0)
    slots = tables[:, np.arange(len(inputs)), positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
    firsts = np.array([(positions + 1 - (spec.sliding_window or end)).clip(min=0) for spec in groups])
    last, *parts = (
        torch.from_numpy(part).contiguous().to(pool.kv.device) for part in (positions, slots, tables, firsts)
    )
    return SlotMapping(last, parts[0].unbind()), [
        DecodeMetadata(table, first, last, end) for table, first in zip(*parts[1:], strict=True)
    ]
