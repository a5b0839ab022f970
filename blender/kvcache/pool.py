"""The blocks that all sequences' KV lives in.

Layers with the same sliding window form groups of one size, and a block holds a page for each layer of a group. So
all blocks are alike, and a sliding group can give its early ones back while a full group keeps its own.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch

from blender.errors import PoolFullError
from blender.kernels.interface import Layout
from blender.kvcache.layouts import dtype_name, lay_out
from blender.models.model import Model
from blender.specs import BLOCK_TOKENS, CacheSpec

_SPARE_BLOCKS = 3  # per group: the probe's own tokens, and a shared block with its copy


@dataclass(frozen=True)
class Codes:
    """Which layers keep sparse decoding's codes beside their KV, and how large one is."""

    layers: Collection[int] = ()
    bytes: int = 0


class KVCacheConfig:
    def __init__(
        self, model: Model, dtype: torch.dtype | None = None, codes: Codes = Codes(), layout: Layout | None = None
    ) -> None:
        self.model, self.codes = model, codes
        self.dtype, self.layout = dtype or model.kernels.dtype, layout or model.kernels.layout
        specs = model.geometry.specs
        self.depth = math.gcd(*Counter(specs).values())
        order = sorted(range(len(specs)), key=lambda layer: specs[layer].sliding_window or 0)
        self.groups: list[CacheSpec] = [specs[layer] for layer in order[:: self.depth]]
        self.layer_to_group = [divmod(order.index(layer), self.depth) for layer in range(len(specs))]
        """Each layer's group, and its page in that group's blocks."""
        self.coded_pages = sorted({self.layer_to_group[layer][1] for layer in codes.layers})
        code_bytes = len(self.coded_pages) * specs[0].kv_heads * BLOCK_TOKENS * codes.bytes
        self.block_bytes = self.depth * specs[0].page_bytes(dtype_name(self.dtype)) + code_bytes

    def blocks_to_hold(self, tokens: int) -> int:
        return len(self.groups) * (-(-tokens // BLOCK_TOKENS) + _SPARE_BLOCKS)


class Pool:
    """Use it from one thread. On a CPU a block takes memory only once it has been used, and the lowest go first."""

    def __init__(self, config: KVCacheConfig, blocks: int) -> None:
        self.config, self.blocks = config, blocks
        spec, device = config.groups[0], config.model.kernels.device
        self.kv = lay_out(config.layout, spec, config.depth, blocks, config.dtype, device)
        shape = (len(config.coded_pages), spec.kv_heads, blocks, BLOCK_TOKENS, config.codes.bytes)
        self._codes = torch.empty(shape, dtype=torch.uint8, device=device)
        self.pages = [self.kv[page] for _, page in config.layer_to_group]
        self.codes = {
            layer: self._codes[config.coded_pages.index(config.layer_to_group[layer][1])].flatten(1, 2)
            for layer in config.codes.layers
        }
        self.references = np.zeros(blocks, dtype=np.int64)
        self._free = list(range(blocks))
        self.reclaim: Callable[[int], None] = lambda _: None
        """Asked to free as many blocks as are lacking."""

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def nbytes(self) -> int:
        return self.kv.untyped_storage().nbytes() + self._codes.nbytes

    @property
    def longest(self) -> int:
        """The most tokens that a sequence can have, if it is the only one."""
        return (self.blocks // len(self.config.groups) - _SPARE_BLOCKS) * BLOCK_TOKENS

    def allocate(self, count: int) -> np.ndarray:
        if self.free < count:
            self.reclaim(count - self.free)
        if self.free < count:
            raise PoolFullError
        blocks = np.array([heapq.heappop(self._free) for _ in range(count)], dtype=np.int64)
        self.references[blocks] = 1
        return blocks

    def share(self, blocks: np.ndarray) -> None:
        self.references[blocks] += 1

    def release(self, blocks: np.ndarray) -> None:
        self.references[blocks] -= 1
        for block in blocks[self.references[blocks] == 0].tolist():
            heapq.heappush(self._free, block)

    def copy(self, source: int, target: int) -> None:
        self.kv[:, target] = self.kv[:, source]
        self._codes[:, :, target] = self._codes[:, :, source]
