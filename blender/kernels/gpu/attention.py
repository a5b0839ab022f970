"""Flash attention through block tables, masked by position. `t` is a `Tiling` throughout.

Sums of weights are kept as base-2 logarithms, `totals`, through which splits are merged and peaks are found.
"""

import triton.language as tl

from blender.kernels.gpu.launching import kernel
from blender.kernels.gpu.tiling import MOST_SPLITS
from blender.kernels.interface import KERNEL_BLOCK
from blender.specs import BLOCK_TOKENS, SCALE_BYTES

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_KERNEL_BLOCK = tl.constexpr(KERNEL_BLOCK)
_MOST_SPLITS = tl.constexpr(MOST_SPLITS)
_SCALE_BYTES = tl.constexpr(SCALE_BYTES)
# Finite, so that a line which has seen nothing yet does not subtract one infinity from another.
_LOWEST = tl.constexpr(-1e30)
# Only float32 heeds this: three tensor-core products that together keep its accuracy.
_PRECISION = tl.constexpr("tf32x3")


@kernel()
def _read(rows: tl.tensor, wanted: tl.tensor, start: tl.constexpr, span: tl.constexpr, t: tl.constexpr) -> tl.tensor:
    """[rows, span] from channel `start`, dequantised. Rows that are not wanted are 0. None wants them all."""
    channels = start + tl.arange(0, span)[None, :]
    if wanted is not None:
        x = tl.load(rows[:, None] + channels, wanted[:, None] & (channels < t.width), 0)
    elif start + span > t.width:
        x = tl.load(rows[:, None] + channels, channels < t.width, 0)
    else:
        x = tl.load(rows[:, None] + channels)
    if rows.dtype.element_ty == tl.int8:
        scales = (rows + t.width).to(tl.pointer_type(tl.float32))
        x = x.to(tl.float32) * (tl.load(scales) if wanted is None else tl.load(scales, wanted, 0.0))[:, None]
    return x


@kernel()
def _read_parts(rows: tl.tensor, wanted: tl.tensor, dtype: tl.constexpr, t: tl.constexpr) -> tl.tuple:
    front = _read(rows, wanted, 0, t.front, t).to(dtype)
    return front, _read(rows, wanted, t.front, t.back, t).to(dtype) if t.back else front


@kernel()
def _locate(pages: tl.tensor, offsets: tl.tensor, positions: tl.tensor, t: tl.constexpr) -> tl.tensor:
    """The rows of these positions, in the pages at these offsets."""
    stored: tl.constexpr = t.width + _SCALE_BYTES if pages.dtype.element_ty == tl.int8 else t.width
    return pages + offsets + positions * stored


@kernel()
def _score(queries: tl.tuple, keys: tl.tuple, t: tl.constexpr) -> tl.tensor:
    """[lines, keys], yet to be multiplied by `t.scale`, which then costs nothing: it fuses with a subtraction."""
    scores = tl.dot(queries[0], tl.trans(keys[0]), input_precision=_PRECISION)
    if t.back:
        scores = tl.dot(queries[1], tl.trans(keys[1]), scores, input_precision=_PRECISION)
    if t.cap > 0:
        scores = t.cap * (2 * tl.sigmoid(scores * (2 / t.cap)) - 1)
    return scores


@kernel("tables", "firsts", "lasts", "key_mask", "chosen", "table_stride", "most", "rows", "sequence_rows")
def attend(
    queries: tl.tensor,
    pages: tl.tensor,
    tables: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    key_mask: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    query_head: tl.tensor,
    query_row: tl.tensor,
    page_block: tl.tensor,
    page_plane: tl.tensor,
    page_head: tl.tensor,
    table_stride: tl.tensor,
    most: tl.tensor,
    rows: tl.tensor,
    sequence_rows: tl.tensor,
    t: tl.constexpr,
) -> None:
    """The grid is (sequences * tiles of lines * kv_heads, splits). Each `sequence_rows` rows share a table.

    Writes totals: [splits, rows, heads], and out: [rows, heads, value_width] or, if split, parts: [splits, *that].
    """
    # The last rows see the most keys, so they start first.
    program, split, splits = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    kv_head, line_tile = (program % t.kv_heads).to(tl.int64), program // t.kv_heads
    line_tiles = tl.cdiv(sequence_rows * t.group, t.lines)
    sequence = (line_tile // line_tiles).to(tl.int64)
    line = line_tile % line_tiles * t.lines + tl.arange(0, t.lines)
    real = line < sequence_rows * t.group
    row = sequence * sequence_rows + tl.minimum(line // t.group, sequence_rows - 1)
    head = kv_head * t.group + line % t.group
    dtype: tl.constexpr = queries.dtype.element_ty
    query = _read_parts(queries + head * query_head + row * query_row, None, dtype, t)
    first, last = tl.load(firsts + row).to(tl.int32), tl.load(lasts + row).to(tl.int32)
    lowest, highest = tl.min(first), tl.max(last)
    table, head_pages = tables + sequence * table_stride, pages + kv_head * page_head

    if chosen is None:
        start, stop = lowest // t.keys, highest // t.keys + 1
    else:
        start, stop = 0, tl.cdiv(most * _KERNEL_BLOCK, t.keys)
    share = tl.cdiv(stop - start, splits)
    start = tl.minimum(start + split * share, stop)
    stop = tl.minimum(start + share, stop)
    # Most tiles of keys are seen whole by every line. They go first, in a loop with no masks.
    maskless: tl.constexpr = key_mask is None and chosen is None
    whole_start = tl.maximum(tl.cdiv(tl.max(first), t.keys), start)
    whole = tl.maximum(tl.minimum((tl.min(last) + 1) // t.keys, stop) - whole_start, 0) if maskless else 0

    top = tl.full([t.lines], _LOWEST, tl.float32)
    total = tl.full([t.lines], 0, tl.float32)
    sums = tl.full([t.lines, t.value_span], 0, tl.float32)
    for masked in tl.static_range(0 if maskless else 1, 2):
        for index in range(start if masked else whole_start, stop - whole if masked else whole_start + whole):
            tile = tl.where(index < whole_start, index, index + whole) if masked else index
            positions = tile * t.keys + tl.arange(0, t.keys)
            if chosen is None:
                wanted = (lowest <= positions) & (positions <= highest)
                offsets = tl.load(table + tile * t.keys // _BLOCK) * page_block
                key_rows = _locate(head_pages, offsets, tile * t.keys % _BLOCK + tl.arange(0, t.keys), t)
            else:
                picks = positions // _KERNEL_BLOCK
                picked = tl.load(chosen + (sequence * t.kv_heads + kv_head) * most + picks, picks < most, -1)
                positions = picked.to(tl.int32) * _KERNEL_BLOCK + positions % _KERNEL_BLOCK
                wanted = (lowest <= positions) & (positions <= highest)
                offsets = tl.load(table + positions // _BLOCK, wanted, 0) * page_block
                key_rows = _locate(head_pages, offsets, positions % _BLOCK, t)
            if key_mask is not None:
                wanted &= tl.load(key_mask + positions, wanted, 1) == 0
            keys = _read_parts(key_rows, wanted if masked else None, dtype, t)
            scores = _score(query, keys, t)
            if masked:
                seen = wanted[None, :] & (first[:, None] <= positions[None, :]) & (positions[None, :] <= last[:, None])
                scores = tl.where(seen, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * t.scale)
            weights, fade = tl.exp2(scores * t.scale - new_top[:, None]), tl.exp2(top - new_top)
            if t.value_is_front:
                values = keys[0]
            else:
                values = _read(key_rows + page_plane, wanted if masked else None, 0, t.value_span, t).to(dtype)
            sums = tl.dot(weights.to(dtype), values, sums * fade[:, None], input_precision=_PRECISION)
            top, total = new_top, total * fade + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)
    sums *= (1 / total)[:, None]
    place = (split * rows + row) * (t.kv_heads * t.group) + head
    tl.store(totals + place, top + tl.log2(total), real)
    channels = tl.arange(0, t.value_span)[None, :]
    inside = real[:, None] & (channels < t.value_width)
    if splits == 1:
        tl.store(out + place[:, None] * t.value_width + channels, sums, inside)
    else:
        tl.store(parts + place[:, None] * t.value_width + channels, sums, inside)


@kernel("splits")
def merge(parts: tl.tensor, totals: tl.tensor, out: tl.tensor, splits: tl.tensor, t: tl.constexpr) -> None:
    """The grid is (rows * heads,). The merged totals replace those of the first split."""
    line, split, channels = tl.program_id(0), tl.arange(0, _MOST_SPLITS), tl.arange(0, t.value_span)
    place, inside = split * tl.num_programs(0) + line, channels < t.value_width
    logarithms = tl.load(totals + place, split < splits, float("-inf"))
    top = tl.max(logarithms)
    weights = tl.exp2(logarithms - top)
    total = tl.sum(weights)
    sums = tl.load(parts + place[:, None] * t.value_width + channels, (split < splits)[:, None] & inside, 0.0)
    tl.store(out + line * t.value_width + channels, tl.sum(sums * weights[:, None], 0) / total, inside)
    # Every warp must have read the first split's total before it is replaced.
    tl.debug_barrier()
    tl.store(totals + line, top + tl.log2(total))


@kernel("table", "firsts", "lasts", "key_mask", "peaks", "peak_head", "rows", "end")
def find_peaks(
    queries: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    key_mask: tl.tensor,
    totals: tl.tensor,
    peaks: tl.tensor,
    query_head: tl.tensor,
    query_row: tl.tensor,
    page_block: tl.tensor,
    page_head: tl.tensor,
    peak_head: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    t: tl.constexpr,
) -> None:
    """The grid is (tiles of keys, kv_heads). Each scores its keys again, now that the lines' totals are known."""
    start, kv_head = tl.program_id(0) * t.keys, tl.program_id(1).to(tl.int64)
    positions = start + tl.arange(0, t.keys)
    wanted = (tl.load(firsts) <= positions) & (positions < end)
    if key_mask is not None:
        wanted &= tl.load(key_mask + positions, wanted, 1) == 0
    dtype: tl.constexpr = queries.dtype.element_ty
    offset = tl.load(table + start // _BLOCK) * page_block + kv_head * page_head
    keys = _read_parts(_locate(pages, offset, positions % _BLOCK, t), wanted, dtype, t)
    highest = tl.full([t.lines, t.keys], float("-inf"), tl.float32)
    for line_start in range(0, rows * t.group, t.lines):
        # Lines past the end repeat the last row, which changes no maximum.
        line = line_start + tl.arange(0, t.lines)
        row, head = tl.minimum(line // t.group, rows - 1).to(tl.int64), kv_head * t.group + line % t.group
        query = _read_parts(queries + head * query_head + row * query_row, None, dtype, t)
        total = tl.load(totals + row * (t.kv_heads * t.group) + head)
        first, last = tl.load(firsts + row).to(tl.int32), tl.load(lasts + row).to(tl.int32)
        seen = (first[:, None] <= positions[None, :]) & (positions[None, :] <= last[:, None])
        highest = tl.where(seen, tl.maximum(highest, _score(query, keys, t) * t.scale - total[:, None]), highest)
    place = peaks + kv_head * peak_head + positions
    tl.store(place, tl.maximum(tl.load(place, wanted, 0.0), tl.exp2(tl.max(highest, 0))), wanted)
