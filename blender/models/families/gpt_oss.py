"""gpt-oss: attention sinks, and experts with biases and a clamped gate."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from blender.kernels.interface import GroupedLinear, Projection, Scoring
from blender.models.families.llama import Llama
from blender.models.layers import Experts, FeedForward, Mixture


@dataclass(frozen=True)
class ClampedExperts(Experts):
    """Gate and up columns alternate. The biases are [experts, outputs]."""

    gate_up_bias: Tensor
    down_bias: Tensor
    alpha: float
    limit: float

    def through(self, x: Tensor, numbers: Tensor, ends: Tensor, int8: bool) -> Tensor:
        both = self.gate_up(x, ends, int8=int8) + self.gate_up_bias[numbers]
        gate = both[:, ::2].clamp(max=self.limit)
        up = both[:, 1::2].clamp(-self.limit, self.limit)
        hidden = (up + 1) * gate * (self.alpha * gate).sigmoid()
        return self.down(hidden.to(x.dtype), ends, int8=int8) + self.down_bias[numbers]


class GptOss(Llama):
    model_types = ("gpt_oss",)
    unquantized = ("router.weight", "_proj_bias")
    transposed = ("experts.gate_up_proj", "experts.down_proj")

    @classmethod
    def scoring(cls, attention: Any) -> Scoring:
        return replace(super().scoring(attention), sinks=tuple(attention.sinks.tolist()))

    def turns(self, positions: Tensor, kind: tuple[str, ...]) -> list[Tensor]:
        """Its tables have each frequency once."""
        return [table[0].to(self.kernels.device) for table in self.decoder.rotary_emb(positions.float(), positions)]

    def feed_forward(self, layer: Any) -> FeedForward:
        source = layer.mlp.experts
        count = self.config.num_local_experts

        def grouped(weight: Tensor) -> GroupedLinear:
            return self.grouped([Projection(self.weights.matrix(weight, expert)) for expert in range(count)])

        experts = ClampedExperts(
            gate_up=grouped(source.gate_up_proj),
            down=grouped(source.down_proj),
            gate_up_bias=self.floats(source.gate_up_proj_bias),
            down_bias=self.floats(source.down_proj_bias),
            router=self.router(layer.mlp.router),
            count=count,
            alpha=source.alpha,
            limit=source.limit,
        )
        return Mixture(self.norm(layer.post_attention_layernorm), experts, shared=None)
