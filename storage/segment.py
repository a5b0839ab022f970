"""A segment's KV in memory, the parts that it is read in, and the key that addresses it."""

import hashlib
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

DIGEST_PARTS = ("digest.tokens", "digest.kv")


def layer_parts(layer: int) -> tuple[str, str]:
    """The names of a layer's keys and values."""
    return f"layer.{layer:03}.keys", f"layer.{layer:03}.values"


@dataclass(frozen=True)
class SegmentShape:
    layers: int
    kv_heads: int
    tokens: int
    digest_tokens: int
    head_dim: int
    dtype: torch.dtype

    @property
    def kv(self) -> tuple[int, ...]:
        return (self.layers, 2, self.kv_heads, self.tokens, self.head_dim)

    @property
    def kv_bytes(self) -> int:
        return math.prod(self.kv) * self.dtype.itemsize


@dataclass(frozen=True)
class SegmentKV:
    """Keys are free of position: they are taken before the rotation.

    kv: [layers, 2, kv_heads, tokens, head_dim], keys then values.
    digest_tokens: [layers, digest], int32 indices into the segment's tokens.
    digest_kv: [layers, 2, kv_heads, digest, head_dim], a copy of those tokens' KV.
    """

    kv: Tensor
    digest_tokens: Tensor
    digest_kv: Tensor

    @classmethod
    def blank(cls, shape: SegmentShape) -> Self:
        return cls(
            torch.empty(shape.kv, dtype=shape.dtype),
            torch.empty(shape.layers, shape.digest_tokens, dtype=torch.int32),
            torch.empty(shape.layers, 2, shape.kv_heads, shape.digest_tokens, shape.head_dim, dtype=shape.dtype),
        )

    @property
    def nbytes(self) -> int:
        return self.kv.nbytes + self.digest_tokens.nbytes + self.digest_kv.nbytes

    def parts(self) -> dict[str, Tensor]:
        parts = dict(zip(DIGEST_PARTS, (self.digest_tokens, self.digest_kv), strict=True))
        names = (name for layer in range(len(self.kv)) for name in layer_parts(layer))
        parts.update(zip(names, self.kv.flatten(0, 1).unbind(), strict=True))
        return parts


@dataclass(frozen=True)
class Scope:
    """Requests share KV only within one scope."""

    tenant: str = "default"
    salt: str = ""


def segment_key(model: str, recipe: str, dtype: torch.dtype, scope: Scope, tokens: Sequence[int]) -> str:
    """A SHA-256 over tagged fields. Each carries its length, so no two sets of fields give the same bytes."""
    texts = {"model": model, "recipe": recipe, "dtype": str(dtype), "tenant": scope.tenant, "salt": scope.salt}
    fields = {tag: text.encode() for tag, text in texts.items()} | {"tokens": struct.pack(f"<{len(tokens)}I", *tokens)}
    digest = hashlib.sha256()
    for tag, value in fields.items():
        digest.update(f"{tag}:{len(value)}:".encode() + value)
    return digest.hexdigest()
