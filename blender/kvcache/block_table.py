"""One sequence's KV: a table of the pool's blocks for each group of layers, and its recurrent states."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from blender.kernels.interface import Shift
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.kvcache.states import States
from blender.models.model import Model
from blender.specs import BLOCK_TOKENS, blocks_for
from storage.kv.quantization import decode

GONE = -1
"""Stands for a block that has left a sliding window."""


@dataclass(frozen=True)
class SlotMapping:
    """Where tokens stand, and their slots in each group's blocks: [tokens] each, on the device."""

    positions: Tensor
    slots: tuple[Tensor, ...]

    def of(self, tokens: Tensor | slice) -> "SlotMapping":
        return SlotMapping(self.positions[tokens], tuple(slots[tokens] for slots in self.slots))


def store_kv(
    pool: Pool,
    layer: int,
    kv: Tensor,
    slot_mapping: SlotMapping,
    shift: Shift | None = None,
    channels: Tensor | None = None,
) -> None:
    """kv: [planes, kv_heads, tokens, width], free of position."""
    model, pages = pool.config.model, pool.pages[layer]
    rotation, slots = model.attending[layer].rotation, slot_mapping.slots[pool.config.layer_to_group[layer][0]]
    model.kernels.store_kv(kv, pages, slots, (rotation, slot_mapping.positions) if rotation else None, shift, channels)


def continuable(config: KVCacheConfig, blocks: np.ndarray, tokens: int) -> int:
    """The most tokens, up to so many, behind which a next one finds all that it sees. blocks: [groups, blocks]."""

    def is_whole(length: int) -> bool:
        tables = zip(blocks, config.groups, strict=True)
        return all(GONE not in table[spec.first_block(length + 1) : blocks_for(length)] for table, spec in tables)

    return next(filter(is_whole, (tokens, *range(tokens // BLOCK_TOKENS * BLOCK_TOKENS, 0, -BLOCK_TOKENS))), 0)


class BlockTable:
    """Keys are rotated to their positions. Whoever makes a cache releases it; `with` does so."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.states = pool, States(pool)
        self.coded = 0
        """How many of the first tokens have their codes."""
        self.blocks = np.empty((len(pool.config.groups), 0), dtype=np.int64)
        self._tables: tuple[Tensor, ...] = ()

    @classmethod
    def alone(cls, model: Model, tokens: int) -> Self:
        """With room for so many tokens, in a pool of its own. It needs no release."""
        config = KVCacheConfig(model)
        cache = cls(Pool(config, config.blocks_to_hold(tokens)))
        cache.reserve(0, tokens)
        return cache

    @classmethod
    def sharing(cls, pool: Pool, blocks: np.ndarray) -> Self:
        """blocks: [groups, blocks]. Nobody pays for a copy of one before writing to it."""
        cache = cls(pool)
        cache.blocks = blocks.copy()
        pool.share(cache.held)
        return cache

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def held(self) -> np.ndarray:
        return np.concatenate([self.blocks[self.blocks != GONE], *self.states.held.values()])

    def release(self) -> None:
        self._shorten(0)
        self.states.release()

    def _shorten(self, count: int) -> None:
        dropped, self.blocks, self._tables = self.blocks[:, count:], self.blocks[:, :count], ()
        self.pool.release(dropped[dropped != GONE])

    def fork(self, tokens: int) -> "BlockTable":
        """Shares the blocks of the first tokens."""
        other = BlockTable.sharing(self.pool, self.blocks[:, : blocks_for(tokens)])
        other.coded = min(self.coded, tokens)
        other.states.share(tokens, self.states.held.get(tokens))
        return other

    def reserve(self, start: int, end: int) -> None:
        """Makes the positions [start, end) writable, or raises PoolFullError. What the cache holds stays as it is."""
        self.coded = min(self.coded, start)
        for group, index in np.argwhere(self._shared(start, end)).tolist():
            self._own(group, index + start // BLOCK_TOKENS)
        if (more := blocks_for(end) - self.blocks.shape[1]) > 0:
            added = self.pool.allocate(more * len(self.blocks)).reshape(len(self.blocks), more)
            self.blocks, self._tables = np.concatenate([self.blocks, added], axis=1), ()

    def own(self, positions: np.ndarray) -> None:
        """Copies the shared blocks that have these positions, or raises PoolFullError."""
        for index in np.unique(positions // BLOCK_TOKENS).tolist():
            self.reserve(index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS)

    def _shared(self, start: int, end: int) -> np.ndarray:
        return self.pool.references(self.blocks[:, start // BLOCK_TOKENS : blocks_for(end)]) > 1

    def _own(self, group: int, index: int) -> None:
        shared = self.blocks[group, index, None].copy()
        (own,) = self.pool.allocate(1).tolist()
        self.pool.copy(group, int(shared[0]), own)
        self.pool.release(shared)
        self.blocks[group, index], self._tables = own, ()

    def trim(self, tokens: int) -> None:
        """For a sequence of this length: releases the blocks past its end, and those that have left a window."""
        if self.blocks.shape[1] > blocks_for(tokens):
            self._shorten(blocks_for(tokens))
        for table, spec in zip(self.blocks, self.pool.config.groups, strict=True):
            if (first := spec.first_block(tokens)) and table[first - 1] != GONE:
                self.pool.release(table[:first][table[:first] != GONE])
                table[:first], self._tables = GONE, ()

    def table(self, layer: int) -> Tensor:
        if not self._tables:
            self._tables = torch.from_numpy(self.blocks.clip(min=0)).contiguous().to(self.pool.device).unbind()
        return self._tables[self.pool.config.layer_to_group[layer][0]]

    def slot_mapping(self, positions: Tensor) -> SlotMapping:
        """positions: [tokens], on the CPU."""
        at = positions.numpy()
        found = np.vstack([at, self.blocks[:, at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS])
        on_device, *slots = torch.from_numpy(found).contiguous().to(self.pool.device).unbind()
        return SlotMapping(on_device, tuple(slots))

    def store_kv(
        self,
        layer: int,
        kv: Tensor,
        slot_mapping: SlotMapping,
        shift: Shift | None = None,
        channels: Tensor | None = None,
    ) -> None:
        store_kv(self.pool, layer, kv, slot_mapping, shift, channels)

    def read(self, layer: int, tokens: int) -> Tensor:
        """A copy of the first tokens' KV: [planes, kv_heads, tokens, width]."""
        blocks = self.pool.pages[layer][self.table(layer)[: blocks_for(tokens)]]
        return decode(blocks.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :tokens])
