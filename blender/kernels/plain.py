"""Kernels in plain torch: the reference for the others, and the fallback on any hardware."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from blender.kernels import plain_recurrence
from blender.kernels.blocks import Matrix, widen
from blender.kernels.interface import (
    KERNEL_BLOCK,
    BlockSearch,
    DecodeMetadata,
    DeltaInputs,
    DeltaRule,
    Embedding,
    Gate,
    GroupedLinear,
    Layout,
    Linear,
    Norm,
    PrefillMetadata,
    Projection,
    Rotation,
    Runs,
    Scoring,
    Shift,
)
from blender.specs import BLOCK_TOKENS
from storage.kv.int4 import unpack
from storage.kv.quantization import decode, encode

_TILE_ROWS = 128


def gated(stacked: Tensor, kind: Gate | None) -> Tensor:
    if kind is None:
        return stacked
    gate, up = stacked.chunk(2, dim=-1)
    return (functional.silu(gate) if kind == "silu" else functional.gelu(gate, approximate="tanh")) * up


class PlainLinear:
    def __init__(self, projection: Projection, device: torch.device, dtype: torch.dtype) -> None:
        norm = projection.norm
        self.weight = widen(projection.weight).to(device, dtype)
        self.bias = None if projection.bias is None else projection.bias.to(device, dtype)
        self.norm = norm and Norm(norm.weight.to(device), norm.epsilon)
        self.gate = projection.gate

    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        y = gated(functional.linear(self.norm(x) if self.norm else x, self.weight, self.bias), self.gate)
        return y if onto is None else onto.add_(y)


class PlainGroupedLinear:
    """One product for all experts. On a GPU that has a kernel for it, the host waits for nothing."""

    def __init__(self, projections: Sequence[Projection], device: torch.device, dtype: torch.dtype) -> None:
        self._weights = torch.stack([widen(projection.weight).to(device, dtype) for projection in projections]).mT
        self._gate = projections[0].gate

    def __call__(self, x: Tensor, ends: Tensor, *, int8: bool = False) -> Tensor:
        return gated(torch._grouped_mm(x, self._weights, ends), self._gate)


def slots_of(tables: Tensor, positions: Tensor) -> Tensor:
    """tables: [..., blocks]; positions: [..., tokens] -> [..., tokens]."""
    return tables.gather(-1, positions // BLOCK_TOKENS) * BLOCK_TOKENS + positions % BLOCK_TOKENS


def in_key_order(pages: Tensor, metadata: PrefillMetadata) -> tuple[Tensor, PrefillMetadata]:
    """For kernels that read whole blocks. If the metadata has `keys`, they get a copy of those, one after another."""
    if metadata.keys is None:
        return pages, metadata
    keys = functional.pad(metadata.keys, (0, -len(metadata.keys) % BLOCK_TOKENS))
    by_head = pages.permute(1, 2, 0, 3, 4)
    rows = by_head[:, :, metadata.table[keys // BLOCK_TOKENS], keys % BLOCK_TOKENS].contiguous()
    copy = rows.unflatten(2, (-1, BLOCK_TOKENS)).permute(2, 0, 1, 3, 4)
    return copy, replace(metadata, table=torch.arange(len(copy), device=pages.device), keys=None)


class PlainKernels:
    name = "torch"
    has_int8 = False
    layout: Layout = "block-major"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activations = dtype

    def linear(self, projection: Projection, *, int8: bool = False) -> Linear:
        return PlainLinear(projection, self.device, self.dtype)

    def grouped_linear(self, projections: Sequence[Projection], *, int8: bool = False) -> GroupedLinear:
        return PlainGroupedLinear(projections, self.device, self.dtype)

    def embedding(self, weight: Matrix) -> Embedding:
        return widen(weight).to(self.device, None if isinstance(weight, Tensor) else self.dtype, copy=True)

    def normalize(self, norm: Norm, x: Tensor) -> None:
        x.copy_(norm(x))

    def store_kv(
        self,
        source: Tensor,
        target: Tensor,
        slots: Tensor,
        rope: tuple[Rotation, Tensor] | None = None,
        shift: Shift | None = None,
        channels: Tensor | None = None,
    ) -> None:
        rows = decode(source).to(torch.float32, copy=True) if channels is None else unpack(source, channels)
        if shift:
            for indices, weights in zip(shift.indices.T, shift.weights.T, strict=True):
                rows.addcmul_(shift.table[:, :, indices], weights[:, None])
        if rope:
            rotation, positions = rope
            cos, sin = rotation.cos[positions], rotation.sin[positions]
            rotated = rows[0, ..., rotation.start : rotation.start + 2 * cos.shape[1]]
            a, b = rotated.chunk(2, dim=-1)
            rotated.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))
        size = target.shape[3]
        target[slots // size, :, :, slots % size] = encode(rows, target.dtype).permute(2, 0, 1, 3)

    def _gather(self, pages: Tensor, table: Tensor, end: int) -> Tensor:
        """[planes, kv_heads, end, width]."""
        blocks = pages.permute(1, 2, 0, 3, 4).index_select(2, table[: -(-end // BLOCK_TOKENS)])
        return decode(blocks.flatten(2, 3)[:, :, :end]).to(self.dtype)

    def attend(
        self, queries: Tensor, pages: Tensor, metadata: PrefillMetadata, scoring: Scoring, peaks: Tensor | None = None
    ) -> Tensor:
        pages, metadata = in_key_order(pages, metadata)
        kv, out = self._gather(pages, metadata.table, metadata.end), []
        if metadata.key_mask is not None:
            kv.masked_fill_(metadata.key_mask[:, None], 0)
        for top in range(0, queries.shape[1], _TILE_ROWS):
            tile = slice(top, top + _TILE_ROWS)
            first, last = metadata.first[tile, None], metadata.last[tile, None]
            seen = slice(int(first[0]), int(last[-1]) + 1)
            positions = torch.arange(seen.start, seen.stop, device=self.device)
            mask = (first <= positions) & (positions <= last)
            if metadata.key_mask is not None:
                mask &= ~metadata.key_mask[seen]
            out.append(
                _attend(
                    queries[:, tile], kv[:, :, seen], mask[None], scoring, None if peaks is None else peaks[:, seen]
                )
            )
        return torch.cat(out)

    def step(
        self, queries: Tensor, pages: Tensor, metadata: DecodeMetadata, scoring: Scoring, chosen: Tensor | None = None
    ) -> Tensor:
        out = []
        for row, (first, last) in enumerate(zip(metadata.first.tolist(), metadata.last.tolist(), strict=True)):
            table, mask = metadata.tables[row], None
            if chosen is None:
                skipped, first = divmod(first, BLOCK_TOKENS)
                kv = self._gather(pages, table[skipped:], last + 1 - skipped * BLOCK_TOKENS)[:, :, first:]
            else:
                positions = (
                    chosen[row, :, :, None] * KERNEL_BLOCK + torch.arange(KERNEL_BLOCK, device=self.device)
                ).flatten(1)
                mask = ((first <= positions) & (positions <= last))[:, None]
                positions, heads = positions.clamp(first, last), torch.arange(len(positions), device=self.device)
                rows = pages[table[positions // BLOCK_TOKENS], :, heads[:, None], positions % BLOCK_TOKENS]
                kv = decode(rows.permute(2, 0, 1, 3)).to(self.dtype)
            out.append(_attend(queries[:, row, None], kv, mask, scoring, None))
        return torch.cat(out)

    def recur(self, rule: DeltaRule, inputs: DeltaInputs, states: Tensor, first_head: int, runs: Runs) -> Tensor:
        return plain_recurrence.recur(rule, inputs, states, first_head, runs)

    def hash_keys(self, pages: Tensor, slots: Tensor, matrix: Tensor, codes: Tensor) -> None:
        keys = decode(pages[slots // BLOCK_TOKENS, 0, :, slots % BLOCK_TOKENS])
        codes[:, slots] = _hash(keys.float(), matrix).transpose(0, 1)

    def choose(
        self, queries: Tensor, matrix: Tensor, codes: Tensor, metadata: DecodeMetadata, search: BlockSearch
    ) -> Tensor:
        wanted = _hash(queries.float().unflatten(0, (len(codes), -1)).mean(1), matrix)
        blocks = torch.arange(-(-metadata.end // KERNEL_BLOCK), device=self.device)
        positions = torch.arange(len(blocks) * KERNEL_BLOCK, device=self.device).minimum(metadata.last[:, None])
        distances = _count_bits(codes[:, slots_of(metadata.tables, positions)] ^ wanted[:, :, None])
        distances = distances.unflatten(2, (-1, KERNEL_BLOCK)).transpose(0, 1)
        scores = distances.amin(3) if search.reduction == "min" else distances.sum(3)
        last = metadata.last[:, None, None] // KERNEL_BLOCK
        scores.masked_fill_((blocks < search.first_blocks) | (blocks > last - search.last_blocks), -1)
        best = scores.masked_fill_(blocks > last, 1 << 30).argsort(dim=2, stable=True)[:, :, : search.most]
        unwanted = blocks[: search.most] >= search.counts[:, None, None]
        return torch.masked_fill(best.masked_fill(unwanted, 1 << 30).sort(2).values, unwanted, -1)


def _attend(queries: Tensor, kv: Tensor, mask: Tensor | None, scoring: Scoring, peaks: Tensor | None) -> Tensor:
    """kv: [planes, kv_heads, tokens, width]. mask: [1 or kv_heads, rows, tokens], true for what a row sees."""
    (heads, rows, width), keys, values = queries.shape, kv[0], kv[-1, ..., : scoring.value_width]
    # The heads of a group go in as further rows, so that K and V are not repeated.
    grouped = queries.reshape(len(keys), -1, width)
    mask = None if mask is None else mask.repeat(1, heads // len(keys), 1)
    if peaks is None and not (scoring.cap or scoring.sinks):
        given = None if mask is None else mask[None]
        attended = functional.scaled_dot_product_attention(
            grouped[None], keys[None], values[None], given, scale=scoring.scale
        )
    else:
        scores = grouped.float() @ keys.float().mT * scoring.scale
        if scoring.cap:
            scores = scoring.cap * (scores / scoring.cap).tanh()
        weights = (scores if mask is None else scores.masked_fill_(~mask, -torch.inf)).softmax(-1)
        if scoring.sink_scores is not None:
            sinks = scoring.sink_scores.to(scores.device).repeat_interleave(rows).view(len(keys), -1, 1)
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
        attended = weights.to(values.dtype) @ values
        if peaks is not None:
            peaks.copy_(peaks.maximum(weights.amax(1)))
    return attended.reshape(heads, rows, -1).transpose(0, 1).flatten(1)


def _hash(vectors: Tensor, matrix: Tensor) -> Tensor:
    bits = (vectors @ matrix > 0).unflatten(-1, (-1, 8))
    return torch.sum(bits * (1 << torch.arange(8, device=bits.device)).to(torch.uint8), -1, dtype=torch.uint8)


def _count_bits(codes: Tensor) -> Tensor:
    """[..., bytes] -> [...]."""
    pairs = codes - ((codes >> 1) & 0x55)
    nibbles = (pairs & 0x33) + ((pairs >> 2) & 0x33)
    return ((nibbles + (nibbles >> 4)) & 0x0F).sum(-1, dtype=torch.int32)
