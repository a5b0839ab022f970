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
    """KV of a conversation's earlier turns, to be copied to the positions that its tokens have in a new prompt.

    It holds no block, so it is good only until the pool next gives one out.
    """

    targets: np.ndarray = field(default_factory=no_positions)
    """[tokens], the new positions."""
    sources: np.ndarray = field(default_factory=no_positions)
    """[tokens], the old positions."""
    blocks: np.ndarray = field(default_factory=no_positions)
    """[groups, tokens], the blocks that have the old positions."""
    stale: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=bool))
    """[tokens], true for those that were computed in another context than their conversation's history."""
    recompute: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=bool))
    """[tokens], true for those that are to be computed anew."""
    origin: bytes | None = None
    """The key of the turn that the prompt continues."""

    def __len__(self) -> int:
        return len(self.targets)

    @staticmethod
    def joined(moves: Sequence["Move"], origin: bytes) -> "Move":
        if not moves:
            return Move()
        return Move(
            targets=np.concatenate([move.targets for move in moves]),
            sources=np.concatenate([move.sources for move in moves]),
            blocks=np.concatenate([move.blocks for move in moves], axis=-1),
            stale=np.concatenate([move.stale for move in moves]),
            recompute=np.concatenate([move.recompute for move in moves]),
            origin=origin,
        )

    def where(self, kept: np.ndarray) -> "Move":
        """kept: [tokens], true for those that stay."""
        return Move(
            targets=self.targets[kept],
            sources=self.sources[kept],
            blocks=self.blocks[..., kept],
            stale=self.stale[kept],
            recompute=self.recompute[kept],
            origin=self.origin,
        )

    def is_cached(self, pool: Pool) -> bool:
        """Whether the prefix cache still holds all of its blocks."""
        return bool(pool.in_cache[self.blocks].all())

    def copy_to(self, cache: BlockTable) -> None:
        """Writes the KV to the targets, with the keys rotated from their old positions to the new ones."""
        pool = cache.pool
        model = pool.config.model
        mapping = cache.slot_mapping(torch.from_numpy(self.targets))
        sources = torch.from_numpy(self.sources).to(pool.device)
        blocks = torch.from_numpy(self.blocks).to(pool.device)
        rows = torch.arange(len(self), device=pool.device)
        rotations: dict[int, Rotation] = {}  # by the identity of a layer's tables, which most layers share
        for layer in model.attending.values():
            if not layer.spec.has_kv:
                continue
            pages = pool.pages[layer.index]
            group, _ = pool.config.layer_to_group[layer.index]
            kv = pages.permute(1, 2, 0, 3, 4)[:, :, blocks[group], sources % BLOCK_TOKENS].contiguous()
            rope = None
            if layer.rotation:
                if id(layer.rotation) not in rotations:
                    rotations[id(layer.rotation)] = _between(layer.rotation, sources, mapping.positions)
                rope = (rotations[id(layer.rotation)], rows)
            model.kernels.store_kv(kv, pages, mapping.slots[group], rope)


def _between(rotation: Rotation, sources: Tensor, targets: Tensor) -> Rotation:
    """Tables with a row for each token, which rotates its key from its source to its target.

    It is a quotient because YaRN's tables also scale the keys, which must happen once.
    """
    old = torch.complex(rotation.cos[sources], rotation.sin[sources])
    new = torch.complex(rotation.cos[targets], rotation.sin[targets])
    quotient = new / old
    return Rotation(cos=quotient.real.contiguous(), sin=quotient.imag.contiguous(), start=rotation.start)
