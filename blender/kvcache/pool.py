"""The blocks that all sequences' KV lives in.

Layers with the same cache spec form groups, and a block holds a page for each layer of a group. All blocks have one
size, so a sliding group can give its early ones back to any other while a full group keeps its own. Recurrent
layers' states take blocks too, with as many heads in each as fit.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch

from blender.errors import PoolFullError
from blender.kernels.interface import Layout
from blender.kvcache.layouts import dtype_name, lay_out
from blender.models.model import Model
from blender.specs import BLOCK_TOKENS, ITEM_BYTES, MOST_STATES, CacheSpec

_SPARE_BLOCKS = 3  # per group: the probe's own tokens, and a shared block with its copy
_PADDING = 1.05  # so much is spent on having fewer groups


@dataclass(frozen=True)
class Codes:
    """Which layers keep sparse decoding's codes beside their KV, and how large one is."""

    layers: Collection[int] = ()
    bytes: int = 0


def _block_size(counts: Mapping[CacheSpec, int], dtype: str) -> int:
    """The largest with which the groups of so many layers leave next to no room unused."""
    pages = [(spec.page_bytes(dtype), count) for spec, count in counts.items()]
    sizes = {page * depth for page, count in pages for depth in range(1, count + 1) if page * depth >= max(pages)[0]}
    totals = {size: size * sum(-(-count // (size // page)) for page, count in pages) for size in sizes}
    padding = _PADDING if len({page for page, _ in pages}) > 1 else 1
    return max(size for size, total in totals.items() if total <= padding * min(totals.values()))


class KVCacheConfig:
    def __init__(
        self, model: Model, dtype: torch.dtype | None = None, codes: Codes = Codes(), layout: Layout | None = None
    ) -> None:
        self.model, self.codes, self.dtype = model, codes, dtype or model.kernels.dtype
        specs, name = model.geometry.specs, dtype_name(self.dtype)
        counts = Counter(sorted((spec for spec in specs if spec.has_kv), key=lambda s: s.sliding_window or 0))
        recurrent = [spec for spec in specs if spec.is_recurrent]
        # In any other layout, pages of two shapes would put a block's bytes in different places.
        is_uniform = len({replace(spec, sliding_window=None) for spec in [*counts, *recurrent]}) == 1
        self.layout: Layout = (layout or model.kernels.layout) if is_uniform else "block-major"
        self.state_width = max((spec.width for spec in recurrent), default=0)
        head_bytes = self.state_width * ITEM_BYTES["float32"]
        self.kv_bytes = max(_block_size(counts, name), head_bytes)
        self.states_a_block = self.kv_bytes // head_bytes if recurrent else 0
        *self.first_heads, heads = accumulate((spec.kv_heads * spec.is_recurrent for spec in specs), initial=0)
        self.state_blocks = -(-heads // self.states_a_block) if recurrent else 0
        """How many hold one state of all recurrent layers, whose heads are numbered through from `first_heads`."""
        self.depths = {spec: self.kv_bytes // spec.page_bytes(name) for spec in counts}
        self.groups: list[CacheSpec] = []
        places = {}
        for spec, depth in self.depths.items():
            for number, layer in enumerate(layer for layer, own in enumerate(specs) if own == spec):
                self.groups += [] if number % depth else [spec]
                places[layer] = (len(self.groups) - 1, number % depth)
        self.layer_to_group = {layer: places[model.geometry.owner(layer)] for layer in model.geometry.attending}
        """Each attention layer's group, and its page in that group's blocks."""
        self.coded_pages = sorted({self.layer_to_group[layer][1] for layer in codes.layers})
        self.coded_heads = max((specs[layer].kv_heads for layer in codes.layers), default=0)
        self.block_bytes = self.kv_bytes + len(self.coded_pages) * self.coded_heads * BLOCK_TOKENS * codes.bytes

    def blocks_to_hold(self, tokens: int) -> int:
        return len(self.groups) * (-(-tokens // BLOCK_TOKENS) + _SPARE_BLOCKS) + MOST_STATES * self.state_blocks


class Pool:
    """Use it from one thread. On a CPU a block takes memory only once it has been used, and the lowest go first.

    It counts the references to each block, those of sequences and those of the prefix cache apart.
    """

    def __init__(self, config: KVCacheConfig, blocks: int) -> None:
        self.config, self.blocks, self.device = config, blocks, config.model.kernels.device
        buffer = torch.empty(blocks, config.kv_bytes, dtype=torch.uint8, device=self.device)
        self._kv = [lay_out(config.layout, spec, config.depths[spec], buffer, config.dtype) for spec in config.groups]
        shape = (len(config.coded_pages), config.coded_heads, blocks, BLOCK_TOKENS, config.codes.bytes)
        self._codes = torch.empty(shape, dtype=torch.uint8, device=self.device)
        self.pages = {layer: self._kv[group][page] for layer, (group, page) in config.layer_to_group.items()}
        states = buffer.view(torch.float32)[:, : config.states_a_block * config.state_width]
        self.states = states.unflatten(1, (config.states_a_block, config.state_width))
        self.codes = {
            layer: self._codes[config.coded_pages.index(config.layer_to_group[layer][1])].flatten(1, 2)
            for layer in config.codes.layers
        }
        self.in_sequences, self.in_cache = np.zeros((2, blocks), dtype=np.int64)
        self._free = list(range(blocks))
        self.reclaim: Callable[[int], None] = lambda _: None
        """Asked to free as many blocks as are lacking."""

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def nbytes(self) -> int:
        return self._kv[0].untyped_storage().nbytes() + self._codes.nbytes

    @property
    def longest(self) -> int:
        """The most tokens that a sequence can have, if it is the only one."""
        return (self.blocks - self.config.blocks_to_hold(0)) // len(self.config.groups) * BLOCK_TOKENS

    def references(self, blocks: np.ndarray) -> np.ndarray:
        counts: np.ndarray = self.in_sequences[blocks] + self.in_cache[blocks]
        return counts

    def allocate(self, count: int) -> np.ndarray:
        if self.free < count:
            self.reclaim(count - self.free)
        if self.free < count:
            raise PoolFullError
        self.share(blocks := np.array([heapq.heappop(self._free) for _ in range(count)], dtype=np.int64))
        return blocks

    def share(self, blocks: np.ndarray, *, cached: bool = False) -> None:
        (self.in_cache if cached else self.in_sequences)[blocks] += 1

    def release(self, blocks: np.ndarray, *, cached: bool = False) -> None:
        (self.in_cache if cached else self.in_sequences)[blocks] -= 1
        for block in blocks[self.references(blocks) == 0].tolist():
            heapq.heappush(self._free, block)

    def fault_in(self, blocks: int) -> None:
        """Makes the first so many take their memory now. None may be in use."""
        self._kv[0][:, :blocks].zero_()

    def pages_of(self, group: int, block: int) -> torch.Tensor:
        """A view of the pages that the group's layers have in a block: [layers, planes, kv_heads, tokens, width]."""
        layers = 1 + max(page for own, page in self.config.layer_to_group.values() if own == group)
        return self._kv[group][:layers, block]

    def copy(self, group: int, source: int, target: int) -> None:
        self._kv[group][:, target] = self._kv[group][:, source]
        self._codes[:, :, target] = self._codes[:, :, source]
