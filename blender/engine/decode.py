"""One decode step: the next tokens of several sequences go through the layers, which are read once for all."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from blender.engine.sparse import Sparsity
from blender.kernels.interface import BlockSearch, DecodeMetadata, Runs
from blender.kvcache.block_table import BlockTable, SlotMapping
from blender.kvcache.pool import Pool
from blender.runner import Rows, Runner
from blender.specs import BLOCK_TOKENS, blocks_for
from blender.work import Work, finish


@dataclass(frozen=True)
class Input:
    cache: BlockTable
    token: int
    position: int
    sparse: bool = False


class Decoder:
    """For steps of up to `rows` inputs over one pool.

    `load` fills fixed buffers, and a dense `run` reads nothing else and never waits for the device. So a `run` of some
    number of rows can be captured as a CUDA graph, and replayed after any later `load`.
    """

    def __init__(self, pool: Pool, rows: int, sparsity: Sparsity | None = None) -> None:
        self._pool, self._sparsity, groups = pool, sparsity, len(pool.config.groups)
        width = min(pool.blocks, blocks_for(pool.config.model.geometry.max_model_len))
        # Tokens, positions, and for each group the slots and the first positions that are seen.
        shapes = (2 + 2 * groups, rows), (groups, rows, width), (rows, 2, pool.config.state_blocks)
        self._on_host = [torch.zeros(shape).long() for shape in shapes]
        self._columns, self._tables, self._states = (buffer.to(pool.device) for buffer in self._on_host)
        self._windows = np.array([[spec.sliding_window or width * BLOCK_TOKENS] for spec in pool.config.groups])

    def step(self, inputs: Sequence[Input]) -> Tensor:
        """Returns logits: [inputs, vocabulary], on the device. A step can be run again.

        A sequence that is not sparse may have several inputs, at consecutive positions.
        """
        return finish(self.stepping(inputs))

    def stepping(self, inputs: Sequence[Input]) -> Work[Tensor]:
        """The same, with a pause before each layer."""
        self.load(inputs)
        if not (self._sparsity and (sparse := [one for one in inputs if one.sparse])):
            return (yield from self.run(len(inputs)))
        for one in sparse:
            self._sparsity.catch_up(one.cache, one.position)
        lengths = [one.position + 1 for one in inputs]
        searches = self._sparsity.searches(lengths, [one.sparse for one in inputs])
        logits = yield from self.run(len(inputs), searches, max(lengths))
        for one in sparse:
            one.cache.coded += 1
        return logits

    def load(self, inputs: Sequence[Input]) -> None:
        (columns, tables, states), rows = (buffer.numpy() for buffer in self._on_host), len(inputs)
        for one in inputs:
            one.cache.reserve(one.position, one.position + 1)
        for cache, own in groupby(inputs, lambda one: one.cache) if states.size else ():
            ends = [one.position + 1 for one in own]
            cache.states.reserve(ends[0] - 1, ends)
        for row, one in enumerate(inputs):
            if states.size:
                states[row] = one.cache.states.held[one.position], one.cache.states.held[one.position + 1]
            count = blocks_for(one.position + 1)
            tables[:, row, :count] = one.cache.blocks[:, :count].clip(min=0)
        positions = np.array([one.position for one in inputs])
        slots = tables[:, np.arange(rows), positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        firsts = (positions + 1 - self._windows).clip(min=0)
        columns[:, :rows] = np.vstack([[one.token for one in inputs], positions, slots, firsts])
        if self._pool.device.type != "cpu":
            self._columns.copy_(self._on_host[0])
            self._states.copy_(self._on_host[2])
            self._tables[:, :rows].copy_(self._on_host[1][:, :rows])

    def run(self, count: int, searches: dict[int, BlockSearch] | None = None, end: int | None = None) -> Work[Tensor]:
        (tokens, positions, *rest), tables = self._columns[:, :count], self._tables[:, :count]
        slots, firsts, end = rest[: len(tables)], rest[len(tables) :], end or tables.shape[2] * BLOCK_TOKENS
        metadata = [DecodeMetadata(table, first, positions, end) for table, first in zip(tables, firsts, strict=True)]
        rows = _DecodeRows(self._pool, tokens, SlotMapping(positions, tuple(slots)))
        rows.metadata, rows.sparsity, rows.searches = metadata, self._sparsity, searches or {}
        rows.runs = Runs(range(1, count + 1), self._states[:count])
        yield from Runner().run(rows)
        return rows.model.logits(rows.state)


class _DecodeRows(Rows):
    metadata: Sequence[DecodeMetadata]
    """For each group."""
    runs: Runs
    sparsity: Sparsity | None
    searches: dict[int, BlockSearch]
    _chosen: Tensor | None = None

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        self.write(layer, kv)
        pool, kernels, sparsity = self.pool, self.model.kernels, self.sparsity
        group, queries, pages = pool.config.layer_to_group[layer][0], self.rotated(layer, queries), pool.pages[layer]
        if sparsity and (search := self.searches.get(layer)):
            kernels.hash_keys(pages, self.slot_mapping.slots[group], sparsity.matrix, pool.codes[layer])
            self._chosen = kernels.choose(queries, sparsity.matrix, pool.codes[layer], self.metadata[group], search)
        chosen = self._chosen if layer in self.searches or (sparsity and layer in sparsity.reusing) else None
        return kernels.step(queries, pages, self.metadata[group], self.model.attending[layer].scoring, chosen)

    def through_states(self) -> Runs:
        return self.runs
