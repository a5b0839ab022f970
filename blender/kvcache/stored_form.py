"""KV in the dtype that the store keeps it in.

Qwen2 adds a bias to its keys that can be fifty times as large as the rest, and would take up all of int8's levels. So
int8 keys are stored without it.
"""

import torch
from torch import Tensor

from blender.models.model import Model
from storage.kv.quantization import decode, encode, stored_width


def to_stored(model: Model, layer: int, kv: Tensor, dtype: torch.dtype) -> Tensor:
    """kv: [planes, kv_heads, tokens, width], free of position."""
    if dtype != torch.int8:
        return encode(kv, dtype)
    if (bias := model.layers[layer].key_bias) is not None:
        kv = torch.stack([kv[0] - bias, kv[1].float()])
    stored = kv.new_empty((*kv.shape[:-1], stored_width(kv.shape[-1], dtype)), dtype=dtype)
    model.kernels.store_kv(kv, stored[None], torch.arange(kv.shape[2], device=kv.device))  # one pass to `encode`'s six
    return stored


def from_stored(model: Model, layer: int, stored: Tensor) -> Tensor:
    """What `store_kv` takes. `stored` may have the keys' plane alone."""
    if (bias := model.layers[layer].key_bias) is None or stored.dtype != torch.int8:
        return stored
    kv = decode(stored)
    kv[0] += bias
    return kv
