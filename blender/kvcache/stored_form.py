"""KV in the dtype that the store keeps it in.

Qwen2 adds a bias to its keys that can be fifty times as large as the rest, and would take up all of int8's levels. So
int8 keys are stored without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from blender.kernels.interface import Shift
from blender.kvcache.block_table import BlockTable, SlotMapping
from blender.models.model import Model
from storage.kv import int4
from storage.kv.quantization import INT4, decode, encode, stored_width


@dataclass(frozen=True)
class StoredForm:
    """KV is [planes, kv_heads, tokens, width], free of position."""

    model: Model
    dtype: torch.dtype
    channels: Mapping[int, Tensor] = field(default_factory=dict)
    """For int4, each layer's `int4.channels_of`."""

    def encode(self, layer: int, kv: Tensor) -> Tensor:
        if self.dtype == INT4:
            return int4.pack(kv, self.channels[layer])
        if self.dtype != torch.int8:
            return encode(kv, self.dtype)
        bias = self._bias(layer)
        if bias is not None:
            kv = torch.stack([kv[0] - bias, kv[1].float()])
        stored = kv.new_empty((*kv.shape[:-1], stored_width(kv.shape[-1], self.dtype)), dtype=self.dtype)
        slots = torch.arange(kv.shape[2], device=kv.device)
        self.model.kernels.store_kv(kv, stored[None], slots)  # one pass to `encode`'s six
        return stored

    def decode(self, layer: int, stored: Tensor) -> Tensor:
        kv = int4.unpack(stored, self.channels[layer]) if self.dtype == INT4 else decode(stored)
        bias = self._bias(layer)
        if bias is not None:
            kv[0] += bias
        return kv

    def place(self, cache: BlockTable, layer: int, stored: Tensor, slots: SlotMapping, shift: Shift | None) -> None:
        """Writes stored KV to the pool. The kernel widens it, unless a bias has to be put back first."""
        if self._bias(layer) is not None:
            stored = self.decode(layer, stored)
        cache.store_kv(layer, stored, slots, shift, self.channels.get(layer))

    def _bias(self, layer: int) -> Tensor | None:
        return self.model.attending[layer].key_bias if self.dtype == torch.int8 else None
