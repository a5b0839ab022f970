"""A checkpoint's weights, arranged for a set of kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blender.kernels.choice import choose_kernels
from blender.kernels.interface import Kernels, Linear, Norm, Projection, Rotation
from blender.model import checkpoint
from blender.model.tokenizer import Tokenizer
from storage.allocator import release_freed_memory


@dataclass(frozen=True)
class Geometry:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int
    """The most tokens that a sequence may have."""
    layer_weights: int


@dataclass(frozen=True)
class Layer:
    """Queries are apart from keys and values, because a row may be needed for its KV and for nothing more."""

    queries: Linear
    keys_values: Linear
    output: Linear
    gate_up: Linear
    down: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    scale: float
    sliding_window: int | None


@dataclass(frozen=True)
class Model:
    name: str
    fingerprint: str
    tokenizer: Tokenizer
    kernels: Kernels
    geometry: Geometry
    embedding: Tensor
    rotation: Rotation
    layers: tuple[Layer, ...]
    head: Linear
    stop_tokens: frozenset[int]
    int8: bool
    """Whether the layers hold int8 weights beside the exact ones."""


class Checkpoint:
    """A model as transformers loads it. Its fingerprint picks the profile, which says how to build it."""

    def __init__(self, name: str) -> None:
        self.name = name
        config = checkpoint.read_config(name)
        self.tokenizer = Tokenizer(name)
        self._source = checkpoint.read_weights(name, config)
        self.fingerprint = checkpoint.fingerprint(name, self._source, self.tokenizer.vocabulary())
        self.geometry = Geometry(
            config.num_hidden_layers,
            config.num_attention_heads,
            config.num_key_value_heads,
            self._source.model.layers[0].self_attn.head_dim,
            config.max_position_embeddings,
            sum(weight.numel() for weight in self._source.model.layers[0].parameters()),
        )

    def build(self, device: str = "auto", dtype: str = "auto", *, int8: bool = False, compiled: bool = True) -> Model:
        kernels = choose_kernels(device, dtype, self.geometry.head_dim, compiled=compiled)
        int8 = int8 and kernels.has_int8
        decoder = self._source.model
        ends = self._source.generation_config.eos_token_id
        stop_tokens = {self.tokenizer.end_token, *(ends if isinstance(ends, list) else [ends])}
        return Model(
            name=self.name,
            fingerprint=self.fingerprint,
            tokenizer=self.tokenizer,
            kernels=kernels,
            geometry=self.geometry,
            embedding=decoder.embed_tokens.weight.to(kernels.device, copy=True),
            rotation=_rotation(decoder.rotary_emb, self.geometry.window, kernels.device),
            layers=tuple(_layer(layer, kernels, int8) for layer in decoder.layers),
            head=kernels.linear(_projection([self._source.lm_head], decoder.norm)),
            stop_tokens=frozenset(token for token in stop_tokens if token is not None),
            int8=int8,
        )


def _rotation(rotary: Any, window: int, device: torch.device) -> Rotation:
    """The tables carry YaRN's scale. A stored key has never met them, so it is scaled once, where it is placed."""
    cos, sin = (table[0].chunk(2, dim=-1)[0] for table in rotary(torch.zeros(1), torch.arange(window)[None]))
    return Rotation(cos.contiguous().to(device), sin.contiguous().to(device))


def _norm(module: Any, device: torch.device | str = "cpu") -> Norm | None:
    return None if module is None else Norm(module.weight.to(device, copy=True), module.variance_epsilon)


def _projection(linears: list[Any], norm: Any = None, *, gated: bool = False) -> Projection:
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return Projection(torch.cat([linear.weight for linear in linears]), bias, _norm(norm), gated)


def _layer(source: Any, kernels: Kernels, int8: bool) -> Layer:
    def fuse(*linears: Any, norm: Any = None, gated: bool = False) -> Linear:
        return kernels.linear(_projection(list(linears), norm, gated=gated), int8=int8)

    release_freed_memory()  # the last layer's packing left holes that are too small to be used again
    attention, mlp = source.self_attn, source.mlp
    # Mistral has one sliding window for all layers, in its config. Qwen's layers each have their own.
    windowed = attention.config if attention.config.model_type == "mistral" else attention
    return Layer(
        queries=fuse(attention.q_proj, norm=source.input_layernorm),
        keys_values=fuse(attention.k_proj, attention.v_proj, norm=source.input_layernorm),
        output=fuse(attention.o_proj),
        gate_up=fuse(mlp.gate_proj, mlp.up_proj, norm=source.post_attention_layernorm, gated=True),
        down=fuse(mlp.down_proj),
        query_norm=_norm(getattr(attention, "q_norm", None), kernels.device),
        key_norm=_norm(getattr(attention, "k_norm", None), kernels.device),
        scale=attention.scaling,
        sliding_window=getattr(windowed, "sliding_window", None),
    )
