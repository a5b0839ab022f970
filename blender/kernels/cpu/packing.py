"""Packs a linear layer's weights for the compiled CPU kernels."""

import ctypes
from ctypes import byref
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from blender.kernels.blocks import Blocks
from blender.kernels.cpu.structures import Matrix, Quantized, address
from blender.kernels.interface import Projection

_IN_FLOAT32, _IN_WIDENED, _IN_BFLOAT16, _IN_INT8, _IN_WIDENED_FLOAT16 = range(5)


class _Panels:
    """What surrounds the weights, whatever their form."""

    def __init__(self, library: ctypes.CDLL, projection: Projection) -> None:
        self._library = library
        self._panel: int = library.panel_width()
        self._gated = (None, "silu", "gelu").index(projection.gate)
        self._outputs = len(projection.weight) // (2 if projection.gate else 1)
        self._inputs = projection.weight.shape[1]
        self._epsilon = projection.norm.epsilon if projection.norm else 0.0
        self._norm = projection.norm.weight.float().clone() if projection.norm else None
        self._bias = None if projection.bias is None else self._in_panel_order(projection.bias).float().clone()
        self._kept: list[Tensor | None] = []  # what the structures point into

    def _in_panel_order(self, weight: Tensor) -> Tensor:
        """Pads weight: [outputs, ...] to whole panels, each with matching gate and up columns if gated."""
        parts: Tensor = weight.unflatten(0, (2 if self._gated else 1, -1))
        columns = self._panel // len(parts)
        if spare := -self._outputs % columns:
            parts = pad(parts, (0, 0) * (weight.ndim - 1) + (0, spare))
        ordered: Tensor = parts.unflatten(1, (-1, columns)).transpose(0, 1).flatten(0, 2)
        return ordered

    def _across_panels(self, columns: Tensor) -> Tensor:
        """A copy of columns: [panels * panel, ...] as [panels, ..., panel]."""
        packed: Tensor = columns.unflatten(0, (-1, self._panel)).movedim(1, -1).contiguous()
        self._kept.append(packed)
        return packed

    def _matrix(
        self, panels: Tensor, width: int, arithmetic: int, scales: Tensor | None = None, totals: Tensor | None = None
    ) -> Matrix:
        self._kept += (tensors := [panels, self._bias, self._norm, scales, totals])
        return Matrix(
            *map(address, tensors), self._inputs, width, self._outputs, arithmetic, self._gated, self._epsilon
        )


class PackedLinear(_Panels):
    def __init__(
        self, library: ctypes.CDLL, projection: Projection, weight: Tensor, dtype: torch.dtype, int8: bool
    ) -> None:
        super().__init__(library, projection)
        weight = pad(self._in_panel_order(weight), (0, -self._inputs % 64))
        if dtype == torch.bfloat16:
            self._exact = self._pack(weight.bfloat16(), _IN_BFLOAT16)
        elif weight.dtype == torch.bfloat16:
            self._exact = self._pack(weight, _IN_WIDENED)
        elif weight.dtype == torch.float16:
            # A vector has the first halves of its columns' words, and then the second ones.
            lanes = library.lanes()
            vectors = weight.view(-1, self._panel // lanes, lanes, weight.shape[1] // 2, 2).permute(0, 3, 1, 4, 2)
            self._exact = self._matrix(vectors.contiguous(), weight.shape[1], _IN_WIDENED_FLOAT16)
        else:
            self._exact = self._pack(weight.float(), _IN_FLOAT32)
        self._int8 = self._quantize(weight) if int8 else self._exact

    def _quantize(self, weight: Tensor) -> Matrix:
        scratch = weight.to(torch.float32, copy=True)
        levels, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
        self._library.quantize_weights(
            address(scratch), *weight.shape, address(levels), address(scales), torch.get_num_threads()
        )
        return self._pack(levels, _IN_INT8, scales, levels.sum(1, dtype=torch.int32))

    def _pack(
        self, weight: Tensor, arithmetic: int, scales: Tensor | None = None, totals: Tensor | None = None
    ) -> Matrix:
        words = self._across_panels(weight.contiguous().view(torch.int32))
        return self._matrix(words, weight.shape[1], arithmetic, scales, totals)

    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, self._outputs) if onto is None else onto
        matrix = self._int8 if int8 else self._exact
        self._library.linear(byref(matrix), address(x), rows, address(out), onto is not None, torch.get_num_threads())
        return out


class QuantizedLinear(_Panels):
    """If it is not gated, it also serves as an embedding."""

    def __init__(self, library: ctypes.CDLL, projection: Projection, weight: Blocks, int8: bool) -> None:
        super().__init__(library, projection)
        form, self._int8 = weight.form, int8
        self._width = weight.levels.shape[1] * form.block
        packed = replace(weight, levels=_pack_levels(weight.levels.view(torch.int32), form.bits))
        packed = packed.map(lambda part: self._across_panels(self._in_panel_order(part)))
        matrix, ranges = (
            self._matrix(packed.levels, self._width, _IN_INT8),
            map(address, (packed.units, packed.factors)),
        )
        self._quantized = byref(Quantized(matrix, *ranges, form.bits, form.minimums))

    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        rows, digits = x.shape[0], 1 if int8 and self._int8 else 2
        out = torch.empty(rows, self._outputs) if onto is None else onto
        self._library.quantized_linear(
            self._quantized, address(x), rows, address(out), onto is not None, digits, torch.get_num_threads()
        )
        return out

    def __len__(self) -> int:
        return self._outputs

    def __getitem__(self, tokens: Tensor) -> Tensor:
        tokens, out = tokens.contiguous(), torch.empty(len(tokens), self._width)
        if not 0 <= tokens.min() <= tokens.max() < self._outputs:
            raise IndexError("a token is not in the vocabulary")
        self._library.widen_rows(self._quantized, address(tokens), len(tokens), address(out))
        return out[:, : self._inputs].contiguous()


def _pack_levels(words: Tensor, bits: int) -> Tensor:
    """words: [outputs, blocks, words], with a level in each byte -> as quantized.h reads them."""
    if bits == 8:
        return words
    low = words if bits == 4 else words & 0x0F0F0F0F
    pairs = low[..., 0::2] | low[..., 1::2] << 4
    if bits == 4:
        return pairs
    # Each word's higher bits get a place of their own in every byte, so that adding them joins them.
    places = torch.arange(words.shape[2], dtype=torch.int32) * (bits - 4)
    high = ((words >> 4 & 0x03030303) << places).sum(2, keepdim=True, dtype=torch.int32)
    return torch.cat([pairs, high], dim=2)
