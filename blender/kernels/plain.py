"""Kernels in plain torch: the path for GPUs and for CPUs that the compiled kernels do not cover."""

import torch
from torch import Tensor
from torch.nn import functional

from blender.kernels.interface import Linear, Norm, Projection, Rotation, Shift, Sight
from storage.quantization import decode

_TILE_ROWS = 128


class PlainLinear:
    def __init__(self, projection: Projection, device: torch.device, dtype: torch.dtype) -> None:
        norm = projection.norm
        self._weight = projection.weight.to(device, dtype)
        self._bias = None if projection.bias is None else projection.bias.to(device, dtype)
        self._norm = norm and Norm(norm.weight.to(device, dtype), norm.epsilon)
        self._gated = projection.gated

    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        y = functional.linear(self._norm(x) if self._norm else x, self._weight, self._bias)
        if self._gated:
            gate, up = y.chunk(2, dim=-1)
            y = functional.silu(gate) * up
        return y if onto is None else onto.add_(y)


class PlainKernels:
    name = "torch"
    has_int8 = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activations = dtype

    def linear(self, projection: Projection, *, int8: bool = False) -> Linear:
        return PlainLinear(projection, self.device, self.dtype)

    def place(
        self,
        source: Tensor,
        target: Tensor,
        slots: Tensor,
        turn: tuple[Rotation, Tensor] | None = None,
        shift: Shift | None = None,
    ) -> None:
        source = decode(source.to(self.device))
        if shift:
            source = source + shift.table[:, shift.groups]
        if turn:
            rotation, positions = turn
            cos, sin = rotation.cos[positions], rotation.sin[positions]
            a, b = source.float().chunk(2, dim=-1)
            source = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        target.index_copy_(1, slots, source.to(target.dtype))

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, sight: Sight, scale: float, peaks: Tensor | None = None
    ) -> Tensor:
        heads, rows, dim = queries.shape
        kv_heads = len(keys)
        group = heads // kv_heads
        out = queries.new_empty(rows, heads, dim)
        for top in range(0, rows, _TILE_ROWS):
            tile = slice(top, top + _TILE_ROWS)
            first, last = sight.first[tile, None], sight.last[tile, None]
            seen = slice(int(first[0]), int(last[-1]) + 1)
            slots = torch.arange(seen.start, seen.stop, device=self.device)
            mask = (first <= slots) & (slots <= last)
            if sight.hidden is not None:
                mask &= ~sight.hidden[seen]
            # The heads of a group go in as further rows, so that K and V are not repeated.
            grouped, mask = queries[:, tile].reshape(kv_heads, -1, dim), mask.repeat(group, 1)
            attended = functional.scaled_dot_product_attention(
                grouped[None], keys[None, :, seen], values[None, :, seen], mask, scale=scale
            )
            out[tile] = attended.reshape(heads, -1, dim).transpose(0, 1)
            if peaks is not None:
                scores = grouped.float() @ keys[:, seen].float().mT * scale
                weights = scores.masked_fill_(~mask, -torch.inf).softmax(-1)
                peaks[:, seen] = torch.maximum(peaks[:, seen], weights.amax(1))
        return out.flatten(1)
