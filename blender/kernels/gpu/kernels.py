"""The kernels for a CUDA device. The Triton ones only queue work, and never wait for the device."""

import torch
from torch import Tensor

from blender.kernels.gpu import attention, linear, placing
from blender.kernels.gpu.launching import launch, tiles_for
from blender.kernels.gpu.tiling import Hardware, Tiling, tiling_for
from blender.kernels.interface import (
    KERNEL_BLOCK,
    DecodeMetadata,
    Layout,
    Linear,
    Norm,
    PrefillMetadata,
    Projection,
    Rotation,
    Scoring,
    Shift,
)
from blender.kernels.plain import PlainKernels, in_key_order


class TritonKernels(PlainKernels):
    name = "triton"
    layout: Layout = "layer-major"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._hardware = Hardware.of(device)

    def linear(self, projection: Projection, *, int8: bool = False) -> Linear:
        return linear.TritonLinear(projection, self.device, self.dtype)

    def normalize(self, norm: Norm, x: Tensor) -> None:
        linear.normalize(norm, x, x, x.shape[0], x.stride()[:2])

    def store_kv(
        self,
        source: Tensor,
        target: Tensor,
        slots: Tensor,
        rope: tuple[Rotation, Tensor] | None = None,
        shift: Shift | None = None,
        channels: Tensor | None = None,
    ) -> None:
        placing.store_kv(source, target, slots, rope, shift, channels)

    def attend(
        self, queries: Tensor, pages: Tensor, metadata: PrefillMetadata, scoring: Scoring, peaks: Tensor | None = None
    ) -> Tensor:
        pages, metadata = in_key_order(pages, metadata)
        tiling = self._tiling(queries, pages, scoring, step=False)
        seen = (metadata.table.contiguous(), metadata.first.contiguous(), metadata.last.contiguous())
        key_mask = None if metadata.key_mask is None else metadata.key_mask.contiguous()
        out, totals = self._attend(queries, pages, seen, metadata.end, tiling, key_mask=key_mask)
        if peaks is not None:
            grid = (tiles_for(metadata.end, tiling.keys), tiling.kv_heads)
            tensors = (queries, pages, *seen, key_mask, totals, peaks)
            strides = (*queries.stride()[:2], pages.stride(0), pages.stride(2), peaks.stride(0))
            sizes = (queries.shape[1], metadata.end)
            launch(attention.find_peaks, grid, *tensors, *strides, *sizes, tiling, num_warps=tiling.warps, num_stages=1)
        return out

    def step(
        self, queries: Tensor, pages: Tensor, metadata: DecodeMetadata, scoring: Scoring, chosen: Tensor | None = None
    ) -> Tensor:
        tiling = self._tiling(queries, pages, scoring, step=True)
        seen = (metadata.tables.contiguous(), metadata.first.contiguous(), metadata.last.contiguous())
        if chosen is None:
            return self._attend(queries, pages, seen, metadata.end, tiling)[0]
        return self._attend(queries, pages, seen, chosen.shape[2] * KERNEL_BLOCK, tiling, chosen=chosen.contiguous())[0]

    def _tiling(self, queries: Tensor, pages: Tensor, scoring: Scoring, *, step: bool) -> Tiling:
        (heads, _, width), (_, planes, kv_heads, _, _) = queries.shape, pages.shape
        return tiling_for(self._hardware, heads, planes, kv_heads, width, queries.element_size(), scoring, step)

    def _attend(
        self,
        queries: Tensor,
        pages: Tensor,
        seen: tuple[Tensor, Tensor, Tensor],
        keys: int,
        tiling: Tiling,
        *,
        key_mask: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The attended rows and their totals. `seen` is one table or one for each row, and then first and last."""
        (heads, rows, _), tables = queries.shape, seen[0]
        sequences, sequence_rows = (1, rows) if tables.ndim == 1 else (rows, 1)
        programs = sequences * tiles_for(sequence_rows * tiling.group, tiling.lines) * tiling.kv_heads
        splits = self._hardware.splits(programs, keys)
        out = queries.new_empty((rows, heads * tiling.value_width))
        totals = queries.new_empty((splits, rows, heads), dtype=torch.float32)
        parts = totals.new_empty((splits, *out.shape)) if splits > 1 else totals
        block, plane, head, _, _ = pages.stride()
        tensors = (queries, pages, *seen, key_mask, chosen, out, parts, totals)
        strides = (*queries.stride()[:2], block, plane * (pages.shape[1] - 1), head, tables.shape[-1])
        sizes = (0 if chosen is None else chosen.shape[2], rows, sequence_rows)
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
        launch(attention.attend, (programs, splits), *tensors, *strides, *sizes, tiling, **options)
        if splits > 1:
            launch(attention.merge, (rows * heads,), parts, totals, out, splits, tiling)
        return out, totals
