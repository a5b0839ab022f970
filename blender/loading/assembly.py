"""Reads what the runner needs from transformers' modules. Every difference between model families is in this file."""

import copy
from typing import Any, cast

import torch
from torch import Tensor

from blender.kernels.blocks import are_alike, stack
from blender.kernels.interface import (
    Embedding,
    Gate,
    GroupedLinear,
    Kernels,
    Linear,
    Norm,
    Projection,
    Rotation,
    Scoring,
)
from blender.loading.weights import Weights
from blender.models.model import Geometry, Layer
from blender.models.sublayers import (
    Attention,
    Closing,
    Dense,
    Experts,
    FeedForward,
    GroupedAttention,
    LatentAttention,
    SideBySide,
)
from blender.specs import CacheSpec

GATES: dict[str, Gate] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
_ONE_WINDOW_FOR_ALL_LAYERS = ("mistral", "mixtral", "phi3")
_POSITIONS_AT_ONCE = 1 << 15


def activation_of(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def _is_latent(attention: Any) -> bool:
    return hasattr(attention, "kv_a_proj_with_mqa")


def geometry_of(decoder: Any) -> Geometry:
    config, last = decoder.config, decoder.layers[-1]
    window, rope = config.max_position_embeddings, config.rope_parameters
    if rope.get("rope_type") == "longrope":  # past this length all frequencies change, and so would every key
        window = rope["original_max_position_embeddings"]
    idle = 0
    if experts := getattr(last.mlp, "experts", None):
        idle = sum(weight[config.num_experts_per_tok :].numel() for weight in experts.parameters())
    specs = tuple(_spec(layer.self_attn, window) for layer in decoder.layers)
    return Geometry(
        specs, config.num_attention_heads, window, sum(weight.numel() for weight in last.parameters()) - idle
    )


def _spec(attention: Any, longest: int) -> CacheSpec:
    config = attention.config
    if _is_latent(attention):
        return CacheSpec(1, 1, config.kv_lora_rank + config.qk_rope_head_dim)
    window = getattr(config if config.model_type in _ONE_WINDOW_FOR_ALL_LAYERS else attention, "sliding_window", None)
    return CacheSpec(2, config.num_key_value_heads, attention.head_dim, window if window and window < longest else None)


def scoring_of(attention: Any) -> Scoring:
    config = attention.config
    cap = config.attn_logit_softcapping if config.model_type == "gemma2" else None  # Gemma 3 has the field, unused
    return Scoring(attention.scaling, config.kv_lora_rank if _is_latent(attention) else attention.head_dim, cap)


def rotary_order(config: Any) -> Tensor:
    """DeepSeek pairs neighbouring channels. Taken in this order they pair as everyone else's do, by halves."""
    channels = torch.arange(config.qk_rope_head_dim)
    return channels.view(-1, 2).T.flatten() if getattr(config, "rope_interleave", True) else channels


class Assembler:
    def __init__(self, weights: Weights, kernels: Kernels, window: int, *, int8: bool) -> None:
        self._weights, self._decoder, self._kernels = weights, weights.source.get_decoder(), kernels
        self._config, self._window, self._int8 = self._decoder.config, window, int8
        self._gate = GATES[activation_of(self._config)]
        self._rotations: dict[tuple[str, ...], Rotation] = {}

    def ends(self) -> tuple[Embedding, Linear]:
        """The embedding and the head. If they are tied, a quantised head serves as both."""
        source, table = self._weights.source.lm_head, self._decoder.embed_tokens.weight
        matrix = self._weights.matrix(source.weight)
        head = self._kernels.linear(Projection(stack([matrix]), source.bias, self._norm(self._decoder.norm)))
        self._weights.release()
        if table is not source.weight:
            return self._kernels.embedding(self._weights.matrix(table)), head
        return head if isinstance(head, Embedding) else self._kernels.embedding(matrix), head

    def layer(self, source: Any) -> Layer:
        self._weights.release()
        between, before, after = (
            self._norm(getattr(source, f"{place}_layernorm", None))
            for place in ("post_attention", "pre_feedforward", "post_feedforward")
        )
        attention = source.self_attn
        closing = Closing(self._linear(attention.o_proj), between if before else None)
        build = self._latent if _is_latent(attention) else self._grouped
        return Layer(
            build(attention, self._norm(source.input_layernorm), closing),
            self._rotation(attention) if getattr(attention, "use_rope", True) else None,
            scoring_of(attention),
            self._feed_forward(source.mlp, before or between, after),
            self._key_bias(attention),
        )

    def _norm(self, module: Any) -> Norm | None:
        if module is None:
            return None
        weight = module.weight.to(self._kernels.device, torch.float32, copy=True)
        if self._config.model_type.startswith("gemma"):
            return Norm(weight + 1, module.eps)
        return Norm(weight, module.variance_epsilon)

    def _linear(
        self, *linears: Any, norm: Norm | None = None, gated: bool = False, rows: Tensor | None = None
    ) -> Linear:
        """Stacks the layers' outputs, and takes `rows` of them."""
        matrices, gate = [self._weights.matrix(linear.weight) for linear in linears], self._gate if gated else None
        biases = [linear.bias for linear in linears]
        if are_alike(matrices):
            matrix, bias = stack(matrices), None if biases[0] is None else torch.cat(biases)
            if rows is not None:
                matrix, bias = matrix[rows], None if bias is None else bias[rows]
            return self._kernels.linear(Projection(matrix, bias, norm, gate), int8=self._int8)
        each = (Projection(stack([matrix]), bias, norm) for matrix, bias in zip(matrices, biases, strict=True))
        return SideBySide(tuple(self._kernels.linear(one, int8=self._int8) for one in each), gate)

    def _key_bias(self, attention: Any) -> Tensor | None:
        bias = getattr(getattr(attention, "k_proj", None), "bias", None)
        if bias is None or hasattr(attention, "k_norm"):
            return None
        return cast(Tensor, bias.to(self._kernels.device, torch.float32, copy=True).view(-1, 1, attention.head_dim))

    def _rotation(self, attention: Any) -> Rotation:
        """The tables carry YaRN's scale. A stored key has never met them, so it is scaled once, where it is placed."""
        kind = (attention.layer_type,) if self._config.model_type == "gemma3_text" else ()
        if kind not in self._rotations:
            positions = torch.arange(self._window, device=self._decoder.norm.weight.device)
            parts = (self._turns(some[None], kind) for some in positions.split(_POSITIONS_AT_ONCE))
            cos, sin = map(torch.cat, zip(*parts, strict=True))
            self._rotations[kind] = Rotation(cos, sin, self._config.kv_lora_rank if _is_latent(attention) else 0)
        return self._rotations[kind]

    def _turns(self, positions: Tensor, kind: tuple[str, ...]) -> list[Tensor]:
        found = self._decoder.rotary_emb(positions.float(), positions, *kind)
        tables = (found.real, found.imag) if isinstance(found, Tensor) else (one.chunk(2, -1)[0] for one in found)
        return [table[0].contiguous().to(self._kernels.device) for table in tables]

    def _grouped(self, source: Any, norm: Norm | None, closing: Closing) -> Attention:
        if hasattr(source, "qkv_proj"):
            size = self._config.num_attention_heads * source.head_dim
            parts = torch.arange(source.qkv_proj.out_features).tensor_split([size])
            queries, kv = (self._linear(source.qkv_proj, norm=norm, rows=rows) for rows in parts)
        else:
            queries, kv = self._linear(source.q_proj, norm=norm), self._linear(source.k_proj, source.v_proj, norm=norm)
        query_norm, key_norm = (self._norm(getattr(source, name, None)) for name in ("q_norm", "k_norm"))
        return GroupedAttention(self._kernels, source.head_dim, queries, kv, closing, query_norm, key_norm)

    def _latent(self, source: Any, norm: Norm | None, closing: Closing) -> Attention:
        config, kernels = self._config, self._kernels
        heads, unrotated, latent = config.num_attention_heads, config.qk_nope_head_dim, config.kv_lora_rank

        def rows(count: int, start: int) -> Tensor:
            one = torch.cat([torch.arange(start), start + rotary_order(config)])
            return (torch.arange(count)[:, None] * len(one) + one).flatten()

        if config.q_lora_rank is None:
            queries = [self._linear(source.q_proj, norm=norm, rows=rows(heads, unrotated))]
        else:
            second = self._linear(source.q_b_proj, norm=self._norm(source.q_a_layernorm), rows=rows(heads, unrotated))
            queries = [self._linear(source.q_a_proj, norm=norm), second]
        kv = self._linear(source.kv_a_proj_with_mqa, norm=norm, rows=rows(1, latent))
        maps = source.kv_b_proj.weight.to(kernels.device, kernels.activations, copy=True).view(heads, -1, latent)
        latent_norm = cast(Norm, self._norm(source.kv_a_layernorm))
        return LatentAttention(
            kernels, tuple(queries), kv, latent_norm, maps[:, :unrotated], maps[:, unrotated:].mT, closing
        )

    def _dense(self, source: Any, before: Norm | None, after: Norm | None) -> Dense:
        gate_up = [source.gate_up_proj] if hasattr(source, "gate_up_proj") else [source.gate_proj, source.up_proj]
        return Dense(self._linear(*gate_up, norm=before, gated=True), Closing(self._linear(source.down_proj), after))

    def _feed_forward(self, source: Any, before: Norm | None, after: Norm | None) -> FeedForward:
        if not hasattr(source, "experts"):
            return self._dense(source, before, after)

        def grouped(weight: Tensor, gate: Gate | None) -> GroupedLinear:
            each = [Projection(self._weights.matrix(weight, expert), gate=gate) for expert in range(len(weight))]
            return self._kernels.grouped_linear(each, int8=self._int8)

        shared = getattr(source, "shared_experts", None)
        return Experts(
            cast(Norm, before),
            copy.deepcopy(source.gate).to(self._kernels.device, torch.float32),
            len(source.experts.down_proj),
            grouped(source.experts.gate_up_proj, self._gate),
            grouped(source.experts.down_proj, None),
            self._dense(shared, before, None) if shared and shared.down_proj.in_features else None,
        )
