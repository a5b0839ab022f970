"""KV in four bits. The rows are uint8: two levels a byte, and then the four bytes of a float32 scale.

Each channel is centred and scaled, and each group of 16 is mixed by a Hadamard transform. That leaves numbers that are
nearly normal, and they are rounded to the 16 levels that suit a normal distribution best (Lloyd and Max).
A level is a sign bit over three bits of magnitude. A group's byte i has its number i below, and its number i + 8 above.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from storage.kv.quantization import GROUP, SCALE_BYTES, scales_of

MAGNITUDES = (0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6180, 2.0690, 2.7326)
"""The compiled kernels have them too."""
LEVELS = torch.tensor([*MAGNITUDES, *(-one for one in MAGNITUDES)])

_HADAMARD = torch.tensor([[(-1) ** (row & column).bit_count() / 4 for column in range(GROUP)] for row in range(GROUP)])
# Rounding looks the level up in steps of 1/32 from -4 to 4, which is several times quicker than a search.
_STEPS = 32
_NEAREST = ((torch.arange(256)[:, None] + 0.5) / _STEPS - 4 - LEVELS).abs().argmin(1).byte()


def channels_of(kv: Tensor) -> Tensor:
    """kv: [planes, heads, tokens, width] -> each channel's spread and mean: [planes, heads, 2, width]."""
    spread, mean = torch.std_mean(kv.float(), 2)
    return torch.stack([spread.maximum(spread.mean(-1, keepdim=True) / 4).clamp(min=1e-9), mean], 2)


def pack(kv: Tensor, channels: Tensor) -> Tensor:
    """kv: [planes, heads, tokens, width]. A width that is no multiple of the group is padded."""
    normal = pad((kv - channels[:, :, 1:]).div_(channels[:, :, :1]), (0, -kv.shape[-1] % GROUP))
    scales = (normal.norm(dim=-1, keepdim=True) / normal.shape[-1] ** 0.5).clamp_(min=1e-20)
    mixed = (normal.unflatten(-1, (-1, GROUP)) @ _HADAMARD.to(kv.device)).flatten(-2)
    steps = mixed.mul_(_STEPS / scales).add_(4 * _STEPS).clamp_(0, 255).nan_to_num_().int()
    low, high = _NEAREST.to(kv.device).index_select(0, steps.flatten()).view(*steps.shape[:-1], -1, 2, 8).unbind(-2)
    rows = pad((low + 16 * high).flatten(-2), (0, SCALE_BYTES))
    scales_of(rows).copy_(scales)
    return rows


def unpack(rows: Tensor, channels: Tensor) -> Tensor:
    """In float32."""
    packed = rows[..., :-SCALE_BYTES].unflatten(-1, (-1, GROUP // 2))
    levels = LEVELS.to(rows.device)[torch.cat([packed & 15, packed >> 4], -1).int()]
    normal = (levels @ _HADAMARD.to(rows.device)).flatten(-2)[..., : channels.shape[-1]] * scales_of(rows)
    return normal.mul_(channels[:, :, :1]).add_(channels[:, :, 1:])
