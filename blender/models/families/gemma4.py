"""Gemma 4's text model: head widths that differ by layer, shared KV, per-layer inputs, and experts beside the MLP."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn.functional import gelu

from blender.kernels.blocks import Matrix, columns_of, widen
from blender.kernels.interface import Embedding, Linear, Norm, Projection
from blender.models.assembler import Matrices
from blender.models.families.gemma import Gemma3
from blender.models.layers import Batch, DecoderLayer, Experts, FeedForward, Residual
from blender.specs import CacheSpec


@dataclass(frozen=True)
class PerLayerInput:
    """A layer's own embedding of each token, mixed with a projection of the common one, gates a last small MLP."""

    common: Embedding
    projection: Linear
    norm: Norm
    own: Embedding
    gate: Linear
    output: Residual

    def __call__(self, tokens: Tensor, state: Tensor, int8: bool) -> None:
        own = self.own[tokens]
        projected = self.projection(self.common[tokens].to(state.dtype))
        inputs = self.norm(projected).add_(own, alpha=own.shape[1] ** 0.5).mul_(0.5**0.5)
        self.output(gelu(self.gate(state, int8=int8), approximate="tanh").mul_(inputs), state, int8)


@dataclass(frozen=True)
class Gemma4Layer(DecoderLayer):
    per_layer_input: PerLayerInput | None
    scale: float

    def __call__(self, batch: Batch) -> None:
        super().__call__(batch)
        if self.per_layer_input and batch.state.shape[0]:
            self.per_layer_input(batch.tokens, batch.state, batch.int8)
        batch.state.mul_(self.scale)


@dataclass(frozen=True)
class DenseAndExperts:
    gate_up: Linear
    down: Linear
    experts: Experts
    before_experts: Norm
    after_dense: Norm
    after_experts: Norm
    after_both: Norm

    def __call__(self, state: Tensor, int8: bool) -> None:
        dense = self.down(self.gate_up(state, int8=int8), int8=int8)
        routed = self.experts(self.before_experts(state), state, int8)
        state += self.after_both(self.after_dense(dense) + self.after_experts(routed))


class Gemma4(Gemma3):
    model_types = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
    rope_types = (*Gemma3.rope_types, "proportional")
    unquantized = ("router.proj.weight", "per_layer_model_projection.weight")
    tables = ("embed_tokens_per_layer.weight",)

    @classmethod
    def unsupported(cls, config: Any) -> list[str]:
        features = super().unsupported(config)
        if getattr(config, "hidden_size_per_layer_input", 0) and "gelu" not in config.hidden_activation:
            features.append("per-layer inputs without GELU")
        if config.num_kv_shared_layers == config.num_hidden_layers:
            features.append("the KV of another model")
        return features

    @classmethod
    def active_experts(cls, config: Any) -> int:
        return int(config.top_k_experts)

    @classmethod
    def spec(cls, attention: Any, longest: int) -> CacheSpec:
        """The last layers each read the KV of the last layer of their kind that keeps any."""
        spec = super().spec(attention, longest)
        if not attention.is_kv_shared_layer:
            return spec
        config = attention.config
        kinds = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
        source = max(layer for layer, kind in enumerate(kinds) if kind == attention.layer_type)
        return replace(spec, source=source)

    @classmethod
    def stock_inputs(cls, weights: Matrices, tokens: Tensor) -> dict[str, Tensor]:
        decoder = weights.source.get_decoder()
        table = getattr(decoder, "embed_tokens_per_layer", None)
        if table is None:
            return {}
        rows = widen(weights.matrix(table.weight)[tokens[0]]).to(table.weight.dtype) * table.scalar_embed_scale
        return {"per_layer_inputs": rows.view(*tokens.shape, decoder.config.num_hidden_layers, -1)}

    @cached_property
    def _per_layer_table(self) -> Matrix:
        return self.weights.matrix(self.decoder.embed_tokens_per_layer.weight)

    @property
    def logit_cap(self) -> float | None:
        return getattr(self.config, "final_logit_softcapping", None)

    def norm(self, module: Any) -> Norm:
        return Norm(self.floats(module.weight), module.variance_epsilon)

    def layer(self, layer: Any, spec: CacheSpec) -> DecoderLayer:
        inputs = self._per_layer_input(layer) if hasattr(layer, "per_layer_input_gate") else None
        plain = super().layer(layer, spec)
        return Gemma4Layer(**vars(plain), per_layer_input=inputs, scale=float(layer.layer_scalar))

    def _per_layer_input(self, layer: Any) -> PerLayerInput:
        """The embedding's scale and the projection's cancel out."""
        decoder = self.decoder
        width = layer.hidden_size_per_layer_input
        channels = slice(layer.layer_idx * width, (layer.layer_idx + 1) * width)
        return PerLayerInput(
            common=self.embedding,
            projection=self.kernels.linear(Projection(decoder.per_layer_model_projection.weight[channels].clone())),
            norm=self.norm(decoder.per_layer_projection_norm),
            own=self.kernels.embedding(columns_of(self._per_layer_table, channels)),
            gate=self.linear(layer.per_layer_input_gate),
            output=Residual(self.linear(layer.per_layer_projection), self.norm(layer.post_per_layer_input_norm)),
        )

    def qkv(self, attention: Any, norm: Norm) -> Linear:
        if attention.is_kv_shared_layer:
            return self.linear(attention.q_proj, norm=norm)
        return self.linear(attention.q_proj, attention.k_proj, attention.v_proj or attention.k_proj, norm=norm)

    def head_norms(self, attention: Any) -> tuple[Norm, ...]:
        queries = self.norm(attention.q_norm)
        if attention.is_kv_shared_layer:
            return (queries,)
        keys = self.norm(attention.k_norm)
        values = replace(queries, weight=queries.weight.new_ones(attention.head_dim))
        return queries, keys, values

    def feed_forward(self, layer: Any) -> FeedForward:
        if not hasattr(layer, "experts"):
            return super().feed_forward(layer)
        mlp = layer.mlp
        before = self.norm(layer.pre_feedforward_layernorm)
        return DenseAndExperts(
            gate_up=self.linear(mlp.gate_proj, mlp.up_proj, norm=before, gated=True),
            down=self.linear(mlp.down_proj),
            experts=self.experts(layer.router, layer.experts),
            before_experts=self.norm(layer.pre_feedforward_layernorm_2),
            after_dense=self.norm(layer.post_feedforward_layernorm_1),
            after_experts=self.norm(layer.post_feedforward_layernorm_2),
            after_both=self.norm(layer.post_feedforward_layernorm),
        )
