"""Gemma 2 and 3, which have a norm after each half of a layer too."""

from dataclasses import replace
from typing import Any

from blender.kernels.interface import Norm, Rotation, Scoring
from blender.models.families.llama import Llama
from blender.models.layers import FeedForward, Residual


class Gemma3(Llama):
    model_types: tuple[str, ...] = ("gemma3", "gemma3_text")

    def norm(self, module: Any) -> Norm:
        return Norm(self.floats(module.weight) + 1, module.eps)

    def attention_output(self, layer: Any) -> Residual:
        return Residual(self.linear(layer.self_attn.o_proj), self.norm(layer.post_attention_layernorm))

    def rotation(self, attention: Any) -> Rotation:
        return self.rotary_tables(attention.layer_type)

    def feed_forward(self, layer: Any) -> FeedForward:
        before = self.norm(layer.pre_feedforward_layernorm)
        after = self.norm(layer.post_feedforward_layernorm)
        return self.dense(layer.mlp, before, after)


class Gemma2(Gemma3):
    model_types = ("gemma2",)

    @classmethod
    def scoring(cls, attention: Any) -> Scoring:
        return replace(super().scoring(attention), cap=attention.config.attn_logit_softcapping)

    def rotation(self, attention: Any) -> Rotation:
        return self.rotary_tables()
