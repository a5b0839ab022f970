"""A layer's two halves, up to where attention meets the cache. Each starts from the rows' state: [rows, hidden]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from blender.kernels.interface import Gate, GroupedLinear, Kernels, Linear, Norm
from blender.kernels.plain import gated

_MLP_ROWS = 1536  # bounds the widest temporary, whatever the prompt's length
_MLP_ROWS_ELSEWHERE = 8192


@dataclass(frozen=True)
class SideBySide:
    """In place of one stacked layer, for matrices of different forms."""

    linears: tuple[Linear, ...]
    gate: Gate | None

    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        y = gated(torch.cat([linear(x, int8=int8) for linear in self.linears], dim=1), self.gate)
        return y if onto is None else onto.add_(y)


@dataclass(frozen=True)
class Closing:
    """A linear layer whose result is added to the state. Gemma normalises it first."""

    linear: Linear
    norm: Norm | None = None

    def __call__(self, x: Tensor, state: Tensor, int8: bool) -> None:
        if self.norm:
            state += self.norm(self.linear(x, int8=int8))
        else:
            self.linear(x, onto=state, int8=int8)


class Attention(Protocol):
    """Queries are apart from KV, because a row may be needed for its KV and for nothing more. Neither is rotated."""

    def kv(self, state: Tensor, int8: bool) -> Tensor:
        """[planes, kv_heads, rows, width]."""

    def queries(self, state: Tensor, int8: bool) -> Tensor:
        """[heads, rows, width]."""

    def absorb(self, attended: Tensor, state: Tensor, int8: bool) -> None:
        """Adds what attended: [rows, heads * value width] gives to the state."""


@dataclass(frozen=True)
class GroupedAttention:
    kernels: Kernels
    width: int
    to_queries: Linear
    to_kv: Linear
    closing: Closing
    query_norm: Norm | None
    key_norm: Norm | None

    def kv(self, state: Tensor, int8: bool) -> Tensor:
        kv = self.to_kv(state, int8=int8).view(state.shape[0], 2, -1, self.width).permute(1, 2, 0, 3)
        if self.key_norm:
            self.kernels.normalize(self.key_norm, kv[0])
        return kv

    def queries(self, state: Tensor, int8: bool) -> Tensor:
        queries = self.to_queries(state, int8=int8).view(state.shape[0], -1, self.width).transpose(0, 1)
        if self.query_norm:
            self.kernels.normalize(self.query_norm, queries)
        return queries

    def absorb(self, attended: Tensor, state: Tensor, int8: bool) -> None:
        self.closing(attended, state, int8)


@dataclass(frozen=True)
class LatentAttention:
    """MLA. The matrices that would make each head's keys and values of the latent go to the queries and the output.

    key_maps: [heads, unrotated key width, latent]. value_maps: [heads, latent, value width].
    """

    kernels: Kernels
    to_queries: tuple[Linear, ...]
    to_kv: Linear
    latent_norm: Norm
    key_maps: Tensor
    value_maps: Tensor
    closing: Closing

    def kv(self, state: Tensor, int8: bool) -> Tensor:
        kv = self.to_kv(state, int8=int8)[None]
        self.kernels.normalize(self.latent_norm, kv[:, :, : self.key_maps.shape[2]])
        return kv[None]

    def queries(self, state: Tensor, int8: bool) -> Tensor:
        for linear in self.to_queries:
            state = linear(state, int8=int8)
        heads, unrotated, _ = self.key_maps.shape
        queries = state.view(state.shape[0], heads, -1).transpose(0, 1)
        return torch.cat([queries[:, :, :unrotated] @ self.key_maps, queries[:, :, unrotated:]], dim=2)

    def absorb(self, attended: Tensor, state: Tensor, int8: bool) -> None:
        values = attended.view(state.shape[0], len(self.value_maps), -1).transpose(0, 1) @ self.value_maps
        self.closing(values.transpose(0, 1).flatten(1).contiguous(), state, int8)


class FeedForward(Protocol):
    def __call__(self, state: Tensor, int8: bool) -> None:
        """Adds its result to the state."""


def _bounded(state: Tensor) -> tuple[Tensor, ...]:
    most = _MLP_ROWS if state.is_cpu else _MLP_ROWS_ELSEWHERE
    return state.split(most) if state.shape[0] > most else (state,)


@dataclass(frozen=True)
class Dense:
    gate_up: Linear
    closing: Closing

    def __call__(self, state: Tensor, int8: bool) -> None:
        for part in _bounded(state):
            self.closing(self.gate_up(part, int8=int8), part, int8)


@dataclass(frozen=True)
class Experts:
    norm: Norm
    router: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
    """The model's own module, in float32. It gives logits, and each row's weights and experts: [rows, top k]."""
    experts: int
    gate_up: GroupedLinear
    down: GroupedLinear
    shared: Dense | None

    def __call__(self, state: Tensor, int8: bool) -> None:
        for part in _bounded(state):
            x = self.norm(part)
            _, weights, numbers = self.router(x.float())
            ascending, order = numbers.flatten().sort(stable=True)
            # Unlike a count, a search has a size that the host knows without asking the device.
            every = torch.arange(self.experts, device=x.device)
            ends = torch.searchsorted(ascending, every, right=True, out_int32=True)
            y = self.down(self.gate_up(x[order // numbers.shape[1]], ends, int8=int8), ends, int8=int8)
            routed = (y[order.argsort()].unflatten(0, numbers.shape) * weights[:, :, None]).sum(1)
            if self.shared:
                self.shared(part, int8)
            part += routed
