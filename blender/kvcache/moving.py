"""Copies KV from where it lies in the pool to other positions of another sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from blender.kernels.interface import Rotation
from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import Pool
from blender.specs import BLOCK_TOKENS


def no_positions() -> np.ndarray:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class Move:
    """targets, sources: [tokens], the new and the old positions. blocks: [groups, tokens], where the old ones lie.

    stale, due: [tokens], true for those that were computed in another context than their conversation's history, and
    for those that are to be computed anew. `origin` is the key of the turn that the prompt continues.
    It holds no block, so it is good only until the pool next gives one out.
    """

    targets: np.ndarray = field(default_factory=no_positions)
    sources: np.ndarray = field(default_factory=no_positions)
    blocks: np.ndarray = field(default_factory=no_positions)
    stale: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=bool))
    due: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=bool))
    origin: bytes | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.targets, self.sources, self.blocks, self.stale, self.due

    @staticmethod
    def joined(moves: Sequence["Move"], origin: bytes) -> "Move":
        if not moves:
            return Move()
        columns = zip(*(move._arrays for move in moves), strict=True)
        targets, sources, blocks, stale, due = (np.concatenate(parts, axis=-1) for parts in columns)
        return Move(targets, sources, blocks, stale, due, origin)

    def where(self, kept: np.ndarray) -> "Move":
        """kept: [tokens], true for those that stay."""
        targets, sources, blocks, stale, due = (part[..., kept] for part in self._arrays)
        return Move(targets, sources, blocks, stale, due, self.origin)

    def is_cached(self, pool: Pool) -> bool:
        """Whether the prefix cache still holds all of its blocks."""
        return bool(pool.in_cache[self.blocks].all())

    def copy_to(self, cache: BlockTable) -> None:
        pool, model = cache.pool, cache.pool.config.model
        mapping = cache.slot_mapping(torch.from_numpy(self.targets))
        sources, blocks = (torch.from_numpy(part).to(pool.device) for part in (self.sources, self.blocks))
        order = torch.arange(len(self), device=pool.device)
        turned: dict[int, Rotation] = {}
        for layer in (layer for layer in model.attending.values() if layer.spec.has_kv):
            pages, (group, _) = pool.pages[layer.index], pool.config.layer_to_group[layer.index]
            kv = pages.permute(1, 2, 0, 3, 4)[:, :, blocks[group], sources % BLOCK_TOKENS].contiguous()
            if layer.rotation and id(layer.rotation) not in turned:
                turned[id(layer.rotation)] = _between(layer.rotation, sources, mapping.positions)
            rope = (turned[id(layer.rotation)], order) if layer.rotation else None
            model.kernels.store_kv(kv, pages, mapping.slots[group], rope)


def _between(rotation: Rotation, sources: Tensor, targets: Tensor) -> Rotation:
    """A row for each token. It is a quotient because YaRN's tables also scale the keys, which must happen once."""
    old, new = (torch.complex(rotation.cos[at], rotation.sin[at]) for at in (sources, targets))
    turn = new / old
    return Rotation(turn.real.contiguous(), turn.imag.contiguous(), rotation.start)
