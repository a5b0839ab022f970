"""A segment's KV in memory, and the parts that it is read in."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from storage.kv.quantization import stored_width

DIGEST_PART = "digest.tokens"
_HEADER_BYTES_PER_PART = 130


@cache
def layer_parts(layer: int, planes: int) -> tuple[str, ...]:
    """The names of a layer's keys and values. With one plane, as under MLA, the keys hold the values."""
    return (f"layer.{layer:03}.keys", f"layer.{layer:03}.values")[:planes]


class LayerShape(NamedTuple):
    """A layer that stores nothing has no planes."""

    planes: int
    heads: int
    width: int


class Slice(NamedTuple):
    """A layer's bytes in a buffer. size: [planes, heads, rows, width]."""

    start: int
    end: int
    size: tuple[int, int, int, int]
    dtype: torch.dtype

    def of(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.end].view(self.dtype).view(self.size)


@dataclass(frozen=True)
class SegmentShape:
    layers: tuple[LayerShape, ...]
    tokens: int
    digest_tokens: int
    dtype: torch.dtype

    @cached_property
    def kv(self) -> list[Slice]:
        slices, start, dtype = [], 0, self.dtype
        for layer in self.layers:
            size = (layer.planes, layer.heads, self.tokens, stored_width(layer.width, dtype))
            slices.append(Slice(start, start := start + math.prod(size) * dtype.itemsize, size, dtype))
        return slices

    @cached_property
    def file_bytes(self) -> int:
        """The header's share is an estimate."""
        header = (sum(layer.planes for layer in self.layers) + 2) * _HEADER_BYTES_PER_PART
        return header + self.kv[-1].end + len(self.layers) * self.digest_tokens * 4


@dataclass(frozen=True)
class SegmentKV:
    """Keys are free of position: they are taken before the rotation. Rows are as `quantization.encode` gives them.

    kv: bytes, one layer after another.
    digest_tokens: [layers, digest], int32 indices into the segment's tokens.
    """

    shape: SegmentShape
    kv: Tensor
    digest_tokens: Tensor

    @classmethod
    def blank(cls, shape: SegmentShape, *, pinned: bool = False) -> Self:
        kv = torch.empty(shape.kv[-1].end, dtype=torch.uint8, pin_memory=pinned)
        return cls(shape, kv, torch.zeros(len(shape.layers), shape.digest_tokens, dtype=torch.int32))

    def layer(self, layer: int) -> Tensor:
        """A view: [planes, heads, tokens, width], keys then values."""
        return self.shape.kv[layer].of(self.kv)

    @property
    def nbytes(self) -> int:
        return self.kv.nbytes + self.digest_tokens.nbytes

    def parts(self) -> dict[str, Tensor]:
        parts = {DIGEST_PART: self.digest_tokens}
        for layer, own in enumerate(self.shape.layers):
            parts.update(zip(layer_parts(layer, own.planes), self.layer(layer), strict=True))
        return parts
