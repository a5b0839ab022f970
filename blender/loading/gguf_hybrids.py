"""Qwen3.5 and Qwen3-Next from GGUF, whose converters join and order the recurrent layers' rows in several ways."""

from functools import cached_property
from typing import Any

import gguf
import torch
from torch import Tensor

from blender.kernels.blocks import Matrix, widen
from blender.loading.gguf_weights import GgufWeights
from blender.models.families.qwen3_5 import interleaved_rows

_INTERLEAVED = ("ssm_in.weight", "ssm_ba.weight")
_PLACES = {
    "in_proj_qkv.weight": ("attn_qkv.weight", "attn_qkv_gate.weight", "ssm_in.weight"),
    "in_proj_z.weight": ("attn_gate.weight", "attn_qkv_gate.weight", "ssm_in.weight"),
    "in_proj_b.weight": ("ssm_beta.weight", "ssm_beta_alpha.weight", "ssm_ba.weight"),
    "in_proj_a.weight": ("ssm_alpha.weight", "ssm_beta_alpha.weight", "ssm_ba.weight"),
    "dt_bias": ("ssm_dt.bias",),
}
"""Where a weight may be: alone, in one tensor with another, or interleaved with that one by key head."""
_SECOND = ("in_proj_z.weight", "in_proj_a.weight")
_ENDING_IN_VALUES = ("in_proj_qkv.weight", "in_proj_z.weight", "conv1d.weight")
_BY_HEAD = ("in_proj_b.weight", "in_proj_a.weight", "dt_bias", "A_log")


class HybridGgufWeights(GgufWeights):
    @cached_property
    def _net(self) -> Any:
        return next(layer.linear_attn for layer in self.source.get_decoder().layers if hasattr(layer, "linear_attn"))

    @property
    def has_tiled_heads(self) -> bool:
        """Its other weights are put back in order. A quantised matrix's columns cannot be."""
        return self._architecture != "qwen3next" and bool(self._net.num_v_heads > self._net.num_k_heads)

    def _names_in_file(self, name: str) -> list[str]:
        places = next((places for end, places in _PLACES.items() if name.endswith(end)), ())
        for place in places:
            layer = name.split(".")[2]
            if f"blk.{layer}.{place}" in self._file.tensors:
                return [f"blk.{layer}.{place}"]
        return super()._names_in_file(name)

    def _fits(self, name: str, weight: Tensor, tensor: gguf.ReaderTensor, parts: int) -> bool:
        if not tensor.name.endswith(("attn_qkv_gate.weight", "ssm_beta_alpha.weight", *_INTERLEAVED)):
            return super()._fits(name, weight, tensor, parts)
        rows = self._net.conv_dim + self._net.value_dim if name.endswith(_ENDING_IN_VALUES) else 2 * len(weight)
        return list(tensor.shape) == [weight.shape[1], rows]

    def _is_needless(self, name_in_file: str) -> bool:
        """The layers past the model's last are for multi-token prediction."""
        kind, _, rest = name_in_file.partition(".")
        number, _, _ = rest.partition(".")
        return kind == "blk" and number.isdecimal() and int(number) >= self.source.config.num_hidden_layers

    def _read(self, name: str, weight: Tensor, expert: int | None) -> Matrix:
        found = super()._read(name, weight, expert)
        net = self._net
        if self._tensors[name][0].name.endswith(_INTERLEAVED):
            qkv, gates, steps = interleaved_rows(net)
            found = found[torch.cat([qkv, gates]) if name.endswith(_ENDING_IN_VALUES) else steps]
        if name.endswith((*_ENDING_IN_VALUES, *_BY_HEAD)):
            rows = torch.arange(len(found))
            rows = rows[-len(weight) :] if name.endswith(_SECOND) else rows[: len(weight)]
            shared, own = rows.tensor_split([-net.num_v_heads if name.endswith(_BY_HEAD) else -net.value_dim])
            found = found[torch.cat([shared, self._in_groups(own)])]
        if self.is_matrix(name, weight):
            return found
        small = widen(found).float().view(weight.shape)
        if name.endswith("A_log"):
            return small.neg().log()
        if name.endswith("norm.weight") and "linear_attn" not in name:
            return small - 1  # transformers adds this itself
        return small

    def _in_groups(self, values: Tensor) -> Tensor:
        """Orders the last dimension, of all value heads in the file's order, as transformers has them."""
        if not self.has_tiled_heads:
            return values
        tiled = values.unflatten(-1, (self._net.num_v_heads // self._net.num_k_heads, self._net.num_k_heads, -1))
        return torch.flatten(tiled.transpose(-3, -2), -3)

    def _widened(self, weight: Tensor) -> Tensor:
        wide = super()._widened(weight)
        return self._in_groups(wide) if self._names[id(weight)].endswith("out_proj.weight") else wide
