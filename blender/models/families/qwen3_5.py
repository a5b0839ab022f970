"""Qwen3.5 and Qwen3-Next, dense or with experts: three layers of Gated DeltaNet to each of gated attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blender.kernels.interface import DeltaInputs, DeltaRule, Linear, Norm
from blender.models.families.llama import Llama
from blender.models.layers import Attention, Batch, Dense, FeedForward, GroupedAttention, Layer, Mixture, Residual, feed
from blender.specs import CacheSpec


@dataclass(frozen=True)
class DeltaLayer:
    index: int
    rule: DeltaRule
    projections: tuple[Linear, ...]
    """One for each of the `DeltaInputs`."""
    is_tiled: bool
    output: Residual
    feed_forward: FeedForward

    def __call__(self, batch: Batch) -> None:
        inputs = DeltaInputs(*(linear(batch.state, int8=batch.int8) for linear in self.projections))
        mixed = batch.recur(self.index, self.rule, inputs)
        rows = mixed.shape[0]
        if rows:
            if self.is_tiled:
                mixed = mixed.view(rows, self.rule.key_heads, -1, self.rule.value_width).transpose(1, 2).flatten(1)
            self.output(mixed, batch.state, batch.int8)
            feed(self.feed_forward, batch)


@dataclass(frozen=True)
class GatedOutput:
    gate: Linear
    output: Residual

    def __call__(self, attended: Tensor, state: Tensor, int8: bool) -> None:
        self.output(self.gate(state, int8=int8).sigmoid_().mul_(attended), state, int8)


@dataclass(frozen=True)
class SharedExpert:
    """gate: [hidden], in float32."""

    norm: Norm
    gate: Tensor
    dense: Dense

    def __call__(self, state: Tensor, int8: bool) -> None:
        share = (self.norm(state).float() @ self.gate).sigmoid_()[:, None].to(state.dtype)
        state.addcmul_(self.dense.down.linear(self.dense.gate_up(state, int8=int8), int8=int8), share)


class Qwen35(Llama):
    model_types: tuple[str, ...] = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
    unquantized = (*Llama.unquantized, "conv1d.weight", "shared_expert_gate.weight")
    tables = ("in_proj_a.weight", "in_proj_b.weight", "in_proj_ba.weight")

    @classmethod
    def unsupported(cls, config: Any) -> list[str]:
        features = super().unsupported(config)
        if config.layer_types[-1:] != ["full_attention"]:
            features.append("a last layer without attention")
        if config.linear_key_head_dim % 16 != 0 or config.linear_value_head_dim % 16 != 0:
            features.append("recurrent heads whose width is no multiple of 16")
        if config.hidden_act != "silu":
            features.append("a convolution without SiLU")
        return features

    @classmethod
    def layer_spec(cls, layer: Any, longest: int) -> CacheSpec:
        net = getattr(layer, "linear_attn", None)
        if net is None:
            return super().layer_spec(layer, longest)
        return CacheSpec.delta_net(net.num_v_heads, net.head_k_dim, net.head_v_dim, net.conv_kernel_size)

    def norm(self, module: Any) -> Norm:
        return Norm(self.floats(module.weight) + 1, module.eps)

    def layer(self, layer: Any, spec: CacheSpec) -> Layer:
        if not spec.is_recurrent:
            return super().layer(layer, spec)
        net = layer.linear_attn
        projections = self.projections(net, self.norm(layer.input_layernorm))
        rule = DeltaRule(
            key_heads=net.num_k_heads,
            key_width=net.head_k_dim,
            taps=self.floats(net.conv1d.weight)[:, 0].T.contiguous(),
            decay_rates=self.floats(net.A_log).exp(),
            decay_bias=self.floats(net.dt_bias),
            norm=super().norm(net.norm),
        )
        return DeltaLayer(
            index=net.layer_idx,
            rule=rule,
            projections=projections,
            is_tiled=self.weights.has_tiled_heads,
            output=Residual(self.linear(net.out_proj)),
            feed_forward=self.feed_forward(layer),
        )

    def projections(self, net: Any, norm: Norm) -> tuple[Linear, ...]:
        """One for each of the `DeltaInputs`."""
        return (
            self.linear(net.in_proj_qkv, norm=norm),
            self.linear(net.in_proj_z, norm=norm),
            self.linear(net.in_proj_b, net.in_proj_a, norm=norm),
        )

    def attention(self, attention: Any, norm: Norm, output: Residual) -> Attention:
        """In `q_proj`, each head's query is followed by its gate."""
        heads = self.config.num_attention_heads
        width = attention.head_dim
        query_rows, gate_rows = torch.arange(2 * heads * width).view(heads, 2, width).transpose(0, 1).flatten(1)
        return GroupedAttention(
            kernels=self.kernels,
            heads=heads,
            width=width,
            qkv=self.linear(attention.q_proj, attention.k_proj, attention.v_proj, norm=norm, rows=query_rows),
            output=GatedOutput(self.linear(attention.q_proj, norm=norm, rows=gate_rows), output),
            norms=self.head_norms(attention),
        )

    def feed_forward(self, layer: Any) -> FeedForward:
        mlp = layer.mlp
        if not hasattr(mlp, "experts"):
            return super().feed_forward(layer)
        norm = self.norm(layer.post_attention_layernorm)
        gate = self.floats(mlp.shared_expert_gate.weight)[0]
        shared = SharedExpert(norm, gate, self.dense(mlp.shared_expert, norm))
        return Mixture(norm, self.experts(mlp.gate, mlp.experts), shared)


def interleaved_rows(net: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Qwen3-Next keeps each key head's rows together. These are those of `DeltaInputs`' three parts."""
    group = net.num_v_heads // net.num_k_heads

    def split(*sizes: int) -> list[Tensor]:
        rows = torch.arange(net.num_k_heads * sum(sizes)).view(net.num_k_heads, -1)
        return [part.flatten() for part in rows.split(sizes, dim=1)]

    *qkv, gates = split(net.head_k_dim, net.head_k_dim, group * net.head_v_dim, group * net.head_v_dim)
    return torch.cat(qkv), gates, torch.cat(split(group, group))


class Qwen3Next(Qwen35):
    model_types = ("qwen3_next",)

    def projections(self, net: Any, norm: Norm) -> tuple[Linear, ...]:
        parts = zip((net.in_proj_qkvz, net.in_proj_qkvz, net.in_proj_ba), interleaved_rows(net), strict=True)
        return tuple(self.linear(linear, norm=norm, rows=rows) for linear, rows in parts)
