"""A model's weights, arranged for a set of kernels."""

from dataclasses import dataclass

from torch import Tensor

from blender.kernels.interface import Kernels, Linear, Rotation, Scoring
from blender.model.sublayers import Attention, FeedForward
from blender.model.tokenizer import Tokenizer
from blender.settings import Sampling
from blender.specs import CacheSpec


@dataclass(frozen=True)
class Geometry:
    specs: tuple[CacheSpec, ...]
    """One for each layer. They differ in nothing but their sliding windows."""
    heads: int
    max_model_len: int
    """The most tokens that a sequence may have."""
    layer_weights: int
    """How many a token meets in a layer."""

    @property
    def layers(self) -> int:
        return len(self.specs)


@dataclass(frozen=True)
class Layer:
    attention: Attention
    rotation: Rotation | None
    scoring: Scoring
    feed_forward: FeedForward


@dataclass(frozen=True)
class Model:
    name: str
    fingerprint: str
    tokenizer: Tokenizer
    kernels: Kernels
    geometry: Geometry
    embedding: Tensor
    embedding_scale: float
    layers: tuple[Layer, ...]
    head: Linear
    logit_cap: float | None
    stop_tokens: frozenset[int]
    sampling: Sampling
    """The defaults of its generation config."""
    int8: bool
    """Whether the layers hold int8 weights beside the exact ones."""
