"""DeepSeek-V2 and V3, with multi-head latent attention (MLA)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blender.kernels.interface import Kernels, Linear, Norm, Rotation, Scoring
from blender.models.families.llama import Llama
from blender.models.layers import Attention, Residual
from blender.specs import CacheSpec


@dataclass(frozen=True)
class LatentAttention:
    """The matrices that would make each head's keys and values of the latent go to the queries and the output.

    key_maps: [heads, unrotated key width, latent]. value_maps: [heads, latent, value width].
    """

    kernels: Kernels
    norm: Norm
    to_queries: tuple[Linear, ...]
    to_kv: Linear
    latent_norm: Norm
    key_maps: Tensor
    value_maps: Tensor
    to_state: Residual

    def project(self, state: Tensor, int8: bool) -> tuple[Tensor, Tensor]:
        heads, unrotated, latent = self.key_maps.shape
        x = self.norm(state)
        kv = self.to_kv(x, int8=int8)[None]
        self.kernels.normalize(self.latent_norm, kv[:, :, :latent])
        for linear in self.to_queries:
            x = linear(x, int8=int8)
        queries = x.view(x.shape[0], heads, -1).transpose(0, 1)
        return torch.cat([queries[:, :, :unrotated] @ self.key_maps, queries[:, :, unrotated:]], dim=2), kv[None]

    def output(self, attended: Tensor, state: Tensor, int8: bool) -> None:
        values = attended.view(state.shape[0], len(self.value_maps), -1).transpose(0, 1) @ self.value_maps
        self.to_state(values.transpose(0, 1).flatten(1).contiguous(), state, int8)


def _rotary_order(config: Any) -> Tensor:
    """DeepSeek pairs neighbouring channels. Taken in this order they pair as everyone else's do, by halves."""
    channels = torch.arange(config.qk_rope_head_dim)
    return channels.view(-1, 2).T.flatten() if getattr(config, "rope_interleave", True) else channels


class DeepSeek(Llama):
    model_types = ("deepseek_v2", "deepseek_v3")
    unquantized = (*Llama.unquantized, "kv_b_proj.weight")

    @classmethod
    def spec(cls, attention: Any, longest: int) -> CacheSpec:
        width = attention.config.kv_lora_rank + attention.config.qk_rope_head_dim
        return CacheSpec(planes=1, kv_heads=1, width=width)

    @classmethod
    def scoring(cls, attention: Any) -> Scoring:
        return Scoring(scale=attention.scaling, value_width=attention.config.kv_lora_rank)

    @classmethod
    def stock_kv(cls, config: Any, keys: Tensor, values: Tensor) -> Tensor:
        """They are the latent and the rotary key. V3 reorders the rotary channels as we do, and V2 does not."""
        order = _rotary_order(config) if config.model_type == "deepseek_v2" else slice(None)
        return torch.cat([keys, values[..., order]], dim=3)

    def rotation(self, attention: Any) -> Rotation:
        return self.rotary_tables(start=self.config.kv_lora_rank)

    def attention(self, attention: Any, norm: Norm, output: Residual) -> Attention:
        config, kernels = self.config, self.kernels
        heads = config.num_attention_heads
        unrotated = config.qk_nope_head_dim
        latent = config.kv_lora_rank

        def rows(count: int, start: int) -> Tensor:
            """Those of `count` heads, each with its rotary channels, which begin at `start`, put in our order."""
            head = torch.cat([torch.arange(start), start + _rotary_order(config)])
            return (torch.arange(count)[:, None] * len(head) + head).flatten()

        query_rows = rows(heads, unrotated)
        if config.q_lora_rank is None:
            to_queries = [self.linear(attention.q_proj, rows=query_rows)]
        else:
            second = self.linear(attention.q_b_proj, norm=self.norm(attention.q_a_layernorm), rows=query_rows)
            to_queries = [self.linear(attention.q_a_proj), second]
        to_kv = self.linear(attention.kv_a_proj_with_mqa, rows=rows(1, latent))
        latent_norm = self.norm(attention.kv_a_layernorm)
        maps = attention.kv_b_proj.weight.to(kernels.device, kernels.activations, copy=True).view(heads, -1, latent)
        return LatentAttention(
            kernels=kernels,
            norm=norm,
            to_queries=tuple(to_queries),
            to_kv=to_kv,
            latent_norm=latent_norm,
            key_maps=maps[:, :unrotated],
            value_maps=maps[:, unrotated:].mT,
            to_state=output,
        )
