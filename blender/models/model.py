"""A model's weights, arranged for a set of kernels."""

from dataclasses import dataclass

from torch import Tensor

from blender.kernels.interface import Embedding, Kernels, Linear, Rotation, Scoring
from blender.models.sublayers import Attention, FeedForward
from blender.settings import Sampling
from blender.specs import CacheSpec
from blender.tokenizer.tokenizer import Tokenizer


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
    key_bias: Tensor | None
    """[kv_heads, 1, width] in float32, if one is added to the keys just before their rotation."""


@dataclass(frozen=True)
class Model:
    name: str
    fingerprint: str
    """Of the weights in this form."""
    weights: str
    """Their form, such as bfloat16, int4 or Q4_K_M."""
    tokenizer: Tokenizer
    kernels: Kernels
    geometry: Geometry
    embedding: Embedding
    embedding_scale: float
    layers: tuple[Layer, ...]
    head: Linear
    logit_cap: float | None
    stop_tokens: frozenset[int]
    sampling: Sampling
    """The defaults of its generation config."""
    int8: bool
    """Whether the layers can compute in int8. Unless their weights are quantised, they hold a second copy for it."""

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens] -> [tokens, features]."""
        state = self.embedding[tokens.to(self.kernels.device)].to(self.kernels.activations)
        return state if self.embedding_scale == 1 else state.mul_(self.embedding_scale)
