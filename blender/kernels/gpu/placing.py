"""Dequantises, shifts, rotates and scatters tokens in one pass over them."""

import math
from dataclasses import dataclass
from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from blender.kernels.gpu.launching import kernel, launch, padded, tiles_for
from blender.kernels.interface import Rotation, Shift
from storage.kv.int4 import LEVELS
from storage.kv.quantization import INT4, plain_width

_TILE = 4096


@dataclass(frozen=True)
class _Cut:
    """A row as the two halves that rotate into each other, and the rest. A span is a length padded for a tile."""

    width: int
    start: int
    half: int
    span: int
    half_span: int
    tokens: int


@cache
def _cut(width: int, start: int, half: int) -> _Cut:
    return _Cut(width, start, half, padded(width), padded(half), min(32, max(1, _TILE // padded(width))))


@cache
def _levels(device: torch.device) -> Tensor:
    return LEVELS.to(device)


def store_kv(
    source: Tensor,
    target: Tensor,
    slots: Tensor,
    rope: tuple[Rotation, Tensor] | None,
    shift: Shift | None,
    channels: Tensor | None,
) -> None:
    (planes, heads, tokens, _), width = source.shape, plain_width(target)
    cut = _cut(width, rope[0].start, rope[0].cos.shape[1]) if rope else _cut(width, 0, width // 2)
    rotary = (rope[0].cos.contiguous(), rope[0].sin.contiguous(), rope[1].contiguous()) if rope else (None,) * 3
    shifting = [part.contiguous() for part in (shift.table, shift.indices, shift.weights)] if shift else [None] * 3
    launch(
        _place,
        (tiles_for(tokens, cut.tokens) * heads, planes),
        source,
        target,
        slots.contiguous(),
        *rotary,
        *shifting,
        channels,
        None if channels is None else _levels(source.device),
        shift.table.shape[2] if shift else 0,
        heads,
        tokens,
        target.shape[3],
        *source.stride()[:3],
        *target.stride()[:4],
        _alignment(source),
        _alignment(target),
        cut,
        shift.indices.shape[1] if shift else 0,
    )


def _alignment(rows: Tensor) -> int:
    """In bytes, of each row. Triton itself knows only 16 or none, and quantised rows are aligned to their scale."""
    if rows.dtype in (torch.int8, INT4):
        return 4
    return math.gcd(16, rows.data_ptr(), math.gcd(rows.shape[-1], *rows.stride()[:-1]) * rows.element_size())


@kernel()
def _unpack(
    rows: tl.tensor, levels: tl.tensor, channels: tl.tensor, inside: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """A channel is the sum of its group's 16 levels, with the signs of its row of the Hadamard matrix."""
    groups, x = rows[:, None] + channels // 16 * 8, tl.where(inside, 0.0, 0.0)
    for number in tl.static_range(16):
        codes = tl.load(groups + number % 8, inside, 0).to(tl.int32) >> (number // 8 * 4) & 15
        parity = channels & number
        parity ^= parity >> 2
        x += tl.load(levels + (codes ^ ((parity ^ (parity >> 1)) & 1) * 8))
    return x * tl.load((rows + (width + 15) // 16 * 8).to(tl.pointer_type(tl.float32)))[:, None] / 4


@kernel()
def _read(
    rows: tl.tensor,
    spreads: tl.tensor,
    levels: tl.tensor,
    shifts: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    width: tl.constexpr,
    terms: tl.constexpr,
) -> tl.tensor:
    if rows.dtype.element_ty == tl.uint8:
        own = spreads + tl.where(inside, channels, 0)
        x = _unpack(rows, levels, channels, inside, width) * tl.load(own, inside, 0.0) + tl.load(
            own + width, inside, 0.0
        )
    else:
        x = tl.load(rows[:, None] + channels, inside, 0).to(tl.float32)
    if rows.dtype.element_ty == tl.int8:
        x *= tl.load((rows + width).to(tl.pointer_type(tl.float32)))[:, None]
    for term in tl.static_range(terms):
        vectors = shifts + tl.load(indices + term) * width
        x += tl.load(vectors[:, None] + channels, inside, 0.0) * tl.load(weights + term)[:, None]
    return x


@kernel()
def _write(pointers: tl.tensor, x: tl.tensor, scales: tl.tensor, inside: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.int8:
        # Floats near 1.5 * 2^23 are whole, so this rounds to even as torch does. The interpreter has no `rint`.
        x = (x / scales[:, None] + 12582912.0) - 12582912.0
    elif pointers.dtype.element_ty == tl.float16:
        x = tl.clamp(x, -65504.0, 65504.0, tl.PropagateNan.ALL)
    tl.store(pointers, x, inside)


@kernel(
    *("source", "target", "slots", "positions", "indices", "weights", "vectors", "heads", "tokens", "size"),
    *("source_plane", "source_head", "source_token", "target_block", "target_plane", "target_head", "target_token"),
)
def _place(
    source: tl.tensor,
    target: tl.tensor,
    slots: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    positions: tl.tensor,
    shifts: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    spreads: tl.tensor,
    levels: tl.tensor,
    vectors: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    size: tl.tensor,
    source_plane: tl.tensor,
    source_head: tl.tensor,
    source_token: tl.tensor,
    target_block: tl.tensor,
    target_plane: tl.tensor,
    target_head: tl.tensor,
    target_token: tl.tensor,
    source_alignment: tl.constexpr,
    target_alignment: tl.constexpr,
    cut: tl.constexpr,
    terms: tl.constexpr,
) -> None:
    head, plane = (tl.program_id(0) % heads).to(tl.int64), tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) // heads * cut.tokens + tl.arange(0, cut.tokens)
    real = token < tokens
    token = tl.minimum(token, tokens - 1).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int32)
    reading = source + plane * source_plane + head * source_head + token * source_token
    writing = target + plane * target_plane + head * target_head
    writing += (slot // size).to(tl.int64) * target_block + (slot % size).to(tl.int64) * target_token
    reading, writing = tl.multiple_of(reading, source_alignment), tl.multiple_of(writing, target_alignment)
    if spreads is not None:
        spreads += (plane * heads + head) * 2 * cut.width
    if shifts is not None:
        shifts += (plane * heads + head) * vectors * cut.width
        indices += token * terms
        weights += token * terms

    pairs = tl.arange(0, cut.half_span)[None, :]
    paired = real[:, None] & (pairs < cut.half)
    a = _read(reading, spreads, levels, shifts, indices, weights, cut.start + pairs, paired, cut.width, terms)
    b = _read(
        reading, spreads, levels, shifts, indices, weights, cut.start + cut.half + pairs, paired, cut.width, terms
    )
    if positions is not None:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if plane == 0:
            angles = tl.load(positions + token)[:, None] * cut.half + pairs
            cos, sin = tl.load(cosines + angles, paired, 0.0), tl.load(sines + angles, paired, 0.0)
            a, b = a * cos - b * sin, b * cos + a * sin
    largest = tl.max(tl.maximum(tl.abs(a), tl.abs(b)), 1)
    if 2 * cut.half < cut.width:
        channels = tl.arange(0, cut.span)[None, :]
        unpaired = (channels < cut.start) | (channels >= cut.start + 2 * cut.half)
        unpaired = real[:, None] & (channels < cut.width) & unpaired
        rest = _read(reading, spreads, levels, shifts, indices, weights, channels, unpaired, cut.width, terms)
        largest = tl.maximum(largest, tl.max(tl.abs(rest), 1))

    scales = tl.maximum(largest / 127, 1e-20)
    _write(writing[:, None] + cut.start + pairs, a, scales, paired)
    _write(writing[:, None] + cut.start + cut.half + pairs, b, scales, paired)
    if 2 * cut.half < cut.width:
        _write(writing[:, None] + channels, rest, scales, unpaired)
    if target.dtype.element_ty == tl.int8:
        tl.store((writing + cut.width).to(tl.pointer_type(tl.float32)), scales, real)
