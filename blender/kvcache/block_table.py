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
    """Rotates the keys to their positions and writes the KV to its slots. kv: [planes, kv_heads, tokens, width]."""
    model = pool.config.model
    rotation = model.attending[layer].rotation
    rope = (rotation, slot_mapping.positions) if rotation else None
    group, _ = pool.config.layer_to_group[layer]
    model.kernels.store_kv(kv, pool.pages[layer], slot_mapping.slots[group], rope, shift, channels)


def continuable(config: KVCacheConfig, blocks: np.ndarray, tokens: int) -> int:
    """The longest prefix, of up to so many tokens, that a prefill can go on from. blocks: [groups, blocks].

    It is shorter than `tokens` if the next token would attend to a block that a sliding window has dropped.
    """

    def is_whole(length: int) -> bool:
        tables = zip(blocks, config.groups, strict=True)
        return all(GONE not in table[spec.first_block(length + 1) : blocks_for(length)] for table, spec in tables)

    block_ends = range(tokens // BLOCK_TOKENS * BLOCK_TOKENS, 0, -BLOCK_TOKENS)
    for length in (tokens, *block_ends):
        if is_whole(length):
            return length
    return 0


class BlockTable:
    """Keys are rotated to their positions. Whoever makes a cache releases it; `with` does so."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.states = States(pool)
        self.coded = 0
        """How many of the first tokens have their hash codes for sparse decoding."""
        self.blocks = np.empty((len(pool.config.groups), 0), dtype=np.int64)
        """[groups, blocks]."""
        self._tables: tuple[Tensor, ...] = ()
        """`blocks` on the device. Whatever changes `blocks` empties it."""

    @classmethod
    def alone(cls, model: Model, tokens: int) -> Self:
        """With room for so many tokens, in a pool of its own. It needs no release."""
        config = KVCacheConfig(model)
        cache = cls(Pool(config, config.blocks_to_hold(tokens)))
        cache.reserve(0, tokens)
        return cache

    @classmethod
    def sharing(cls, pool: Pool, blocks: np.ndarray) -> Self:
        """blocks: [groups, blocks]. They are copied on write."""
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
        """All blocks that it refers to, those of its recurrent states included."""
        return np.concatenate([self.blocks[self.blocks != GONE], *self.states.held.values()])

    def release(self) -> None:
        self._shorten(0)
        self.states.release()

    def _shorten(self, count: int) -> None:
        dropped = self.blocks[:, count:]
        self.blocks = self.blocks[:, :count]
        self._tables = ()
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
        first = start // BLOCK_TOKENS
        is_shared = self.pool.references(self.blocks[:, first : blocks_for(end)]) > 1
        for group, index in np.argwhere(is_shared).tolist():
            self._copy_on_write(group, first + index)
        groups, length = self.blocks.shape
        lacking = blocks_for(end) - length
        if lacking > 0:
            added = self.pool.allocate(groups * lacking).reshape(groups, lacking)
            self.blocks = np.concatenate([self.blocks, added], axis=1)
            self._tables = ()

    def unshare(self, positions: np.ndarray) -> None:
        """Copies the shared blocks that have these positions, or raises PoolFullError."""
        for index in np.unique(positions // BLOCK_TOKENS).tolist():
            self.reserve(index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS)

    def _copy_on_write(self, group: int, index: int) -> None:
        shared = int(self.blocks[group, index])
        (copy,) = self.pool.allocate(1).tolist()
        self.pool.copy(group, shared, copy)
        self.pool.release(np.array([shared]))
        self.blocks[group, index] = copy
        self._tables = ()

    def trim(self, tokens: int) -> None:
        """For a sequence of this length: releases the blocks past its end, and those that have left a window."""
        if self.blocks.shape[1] > blocks_for(tokens):
            self._shorten(blocks_for(tokens))
        for table, spec in zip(self.blocks, self.pool.config.groups, strict=True):
            first = spec.first_block(tokens)
            if first > 0 and table[first - 1] != GONE:
                passed = table[:first]
                self.pool.release(passed[passed != GONE])
                table[:first] = GONE
                self._tables = ()

    def table(self, layer: int) -> Tensor:
        """The layer's blocks, on the device: [blocks]. Block 0 stands in for those that are GONE."""
        if not self._tables:
            self._tables = torch.from_numpy(self.blocks.clip(min=0)).contiguous().to(self.pool.device).unbind()
        group, _ = self.pool.config.layer_to_group[layer]
        return self._tables[group]

    def slot_mapping(self, positions: Tensor) -> SlotMapping:
        """positions: [tokens], on the CPU."""
        at = positions.numpy()
        slots = self.blocks[:, at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS
        stacked = np.vstack([at, slots])  # so that one copy takes both to the device
        rows = torch.from_numpy(stacked).contiguous().to(self.pool.device).unbind()
        return SlotMapping(positions=rows[0], slots=rows[1:])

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
