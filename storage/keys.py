"""The key that addresses a segment's KV, and the numbers that stand for names in the catalog's indexes."""

import hashlib
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Scope:
    """Requests share KV only within one scope."""

    tenant: str = "default"
    salt: str = ""
    bounds: str = ""
    """Those of the caller's key, as `spell_bounds` gives them. A hit must not tell it of text that lies outside."""

    @property
    def shared(self) -> Self:
        """That of stored documents' KV, which serves every key that may read them."""
        return replace(self, bounds="")


def segment_key(model: str, recipe: str, dtype: str, scope: Scope, tokens: Sequence[int]) -> str:
    """A SHA-256 over tagged fields. Each carries its length, so no two sets of fields give the same bytes."""
    texts = {"model": model, "recipe": recipe, "dtype": f"torch.{dtype}", "tenant": scope.tenant, "salt": scope.salt}
    if scope.bounds:
        texts["bounds"] = scope.bounds
    fields = {tag: text.encode() for tag, text in texts.items()} | {"tokens": struct.pack(f"<{len(tokens)}I", *tokens)}
    digest = hashlib.sha256()
    for tag, value in fields.items():
        digest.update(f"{tag}:{len(value)}:".encode() + value)
    return digest.hexdigest()


def place_of(*names: str) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(names).encode()).digest()[:8], signed=True)
