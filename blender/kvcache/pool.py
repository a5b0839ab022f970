"""The blocks that all sequences' KV lives in.

Layers with the same cache spec form groups, and a block holds a page for each layer of a group. All blocks have one
size, so a sliding group can give its early ones back to any other while a full group keeps its own. Recurrent
layers' states take blocks too, with as many heads in each as fit.
"""

import heapq
import math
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
from blender.specs import BLOCK_TOKENS, ITEM_BYTES, MOST_STATES, CacheSpec, blocks_for

_SPARE_BLOCKS = 3  # per group: the probe's own tokens, and a shared block with its copy
_PADDING = 1.05  # so much is spent on having fewer groups


@dataclass(frozen=True)
class Codes:
    """Which layers keep sparse decoding's codes beside their KV, and how large one is."""

    layers: Collection[int] = ()
    bytes: int = 0


def _block_size(counts: Mapping[CacheSpec, int], dtype: str) -> int:
    """The most bytes for a block that leave next to no room unused. `counts` says how many layers have each spec."""
    pages = [(spec.page_bytes(dtype), layers) for spec, layers in counts.items()]
    page_sizes = {page for page, _ in pages}

    def total_bytes(size: int) -> int:
        """Of a block for each group, if blocks have this size."""
        groups = sum(math.ceil(layers / (size // page)) for page, layers in pages)
        return groups * size

    multiples = {page * depth for page, layers in pages for depth in range(1, layers + 1)}
    totals = {size: total_bytes(size) for size in multiples if size >= max(page_sizes)}
    padding = _PADDING if len(page_sizes) > 1 else 1
    allowed = padding * min(totals.values())
    return max(size for size, total in totals.items() if total <= allowed)


class KVCacheConfig:
    """How large a model's blocks are, and where in them each layer's KV, state and codes lie."""

    def __init__(
        self, model: Model, dtype: torch.dtype | None = None, codes: Codes = Codes(), layout: Layout | None = None
    ) -> None:
        self.model = model
        self.codes = codes
        self.dtype = dtype or model.kernels.dtype
        specs, name = model.geometry.specs, dtype_name(self.dtype)
        with_kv = [spec for spec in specs if spec.has_kv]
        counts = Counter(sorted(with_kv, key=lambda spec: spec.sliding_window or 0))
        recurrent = [spec for spec in specs if spec.is_recurrent]

        # In any other layout, pages of two shapes would put a block's bytes in different places.
        is_uniform = len({replace(spec, sliding_window=None) for spec in [*counts, *recurrent]}) == 1
        self.layout: Layout = (layout or model.kernels.layout) if is_uniform else "block-major"

        self.state_width = max((spec.width for spec in recurrent), default=0)
        head_bytes = self.state_width * ITEM_BYTES["float32"]
        self.kv_bytes = max(_block_size(counts, name), head_bytes)
        """Of a block, without its codes."""
        self.states_a_block = self.kv_bytes // head_bytes if recurrent else 0
        """How many recurrent heads' states fit in a block."""
        heads = [spec.kv_heads if spec.is_recurrent else 0 for spec in specs]
        self.first_heads = list(accumulate(heads[:-1], initial=0))
        """For each layer, how many recurrent heads the layers before it have."""
        self.state_blocks = math.ceil(sum(heads) / self.states_a_block) if recurrent else 0
        """How many blocks hold one state of all recurrent layers."""

        self.depths = {spec: self.kv_bytes // spec.page_bytes(name) for spec in counts}
        """How many layers with each spec fit in a block, and so form a group."""
        self.groups: list[CacheSpec] = []
        places = {}
        for spec, depth in self.depths.items():
            layers = [layer for layer, layer_spec in enumerate(specs) if layer_spec == spec]
            for number, layer in enumerate(layers):
                page = number % depth
                if page == 0:
                    self.groups.append(spec)
                places[layer] = (len(self.groups) - 1, page)
        self.layer_to_group = {layer: places[model.geometry.owner(layer)] for layer in model.geometry.attending}
        """Each attention layer's group, and its page in that group's blocks."""

        self.coded_pages = sorted({self.layer_to_group[layer][1] for layer in codes.layers})
        self.coded_heads = max((specs[layer].kv_heads for layer in codes.layers), default=0)
        self.block_bytes = self.kv_bytes + len(self.coded_pages) * self.coded_heads * BLOCK_TOKENS * codes.bytes

    def blocks_to_hold(self, tokens: int) -> int:
        """The most blocks that a sequence of so many tokens needs at any time."""
        return len(self.groups) * (blocks_for(tokens) + _SPARE_BLOCKS) + MOST_STATES * self.state_blocks


class Pool:
    """Use it from one thread. On a CPU a block takes memory only once it has been used, and the lowest go first.

    It counts the references to each block, those of sequences and those of the prefix cache apart.
    """

    def __init__(self, config: KVCacheConfig, blocks: int) -> None:
        self.config = config
        self.blocks = blocks
        self.device = config.model.kernels.device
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
        self.in_sequences = np.zeros(blocks, dtype=np.int64)
        self.in_cache = np.zeros(blocks, dtype=np.int64)
        self._free = list(range(blocks))  # a heap
        self.evict_cached: Callable[[int], None] = lambda _: None
        """The prefix cache sets it. It frees so many blocks, or none if it cannot."""
        self.interruptions: list[Callable[[], None]] = []
        """Each ends some paused work that nobody waits for, which releases that work's blocks."""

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
        """Blocks for a sequence, with one reference each. It raises PoolFullError if too few can be freed."""
        if self.free < count:
            self._reclaim(count)
        if self.free < count:
            raise PoolFullError
        blocks = np.array([heapq.heappop(self._free) for _ in range(count)], dtype=np.int64)
        self.share(blocks)
        return blocks

    def _reclaim(self, wanted: int) -> None:
        """Tries to have so many blocks free. The prefix cache gives way first, and then paused work."""
        self.evict_cached(wanted - self.free)
        for interrupt in self.interruptions:
            if self.free < wanted:
                interrupt()
            if self.free < wanted:  # cached blocks that the work shared can be evicted now
                self.evict_cached(wanted - self.free)

    def share(self, blocks: np.ndarray, *, cached: bool = False) -> None:
        """Adds a reference to each block: the prefix cache's if `cached`, or else a sequence's."""
        counts = self.in_cache if cached else self.in_sequences
        counts[blocks] += 1

    def release(self, blocks: np.ndarray, *, cached: bool = False) -> None:
        """Undoes `share`. A block is free once it has no reference."""
        counts = self.in_cache if cached else self.in_sequences
        counts[blocks] -= 1
        for block in blocks[self.references(blocks) == 0].tolist():
            heapq.heappush(self._free, block)

    def fault_in(self, blocks: int) -> None:
        """Makes the first so many take their memory now. None may be in use."""
        self._kv[0][:, :blocks].zero_()

    def pages_of(self, group: int, block: int) -> torch.Tensor:
        """A view of the pages that the group's layers have in a block: [layers, planes, kv_heads, tokens, width]."""
        layers = 1 + max(page for its_group, page in self.config.layer_to_group.values() if its_group == group)
        return self._kv[group][:layers, block]

    def copy(self, group: int, source: int, target: int) -> None:
        self._kv[group][:, target] = self._kv[group][:, source]
        self._codes[:, :, target] = self._codes[:, :, source]
