"""Phi-3, whose checkpoints have their projections stacked already."""

from typing import Any

from blender.kernels.interface import Linear, Norm
from blender.models.families.mistral import Mistral
from blender.models.layers import Dense, Residual


class Phi3(Mistral):
    model_types = ("phi3",)

    def qkv(self, attention: Any, norm: Norm) -> Linear:
        return self.linear(attention.qkv_proj, norm=norm)

    def dense(self, mlp: Any, before: Norm, after: Norm | None = None) -> Dense:
        gate_up = self.linear(mlp.gate_up_proj, norm=before, gated=True)
        return Dense(gate_up, Residual(self.linear(mlp.down_proj), after))
