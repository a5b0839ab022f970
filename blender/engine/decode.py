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
    """One row of a step: a token, and its position in the sequence whose KV is in `cache`."""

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
        self._pool = pool
        self._sparsity = sparsity
        groups = len(pool.config.groups)
        width = min(pool.blocks, blocks_for(pool.config.model.geometry.max_model_len))
        # Tokens, positions, each group's slots, and each group's first positions that are seen.
        self._host_columns = torch.zeros(2 + 2 * groups, rows, dtype=torch.long)
        self._host_tables = torch.zeros(groups, rows, width, dtype=torch.long)
        # The blocks of the recurrent state that a row reads, and of the one that it writes.
        self._host_states = torch.zeros(rows, 2, pool.config.state_blocks, dtype=torch.long)
        # On a CPU these are the same tensors.
        self._columns = self._host_columns.to(pool.device)
        self._tables = self._host_tables.to(pool.device)
        self._states = self._host_states.to(pool.device)
        self._windows = np.array([[spec.sliding_window or width * BLOCK_TOKENS] for spec in pool.config.groups])

    def step(self, inputs: Sequence[Input]) -> Tensor:
        """Returns logits: [inputs, vocabulary], on the device. A step can be run again.

        A sequence that is not sparse may have several inputs, at consecutive positions.
        """
        return finish(self.stepping(inputs))

    def stepping(self, inputs: Sequence[Input]) -> Work[Tensor]:
        """The same, with a pause before each layer."""
        self.load(inputs)
        sparse = [row for row in inputs if row.sparse]
        if self._sparsity is None or not sparse:
            return (yield from self.run(len(inputs)))
        for row in sparse:
            self._sparsity.catch_up(row.cache, row.position)
        lengths = [row.position + 1 for row in inputs]
        searches = self._sparsity.searches(lengths, [row.sparse for row in inputs])
        logits = yield from self.run(len(inputs), searches, max(lengths))
        for row in sparse:
            row.cache.coded += 1
        return logits

    def load(self, inputs: Sequence[Input]) -> None:
        """Reserves the inputs' slots, and writes all that a step has to know into the fixed buffers."""
        count = len(inputs)
        for row in inputs:
            row.cache.reserve(row.position, row.position + 1)
        if self._pool.config.state_blocks:
            self._load_states(inputs)
        tables = self._host_tables.numpy()
        for index, row in enumerate(inputs):
            blocks = blocks_for(row.position + 1)
            tables[:, index, :blocks] = row.cache.blocks[:, :blocks].clip(min=0)
        positions = np.array([row.position for row in inputs])
        slots = tables[:, np.arange(count), positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        firsts = (positions + 1 - self._windows).clip(min=0)
        self._host_columns.numpy()[:, :count] = np.vstack([[row.token for row in inputs], positions, slots, firsts])
        if self._pool.device.type != "cpu":
            self._columns.copy_(self._host_columns)
            self._states.copy_(self._host_states)
            self._tables[:, :count].copy_(self._host_tables[:, :count])

    def _load_states(self, inputs: Sequence[Input]) -> None:
        for cache, rows in groupby(inputs, lambda row: row.cache):
            ends = [row.position + 1 for row in rows]
            cache.states.reserve(ends[0] - 1, ends)
        states = self._host_states.numpy()
        for index, row in enumerate(inputs):
            held = row.cache.states.held
            states[index] = held[row.position], held[row.position + 1]

    def run(self, count: int, searches: dict[int, BlockSearch] | None = None, end: int | None = None) -> Work[Tensor]:
        """Takes the first `count` loaded rows through the layers. `end`, if given, is above their highest position."""
        tables = self._tables[:, :count]
        tokens, positions, *by_group = self._columns[:, :count]
        slots = by_group[: len(tables)]
        firsts = by_group[len(tables) :]
        end = end or tables.shape[2] * BLOCK_TOKENS
        metadata = [
            DecodeMetadata(table, first=first, last=positions, end=end)
            for table, first in zip(tables, firsts, strict=True)
        ]
        rows = _DecodeRows(
            self._pool,
            tokens,
            SlotMapping(positions, tuple(slots)),
            metadata=metadata,
            runs=Runs(range(1, count + 1), self._states[:count]),
            sparsity=self._sparsity,
            searches=searches or {},
        )
        yield from Runner().run(rows)
        return rows.model.logits(rows.state)


class _DecodeRows(Rows):
    def __init__(
        self,
        pool: Pool,
        tokens: Tensor,
        slot_mapping: SlotMapping,
        *,
        metadata: Sequence[DecodeMetadata],
        runs: Runs,
        sparsity: Sparsity | None,
        searches: dict[int, BlockSearch],
    ) -> None:
        """`metadata` has an item for each group of layers, and `searches` for each layer that chooses blocks."""
        super().__init__(pool, tokens, slot_mapping)
        self._metadata = metadata
        self._runs = runs
        self._sparsity = sparsity
        self._searches = searches
        self._last_chosen: Tensor | None = None

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        self.write(layer, kv)
        queries = self.rotated(layer, queries)
        group, _ = self.pool.config.layer_to_group[layer]
        chosen = self._choose_blocks(layer, group, queries)
        scoring = self.model.attending[layer].scoring
        return self.model.kernels.step(queries, self.pool.pages[layer], self._metadata[group], scoring, chosen)

    def _choose_blocks(self, layer: int, group: int, queries: Tensor) -> Tensor | None:
        """The kernel blocks that a sparse layer attends to. None for a dense one."""
        if self._sparsity is None:
            return None
        if layer in self._sparsity.reusing:
            return self._last_chosen
        search = self._searches.get(layer)
        if search is None:
            return None
        kernels = self.model.kernels
        matrix, codes = self._sparsity.matrix, self.pool.codes[layer]
        kernels.hash_keys(self.pool.pages[layer], self.slot_mapping.slots[group], matrix, codes)
        self._last_chosen = kernels.choose(queries, matrix, codes, self._metadata[group], search)
        return self._last_chosen

    def through_states(self) -> Runs:
        return self._runs
