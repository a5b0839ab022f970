"""A model's weights, arranged for a set of kernels."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from blender.kernels.interface import Embedding, Kernels, Linear
from blender.models.layers import DecoderLayer, Layer
from blender.settings import Sampling
from blender.specs import CacheSpec
from blender.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Geometry:
    """What is known of a model before it is built."""

    specs: tuple[CacheSpec, ...]
    """One for each layer."""
    heads: int
    max_model_len: int
    """The most tokens that a sequence may have."""
    layer_weights: int
    """How many a token meets in a layer."""
    has_key_bias: bool = False
    scaled_from: int | None = None
    """The position from which queries grow, so that a text there has other KV than at the start."""

    @property
    def layers(self) -> int:
        return len(self.specs)

    @cached_property
    def cached_layers(self) -> int:
        """How many a token must go through to leave all its KV. Any later ones share that of earlier ones."""
        return 1 + max(layer for layer, spec in enumerate(self.specs) if spec.source is None)

    @cached_property
    def attending(self) -> tuple[int, ...]:
        """The layers that are not recurrent. The last is among them."""
        return tuple(layer for layer, spec in enumerate(self.specs) if not spec.is_recurrent)

    @property
    def is_hybrid(self) -> bool:
        return len(self.attending) < self.layers

    def owner(self, layer: int) -> int:
        """The layer whose cache this one reads, which as a rule is itself."""
        source = self.specs[layer].source
        return layer if source is None else source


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

    @cached_property
    def attending(self) -> dict[int, DecoderLayer]:
        return {layer.index: layer for layer in self.layers if isinstance(layer, DecoderLayer)}

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens] on the device -> [tokens, features]."""
        state = self.embedding[tokens].to(self.kernels.activations)
        return state if self.embedding_scale == 1 else state.mul_(self.embedding_scale)

    def logits(self, state: Tensor) -> Tensor:
        """[rows, features] -> [rows, vocabulary], in float32."""
        logits = self.head(state).float()
        cap = self.logit_cap
        return cap * (logits / cap).tanh() if cap else logits
