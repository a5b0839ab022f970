"""KV as int8. A row is its levels and then the four bytes of its float32 scale, so it slices and copies as one."""

import torch
from torch import Tensor

SCALE_BYTES = 4
INT4, GROUP = torch.uint8, 16
"""The dtype of the rows that `int4.py` packs, and how many numbers it packs together."""


def dtype_of(name: str) -> torch.dtype:
    return INT4 if name == "int4" else getattr(torch, name)


def stored_width(width: int, dtype: torch.dtype) -> int:
    if dtype == INT4:
        return -(-width // GROUP) * GROUP // 2 + SCALE_BYTES
    return width + SCALE_BYTES if dtype == torch.int8 else width


def plain_width(rows: Tensor) -> int:
    return rows.shape[-1] - SCALE_BYTES if rows.dtype == torch.int8 else rows.shape[-1]


def scales_of(rows: Tensor) -> Tensor:
    """A view: [..., 1]."""
    return rows[..., -SCALE_BYTES:].view(torch.float32)


def encode(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """rows: [..., width] -> [..., stored_width]."""
    if dtype != torch.int8:
        largest = torch.finfo(dtype).max
        return rows.float().clamp(-largest, largest).to(dtype)
    scales = (rows.abs().amax(-1, keepdim=True).float() / 127).clamp_(min=1e-20)
    encoded = rows.new_empty((*rows.shape[:-1], rows.shape[-1] + SCALE_BYTES), dtype=dtype)
    encoded[..., :-SCALE_BYTES] = (rows / scales).round_()
    scales_of(encoded).copy_(scales)
    return encoded


def decode(rows: Tensor) -> Tensor:
    """rows: [..., stored_width] -> [..., width]. Floating-point rows come back as they are."""
    if rows.dtype != torch.int8:
        return rows
    return rows[..., :-SCALE_BYTES] * scales_of(rows)
