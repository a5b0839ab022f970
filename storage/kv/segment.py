"""A segment's KV in memory, and the parts that it is read in."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from storage.kv.quantization import stored_width

DIGEST_PARTS = ("digest.tokens", "digest.kv")
_HEADER_BYTES_PER_PART = 130


def layer_parts(layer: int, planes: int) -> tuple[str, ...]:
    """The names of a layer's keys and values. With one plane, as under MLA, the keys hold the values."""
    return (f"layer.{layer:03}.keys", f"layer.{layer:03}.values")[:planes]


@cache
def kv_parts(layers: int, planes: int) -> tuple[str, ...]:
    return tuple(name for layer in range(layers) for name in layer_parts(layer, planes))


@dataclass(frozen=True)
class SegmentShape:
    layers: int
    planes: int
    kv_heads: int
    tokens: int
    digest_tokens: int
    width: int
    dtype: torch.dtype

    def of(self, tokens: int) -> tuple[int, ...]:
        return (self.layers, self.planes, self.kv_heads, tokens, stored_width(self.width, self.dtype))

    @property
    def file_bytes(self) -> int:
        """The header's share is an estimate."""
        rows = math.prod(self.of(self.tokens + self.digest_tokens)) * self.dtype.itemsize
        return rows + self.layers * self.digest_tokens * 4 + (self.layers * self.planes + 3) * _HEADER_BYTES_PER_PART


@dataclass(frozen=True)
class SegmentKV:
    """Keys are free of position: they are taken before the rotation. Rows are as `quantization.encode` gives them.

    kv: [layers, planes, kv_heads, tokens, width], keys then values.
    digest_tokens: [layers, digest], int32 indices into the segment's tokens.
    digest_kv: [layers, planes, kv_heads, digest, width], a copy of those tokens' KV.
    """

    kv: Tensor
    digest_tokens: Tensor
    digest_kv: Tensor

    @classmethod
    def blank(cls, shape: SegmentShape, *, pinned: bool = False) -> Self:
        return cls(
            torch.empty(shape.of(shape.tokens), dtype=shape.dtype, pin_memory=pinned),
            torch.empty(shape.layers, shape.digest_tokens, dtype=torch.int32),
            torch.empty(shape.of(shape.digest_tokens), dtype=shape.dtype, pin_memory=pinned),
        )

    @property
    def nbytes(self) -> int:
        return self.kv.nbytes + self.digest_tokens.nbytes + self.digest_kv.nbytes

    def parts(self) -> dict[str, Tensor]:
        parts = dict(zip(DIGEST_PARTS, (self.digest_tokens, self.digest_kv), strict=True))
        parts.update(zip(kv_parts(*self.kv.shape[:2]), self.kv.flatten(0, 1).unbind(), strict=True))
        return parts
