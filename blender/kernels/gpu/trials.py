"""Small seeded calls in a model's own head shape, on which two sets of kernels should agree."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from blender.kernels.interface import (
    KERNEL_BLOCK,
    DecodeMetadata,
    Gate,
    Kernels,
    Norm,
    PrefillMetadata,
    Projection,
    Rotation,
    Scoring,
    Shift,
)
from blender.kernels.plain import slots_of
from blender.specs import BLOCK_TOKENS, CacheSpec, blocks_for
from storage.kv.int4 import pack
from storage.kv.quantization import decode, encode

Trial = Callable[[Kernels], list[Tensor]]


@dataclass(frozen=True)
class KernelTrials:
    """The default length is enough for the keys to be split."""

    device: torch.device
    dtype: torch.dtype
    spec: CacheSpec
    heads: int
    scoring: Scoring
    rows: int = 19
    tokens: int = 300

    def all(self) -> Iterator[tuple[str, Trial]]:
        yield "normalize", self.normalize
        yield "linear", partial(self.linear, None)
        yield "linear with silu", partial(self.linear, "silu")
        yield "linear with gelu", partial(self.linear, "gelu")
        for name, stored in (("floats", self.dtype), ("int8", torch.int8)):
            yield f"place into {name}", partial(self.store_kv, stored)
            yield f"attend over {name}", partial(self.attend, stored)
            yield f"probe over {name}", partial(self.probe, stored)
            yield f"step over {name}", partial(self.step, stored)

    def normalize(self, kernels: Kernels) -> list[Tensor]:
        x = self._normal(self.rows, self.heads + 1, self.spec.width).to(self.dtype)
        kernels.normalize(Norm(self._normal(self.spec.width), 1e-5), x.transpose(0, 1)[1:])
        return [x]

    def linear(self, gate: Gate | None, kernels: Kernels) -> list[Tensor]:
        inputs, outputs = 96, 80
        weight = self._normal(outputs * (2 if gate else 1), inputs) / inputs**0.5
        norm = Norm(self._normal(inputs).to(self.dtype), 1e-5)
        layer = kernels.linear(Projection(weight, self._normal(len(weight)), norm, gate))
        x, onto = self._normal(self.rows, inputs).to(self.dtype), self._normal(self.rows, outputs).to(self.dtype)
        layer(x, onto=onto)
        return [layer(x), onto]

    def store_kv(self, stored: torch.dtype, kernels: Kernels) -> list[Tensor]:
        """int8 and int4 tokens, shifted and rotated; fresh ones, rotated in part; and fresh ones as they are."""
        planes, heads, width = self.spec.planes, self.spec.kv_heads, self.spec.width
        fresh = self._normal(self.rows, planes, heads, width).permute(1, 2, 0, 3)
        slots = self._shuffled(2 * BLOCK_TOKENS * blocks_for(4 * self.rows))
        pages = encode(fresh.new_zeros(len(slots) // BLOCK_TOKENS, planes, heads, BLOCK_TOKENS, width), stored)
        slots, positions = slots[: 4 * self.rows].view(4, -1), self._shuffled(self.tokens)[: self.rows]
        terms = torch.stack([positions % 3, positions % 5], dim=1)
        shift = Shift(self._normal(planes, heads, 5, width), terms, self._normal(self.rows, 2) / 2)
        whole, part = self._rotation(0, width // 2), self._rotation(width // 2, width // 8)
        kernels.store_kv(encode(fresh, torch.int8), pages, slots[0], (whole, positions), shift)
        kernels.store_kv(fresh.to(self.dtype), pages, slots[1], (part, positions))
        kernels.store_kv(fresh.to(self.dtype), pages, slots[2])
        channels = self._normal(planes, heads, 2, width) / 8 + torch.tensor([[1], [0]], device=fresh.device)
        kernels.store_kv(pack(fresh, channels), pages, slots[3], (part, positions), shift, channels)
        return [decode(pages)]

    def attend(self, stored: torch.dtype, kernels: Kernels) -> list[Tensor]:
        """Scattered rows, and then some that end too soon for their keys to be split."""
        last = self._shuffled(self.tokens)[: self.rows].sort().values
        results = []
        for ends in (last, last[:3] % BLOCK_TOKENS):
            ends = ends.sort().values
            first, end = self._first(ends), int(ends[-1]) + 1
            pages, table = self._pages(stored, int(first[0]), end)
            results.append(
                kernels.attend(self._queries(len(ends)), pages, PrefillMetadata(table, first, ends, end), self.scoring)
            )
        return results

    def probe(self, stored: torch.dtype, kernels: Kernels) -> list[Tensor]:
        last = torch.arange(self.tokens - self.rows, self.tokens, device=self.device)
        first, key_mask = self._first(last), self._normal(self.tokens) > 0
        key_mask[last] = False
        pages, table = self._pages(stored, int(first[0]), self.tokens, key_mask)
        metadata = PrefillMetadata(table, first, last, self.tokens, key_mask)
        peaks = torch.zeros(self.spec.kv_heads, self.tokens, device=self.device)
        return [kernels.attend(self._queries(self.rows), pages, metadata, self.scoring, peaks), peaks]

    def step(self, stored: torch.dtype, kernels: Kernels) -> list[Tensor]:
        """Two sequences, seen whole and then through their last kernel block and two or three others."""
        pages, table = self._pages(stored, 0, blocks_for(self.tokens) * BLOCK_TOKENS)
        tables, queries = torch.stack([table, table.flip(0)]), self._queries(2)
        last = torch.tensor([self.tokens - 1, BLOCK_TOKENS + KERNEL_BLOCK], device=self.device)
        dense = kernels.step(queries, pages, DecodeMetadata(tables, self._first(last), last, self.tokens), self.scoring)
        chosen = torch.tensor([[0, 2, 7, (self.tokens - 1) // KERNEL_BLOCK], [0, 1, 5, -1]], device=self.device)
        chosen = chosen[:, None].repeat(1, self.spec.kv_heads, 1)
        chosen[:, 1::2, 1] += 2
        metadata = DecodeMetadata(tables, torch.zeros_like(last), last, self.tokens)
        return [dense, kernels.step(queries, pages, metadata, self.scoring, chosen)]

    def _normal(self, *shape: int) -> Tensor:
        """The same for the same shape, so that each set of kernels gets its own copy of one input."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(self.device)

    def _shuffled(self, count: int) -> Tensor:
        return self._normal(count).argsort()

    def _queries(self, rows: int) -> Tensor:
        """Sized to give scores of about 2: far from uniform weights, and yet not all on one key."""
        size = 2 / (self.scoring.scale * math.sqrt(self.spec.width))
        return (self._normal(rows, self.heads, self.spec.width) * size).to(self.dtype).transpose(0, 1)

    def _rotation(self, start: int, half: int) -> Rotation:
        angles = self._normal(self.tokens, half)
        return Rotation(angles.cos(), angles.sin(), start)

    def _first(self, last: Tensor) -> Tensor:
        """A window is narrowed until it cuts these few tokens."""
        window = min(self.spec.sliding_window, self.tokens // 2) if self.spec.sliding_window else self.tokens
        return (last + 1 - window).clamp(min=0)

    def _pages(
        self, stored: torch.dtype, start: int, end: int, key_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Pages and their table. Slots outside of these positions, and masked ones, hold NaN."""
        spec, table = self.spec, self._shuffled(blocks_for(end) + 1)[1:]
        positions = torch.arange(start, end, device=self.device)
        slots = slots_of(table, positions if key_mask is None else positions[~key_mask[start:]])
        rows = torch.full(((len(table) + 1) * BLOCK_TOKENS, spec.planes, spec.kv_heads, spec.width), torch.nan)
        rows = rows.to(self.device).index_copy_(0, slots, self._normal(len(slots), *rows.shape[1:]))
        return encode(rows.unflatten(0, (-1, BLOCK_TOKENS)).permute(0, 2, 3, 1, 4).contiguous(), stored), table
