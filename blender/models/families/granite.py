"""Dense Granite: Llama with factors on the embedding, the scores, each half of a layer and the logits."""

from dataclasses import replace
from typing import Any

from blender.kernels.interface import Norm
from blender.models.families.llama import Llama
from blender.models.layers import Dense, Residual


class Granite(Llama):
    model_types = ("granite",)

    @property
    def embedding_scale(self) -> float:
        return float(self.config.embedding_multiplier)

    def norm(self, module: Any) -> Norm:
        """The last one takes in the logits' factor."""
        norm = super().norm(module)
        return replace(norm, weight=norm.weight / self.config.logits_scaling) if module is self.decoder.norm else norm

    def attention_output(self, layer: Any) -> Residual:
        return replace(super().attention_output(layer), scale=self.config.residual_multiplier)

    def dense(self, mlp: Any, before: Norm, after: Norm | None = None) -> Dense:
        dense = super().dense(mlp, before, after)
        return replace(dense, down=replace(dense.down, scale=self.config.residual_multiplier))
