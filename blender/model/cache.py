"""One sequence's KV."""

import torch
from torch import Tensor

from blender.kernels.interface import Shift
from blender.model.model import Model

_HEADROOM = 256


class KVCache:
    """kv: [layers, 2, kv_heads, capacity, head_dim]. A token's slot is its position, and keys are rotated to it."""

    def __init__(self, model: Model, tokens: int) -> None:
        self._model = model
        self.kv = self._allocate(tokens + _HEADROOM)

    def _allocate(self, capacity: int) -> Tensor:
        geometry, kernels = self._model.geometry, self._model.kernels
        shape = (geometry.layers, 2, geometry.kv_heads, capacity, geometry.head_dim)
        # Zeroed, because a hidden slot's value still meets a weight of 0, and must not be NaN.
        return torch.zeros(shape, dtype=kernels.dtype, device=kernels.device)

    def reserve(self, tokens: int) -> None:
        if tokens > self.kv.shape[3]:
            held, self.kv = self.kv, self._allocate(tokens + max(_HEADROOM, tokens // 4))
            self.restore(held)

    def snapshot(self, tokens: int) -> Tensor:
        return self.kv[:, :, :, :tokens].clone()

    def restore(self, snapshot: Tensor) -> None:
        self.kv[:, :, :, : snapshot.shape[3]] = snapshot

    def place_keys(self, layer: int, keys: Tensor, positions: Tensor, shift: Shift | None = None) -> None:
        """keys: [kv_heads, tokens, head_dim], free of position."""
        self._model.kernels.place(keys, self.kv[layer, 0], positions, (self._model.rotation, positions), shift)

    def place(self, layer: int, kv: Tensor, positions: Tensor, shift: Shift | None = None) -> None:
        """kv: [2, kv_heads, tokens, head_dim], free of position."""
        keys, values = kv.unbind()
        self.place_keys(layer, keys, positions, shift and shift[0])
        self._model.kernels.place(values, self.kv[layer, 1], positions, None, shift and shift[1])
