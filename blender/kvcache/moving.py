"""Copies KV from where it lies in the pool to other positions of another sequence."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from blender.kernels.interface import Rotation
from blender.kvcache.block_table import BlockTable
from blender.specs import BLOCK_TOKENS


def no_positions() -> np.ndarray:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class Move:
    """targets, sources: [tokens], the new and the old positions. blocks: [groups, tokens], where the old ones lie.

    It holds no block, so it is good only until the pool next gives one out.
    """

    targets: np.ndarray = field(default_factory=no_positions)
    sources: np.ndarray = field(default_factory=no_positions)
    blocks: np.ndarray = field(default_factory=no_positions)

    def __len__(self) -> int:
        return len(self.targets)

    def copy_to(self, cache: BlockTable) -> None:
        pool, model = cache.pool, cache.pool.config.model
        mapping = cache.slot_mapping(torch.from_numpy(self.targets))
        sources, blocks = (torch.from_numpy(part).to(pool.device) for part in (self.sources, self.blocks))
        order = torch.arange(len(self), device=pool.device)
        for pages, (group, _), layer in zip(pool.pages, pool.config.layer_to_group, model.layers, strict=True):
            if not layer.spec.has_kv:
                continue
            kv = pages[blocks[group], :, :, sources % BLOCK_TOKENS].permute(1, 2, 0, 3).contiguous()
            rope = (_between(layer.rotation, sources, mapping.positions), order) if layer.rotation else None
            model.kernels.store_kv(kv, pages, mapping.slots[group], rope)


def _between(rotation: Rotation, sources: Tensor, targets: Tensor) -> Rotation:
    """A row for each token. It is a quotient because YaRN's tables also scale the keys, which must happen once."""
    old, new = (torch.complex(rotation.cos[at], rotation.sin[at]) for at in (sources, targets))
    turn = new / old
    return Rotation(turn.real.contiguous(), turn.imag.contiguous(), rotation.start)
