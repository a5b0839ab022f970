"""Llama, and Qwen2 and 3, which only add biases, norms or experts to it. Other families override what differs.

`attention`, `layer` and `mlp` are transformers' modules. The class methods need no kernels and read no weight.
"""

from typing import Any

import torch
from torch import Tensor

from blender.kernels.interface import Linear, Norm, Rotation, Scoring
from blender.models.assembler import GATES, Assembler, Matrices, activation_of
from blender.models.layers import (
    Attention,
    DecoderLayer,
    Dense,
    FeedForward,
    GroupedAttention,
    Layer,
    Mixture,
    Residual,
)
from blender.models.model import Geometry
from blender.specs import CacheSpec


class Llama(Assembler):
    model_types: tuple[str, ...] = ("llama", "qwen2", "qwen3", "qwen3_moe")
    # "dynamic" and "longrope" change their frequencies past some length. The model's window ends there.
    rope_types: tuple[str, ...] = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")
    unquantized: tuple[str, ...] = ("mlp.gate.weight",)
    """How the names of the matrices end that are used as they are, such as a router."""
    tables: tuple[str, ...] = ()
    """The same for those that keep the form that they come in."""
    transposed: tuple[str, ...] = ()
    """The same for those that transformers has as [inputs, outputs]."""

    @classmethod
    def unsupported(cls, config: Any) -> list[str]:
        """The features of a config that the layers would get wrong."""
        ropes = [config.rope_parameters] if "rope_type" in config.rope_parameters else config.rope_parameters.values()
        kinds, activation = [rope["rope_type"] for rope in ropes if rope], activation_of(config)
        features = {
            **{f"{kind!r} rotary scaling": kind not in cls.rope_types for kind in kinds},
            f"the activation {activation!r}": activation not in GATES,
            "bidirectional attention": getattr(config, "use_bidirectional_attention", None) in (True, "all"),
        }
        return [feature for feature, is_used in features.items() if is_used]

    @classmethod
    def geometry(cls, decoder: Any) -> Geometry:
        config, last = decoder.config, decoder.layers[-1]
        longest, rope = config.max_position_embeddings, config.rope_parameters
        if rope.get("rope_type") == "longrope":  # past this length all frequencies change, and so would every key
            longest = rope["original_max_position_embeddings"]
        specs = tuple(cls.layer_spec(layer, longest) for layer in decoder.layers)
        met = (weight[: cls.active_experts(config)] if weight.ndim == 3 else weight for weight in last.parameters())
        has_key_bias = _key_bias(last.self_attn) is not None
        return Geometry(specs, config.num_attention_heads, longest, sum(map(Tensor.numel, met)), has_key_bias)

    @classmethod
    def active_experts(cls, config: Any) -> int:
        return int(config.num_experts_per_tok)

    @classmethod
    def layer_spec(cls, layer: Any, longest: int) -> CacheSpec:
        return cls.spec(layer.self_attn, longest)

    @classmethod
    def spec(cls, attention: Any, longest: int) -> CacheSpec:
        heads, window = attention.config.num_attention_heads, cls.sliding_window(attention) or longest
        kv_heads = heads // attention.num_key_value_groups
        return CacheSpec(2, kv_heads, attention.head_dim, window if window < longest else None)

    @classmethod
    def sliding_window(cls, attention: Any) -> int | None:
        return getattr(attention, "sliding_window", None)

    @classmethod
    def scoring(cls, attention: Any) -> Scoring:
        return Scoring(attention.scaling, attention.head_dim)

    @classmethod
    def stock_inputs(cls, weights: Matrices, tokens: Tensor) -> dict[str, Tensor]:
        """What transformers' decoder needs for these tokens beside their embeddings, in the self-check."""
        return {}

    @classmethod
    def stock_kv(cls, config: Any, keys: Tensor, values: Tensor) -> Tensor:
        """A layer of transformers' cache as the pool has it: [planes, kv_heads, tokens, width]."""
        return torch.cat([keys, values])

    @property
    def embedding_scale(self) -> float:
        return float(getattr(self.decoder.embed_tokens, "scalar_embed_scale", 1))

    @property
    def logit_cap(self) -> float | None:
        return getattr(self.weights.source.config, "final_logit_softcapping", None)

    def layer(self, layer: Any, spec: CacheSpec) -> Layer:
        source, bias = layer.self_attn, _key_bias(layer.self_attn)
        return DecoderLayer(
            source.layer_idx,
            spec,
            self.attention(source, self.norm(layer.input_layernorm), self.attention_output(layer)),
            self.rotation(source),
            self.scoring(source),
            self.feed_forward(layer),
            None if bias is None else self.floats(bias).view(-1, 1, source.head_dim),
        )

    def attention(self, attention: Any, norm: Norm, output: Residual) -> Attention:
        heads, qkv = self.config.num_attention_heads, self.qkv(attention, norm)
        return GroupedAttention(self.kernels, heads, attention.head_dim, qkv, output, self.head_norms(attention))

    def qkv(self, attention: Any, norm: Norm) -> Linear:
        return self.linear(attention.q_proj, attention.k_proj, attention.v_proj, norm=norm)

    def head_norms(self, attention: Any) -> tuple[Norm, ...]:
        return tuple(self.norm(own) for name in ("q", "k", "v") if (own := getattr(attention, f"{name}_norm", None)))

    def attention_output(self, layer: Any) -> Residual:
        return Residual(self.linear(layer.self_attn.o_proj))

    def rotation(self, attention: Any) -> Rotation | None:
        return self.rotary_tables()

    def feed_forward(self, layer: Any) -> FeedForward:
        mlp, norm = layer.mlp, self.norm(layer.post_attention_layernorm)
        if not hasattr(mlp, "experts"):
            return self.dense(mlp, norm)
        shared = getattr(mlp, "shared_experts", None)
        beside = self.dense(shared, norm) if shared and shared.down_proj.in_features else None
        return Mixture(norm, self.experts(mlp.gate, mlp.experts), beside)

    def dense(self, mlp: Any, before: Norm, after: Norm | None = None) -> Dense:
        gate_up = self.linear(mlp.gate_proj, mlp.up_proj, norm=before, gated=True)
        return Dense(gate_up, Residual(self.linear(mlp.down_proj), after))


def _key_bias(attention: Any) -> Tensor | None:
    return None if hasattr(attention, "k_norm") else getattr(getattr(attention, "k_proj", None), "bias", None)
