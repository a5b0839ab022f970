"""Dense Granite: Llama with factors on the embedding, the scores, each half of a layer and the logits."""

from dataclasses import replace
from typing import Any

from blender.kernels.interface import Norm
from blender.models.families.llama import Llama
from blender.models.layers import Dense, FeedForward, Residual


class Granite(Llama):
    model_types: tuple[str, ...] = ("granite",)

    @property
    def embedding_scale(self) -> float:
        return float(self.config.embedding_multiplier)

    def norm(self, module: Any) -> Norm:
        """The last one takes in the logits' factor."""
        norm = super().norm(module)
        if module is self.decoder.norm:
            return replace(norm, weight=norm.weight / self.config.logits_scaling)
        return norm

    def attention_output(self, layer: Any) -> Residual:
        return replace(super().attention_output(layer), scale=self.config.residual_multiplier)

    def dense(self, mlp: Any, before: Norm, after: Norm | None = None) -> Dense:
        dense = super().dense(mlp, before, after)
        return replace(dense, down=replace(dense.down, scale=self.config.residual_multiplier))


class Granite4(Granite):
    """The dense models have the hybrids' type. Their only MLP is its shared expert, with gate and up stacked."""

    model_types = ("granitemoehybrid",)

    @classmethod
    def unsupported(cls, config: Any) -> list[str]:
        if set(config.layer_types) != {"full_attention"}:
            return ["Mamba in some layers"]
        if config.num_local_experts:
            return ["Granite's mixture of experts"]
        if config.position_embedding_type != "rope":
            return ["attention without rotary positions"]
        return super().unsupported(config)

    def feed_forward(self, layer: Any) -> FeedForward:
        mlp = layer.shared_mlp
        norm = self.norm(layer.post_attention_layernorm)
        down = Residual(self.linear(mlp.output_linear), scale=self.config.residual_multiplier)
        return Dense(self.linear(mlp.input_linear, norm=norm, gated=True), down)
