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
        kinds = dict.fromkeys(rope["rope_type"] for rope in ropes if rope)
        features = [f"{kind!r} rotary scaling" for kind in kinds if kind not in cls.rope_types]
        activation = activation_of(config)
        if activation not in GATES:
            features.append(f"the activation {activation!r}")
        if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
            features.append("bidirectional attention")
        return features

    @classmethod
    def geometry(cls, decoder: Any) -> Geometry:
        config = decoder.config
        longest = config.max_position_embeddings
        rope = config.rope_parameters
        if rope.get("rope_type") == "longrope":  # past this length all frequencies change, and so would every key
            longest = rope["original_max_position_embeddings"]
        specs = tuple(cls.layer_spec(layer, longest) for layer in decoder.layers)
        last = decoder.layers[-1]
        # Experts are stacked in three dimensions, and a token meets only some of them.
        active = (weight[: cls.active_experts(config)] if weight.ndim == 3 else weight for weight in last.parameters())
        return Geometry(
            specs=specs,
            heads=config.num_attention_heads,
            max_model_len=longest,
            layer_weights=sum(weight.numel() for weight in active),
            has_key_bias=_key_bias(last.self_attn) is not None,
        )

    @classmethod
    def active_experts(cls, config: Any) -> int:
        return int(config.num_experts_per_tok)

    @classmethod
    def layer_spec(cls, layer: Any, longest: int) -> CacheSpec:
        return cls.spec(layer.self_attn, longest)

    @classmethod
    def spec(cls, attention: Any, longest: int) -> CacheSpec:
        window = cls.sliding_window(attention) or longest
        return CacheSpec(
            planes=2,
            kv_heads=attention.config.num_attention_heads // attention.num_key_value_groups,
            width=attention.head_dim,
            sliding_window=window if window < longest else None,
        )

    @classmethod
    def sliding_window(cls, attention: Any) -> int | None:
        return getattr(attention, "sliding_window", None)

    @classmethod
    def scoring(cls, attention: Any) -> Scoring:
        return Scoring(scale=attention.scaling, value_width=attention.head_dim)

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
        source = layer.self_attn
        bias = _key_bias(source)
        return DecoderLayer(
            index=source.layer_idx,
            spec=spec,
            attention=self.attention(source, self.norm(layer.input_layernorm), self.attention_output(layer)),
            rotation=self.rotation(source),
            scoring=self.scoring(source),
            feed_forward=self.feed_forward(layer),
            key_bias=None if bias is None else self.floats(bias).view(-1, 1, source.head_dim),
        )

    def attention(self, attention: Any, norm: Norm, output: Residual) -> Attention:
        return GroupedAttention(
            kernels=self.kernels,
            heads=self.config.num_attention_heads,
            width=attention.head_dim,
            qkv=self.qkv(attention, norm),
            output=output,
            norms=self.head_norms(attention),
        )

    def qkv(self, attention: Any, norm: Norm) -> Linear:
        return self.linear(attention.q_proj, attention.k_proj, attention.v_proj, norm=norm)

    def head_norms(self, attention: Any) -> tuple[Norm, ...]:
        modules = [getattr(attention, name, None) for name in ("q_norm", "k_norm", "v_norm")]
        return tuple(self.norm(module) for module in modules if module)

    def attention_output(self, layer: Any) -> Residual:
        return Residual(self.linear(layer.self_attn.o_proj))

    def rotation(self, attention: Any) -> Rotation | None:
        return self.rotary_tables()

    def feed_forward(self, layer: Any) -> FeedForward:
        mlp = layer.mlp
        norm = self.norm(layer.post_attention_layernorm)
        if not hasattr(mlp, "experts"):
            return self.dense(mlp, norm)
        shared_mlp = getattr(mlp, "shared_experts", None)
        shared = self.dense(shared_mlp, norm) if shared_mlp and shared_mlp.down_proj.in_features else None
        return Mixture(norm, self.experts(mlp.gate, mlp.experts), shared)

    def dense(self, mlp: Any, before: Norm, after: Norm | None = None) -> Dense:
        gate_up = self.linear(mlp.gate_proj, mlp.up_proj, norm=before, gated=True)
        return Dense(gate_up, Residual(self.linear(mlp.down_proj), after))


def _key_bias(attention: Any) -> Tensor | None:
    """The bias that is added to the keys just before their rotation, so not one that a norm follows."""
    if hasattr(attention, "k_norm"):
        return None
    projection = getattr(attention, "k_proj", None)
    return getattr(projection, "bias", None)
