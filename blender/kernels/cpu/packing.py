"""Packs a linear layer's weights for the compiled CPU kernels."""

import ctypes
from ctypes import byref

import torch
from torch import Tensor
from torch.nn.functional import pad

from blender.kernels.cpu.structures import Matrix, address
from blender.kernels.interface import Projection

_IN_FLOAT32, _IN_WIDENED, _IN_BFLOAT16, _IN_INT8 = range(4)


class PackedLinear:
    def __init__(self, library: ctypes.CDLL, projection: Projection, dtype: torch.dtype, int8: bool) -> None:
        self._library = library
        self._panel: int = library.panel_width()
        self._gated = (None, "silu", "gelu").index(projection.gate)
        self._outputs = len(projection.weight) // (2 if projection.gate else 1)
        self._inputs = projection.weight.shape[1]
        self._epsilon = projection.norm.epsilon if projection.norm else 0.0
        self._norm = projection.norm.weight.float().clone() if projection.norm else None
        self._bias = None if projection.bias is None else self._in_panel_order(projection.bias[:, None]).float()
        self._kept: list[Tensor | None] = []  # what the structures point into

        weight = pad(self._in_panel_order(projection.weight), (0, -self._inputs % 64))
        if dtype == torch.bfloat16:
            self._exact = self._pack(weight.bfloat16(), _IN_BFLOAT16)
        elif weight.dtype == torch.bfloat16:
            self._exact = self._pack(weight, _IN_WIDENED)
        else:
            self._exact = self._pack(weight.float(), _IN_FLOAT32)
        self._int8 = self._quantize(weight) if int8 else self._exact

    def _in_panel_order(self, weight: Tensor) -> Tensor:
        """Pads weight: [outputs, inputs] to whole panels, each with matching gate and up columns if gated."""
        parts: Tensor = weight.unflatten(0, (2 if self._gated else 1, -1))
        columns = self._panel // len(parts)
        parts = pad(parts, (0, 0, 0, -self._outputs % columns))
        return parts.view(len(parts), -1, columns, parts.shape[2]).transpose(0, 1).flatten(0, 2)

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
        words = weight.contiguous().view(torch.int32).unflatten(0, (-1, self._panel)).mT
        tensors = [words.contiguous(), self._bias, self._norm, scales, totals]
        self._kept += tensors
        sizes = (self._inputs, weight.shape[1], self._outputs)
        return Matrix(*map(address, tensors), *sizes, arithmetic, self._gated, self._epsilon)

    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, self._outputs) if onto is None else onto
        matrix = self._int8 if int8 else self._exact
        self._library.linear(byref(matrix), address(x), rows, address(out), onto is not None, torch.get_num_threads())
        return out
