"""What a stored segment's key and shape are made from."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from functools import lru_cache
from importlib import resources

from blender.models.model import Geometry
from blender.settings import KVDtype
from storage.keys import Scope, place_of, segment_key
from storage.kv.quantization import dtype_of
from storage.kv.segment import LayerShape, SegmentShape

_shape = lru_cache(1024)(SegmentShape)  # a shape works out where its layers lie once


def _default_lead_in() -> str:
    return resources.files("blender").joinpath("texts/lead-in.txt").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Recipe:
    """How segments are precomputed. Its `repr` goes into their keys, so a new field makes every one a miss."""

    lead_in: str = field(default_factory=_default_lead_in)
    """Opens a user's message ahead of the segment. If empty, the segment stands alone, without the chat template."""
    instruction: str = "\n\nRepeat the previous text exactly."
    digest_share: float = 0.1
    version: int = 1


class SegmentKeys:
    """The key and the shape of a segment under one model, recipe and dtype. Any thread may ask."""

    def __init__(self, fingerprint: str, geometry: Geometry, recipe: Recipe, kv_dtype: KVDtype) -> None:
        self._fingerprint = fingerprint
        self.recipe = recipe
        self.kv_dtype = kv_dtype
        self._is_without_bias = geometry.has_key_bias and kv_dtype == "int8"
        self._layers = tuple(
            LayerShape(spec.planes if spec.has_kv else 0, spec.kv_heads, spec.width)
            for spec in geometry.specs[: geometry.cached_layers]
        )
        self._recipe_hash = hashlib.sha256(repr(astuple(recipe)).encode()).hexdigest()
        self.model = place_of(self.key(Scope(), ()))
        """Stands for the model, the recipe and the dtype."""

    def key(self, scope: Scope, tokens: Sequence[int]) -> str:
        key = segment_key(self._fingerprint, self._recipe_hash, self.kv_dtype, scope, tokens)
        return hashlib.sha256(f"{key} without bias".encode()).hexdigest() if self._is_without_bias else key

    def shape(self, tokens: int) -> SegmentShape:
        digest = math.ceil(round(self.recipe.digest_share * tokens, 6))
        return _shape(self._layers, tokens, digest, dtype_of(self.kv_dtype))
