"""The layers that families share. Each adds its result to the rows' state in place: [rows, hidden]."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from blender.kernels.interface import (
    DeltaInputs,
    DeltaRule,
    Gate,
    GroupedLinear,
    Kernels,
    Linear,
    Norm,
    Rotation,
    Scoring,
)
from blender.kernels.plain import gated
from blender.specs import CacheSpec

_MLP_ROWS = 1536  # bounds the widest temporary, whatever the prompt's length
_MLP_ROWS_ELSEWHERE = 8192

FeedForward = Callable[[Tensor, bool], None]
"""It takes the state, and whether int8 arithmetic is permitted."""


class Batch(Protocol):
    """The rows in a layer, whichever sequences they belong to. tokens: [rows], on the device."""

    tokens: Tensor
    state: Tensor
    int8: bool

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        """Puts the KV in the caches, and returns [rows, heads * value width]. It may drop some rows, or all."""

    def recur(self, layer: int, rule: DeltaRule, inputs: DeltaInputs) -> Tensor:
        """Takes the rows through the caches' recurrent states, and returns [rows, heads * value width]."""


Layer = Callable[[Batch], None]


def feed(feed_forward: FeedForward, batch: Batch) -> None:
    """Takes the batch through the feed-forward half of a layer, in parts if it has many rows."""
    state = batch.state
    most_rows = _MLP_ROWS if state.is_cpu else _MLP_ROWS_ELSEWHERE
    parts = state.split(most_rows) if state.shape[0] > most_rows else (state,)
    for part in parts:
        feed_forward(part, batch.int8)


class Attention(Protocol):
    def project(self, state: Tensor, int8: bool) -> tuple[Tensor, Tensor | None]:
        """Queries: [heads, rows, width], and KV if it has its own: [planes, kv_heads, rows, width]. None is rotated."""

    @property
    def output(self) -> Callable[[Tensor, Tensor, bool], None]:
        """Adds what has been attended to the state."""


@dataclass(frozen=True)
class DecoderLayer:
    index: int
    spec: CacheSpec
    attention: Attention
    rotation: Rotation | None
    scoring: Scoring
    feed_forward: FeedForward
    key_bias: Tensor | None
    """[kv_heads, 1, width] in float32, if one is added to the keys just before their rotation."""
    query_rotation: Rotation | None = field(default=None, kw_only=True)
    """If it is not that of the keys."""

    def __call__(self, batch: Batch) -> None:
        attended = batch.attend(self.index, *self.attention.project(batch.state, batch.int8))
        if attended.shape[0]:
            self.attention.output(attended, batch.state, batch.int8)
            feed(self.feed_forward, batch)


@dataclass(frozen=True)
class SideBySide:
    """In place of one stacked layer, for matrices of different forms."""

    linears: tuple[Linear, ...]
    gate: Gate | None

    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        y = gated(torch.cat([linear(x, int8=int8) for linear in self.linears], dim=1), self.gate)
        return y if onto is None else onto.add_(y)


@dataclass(frozen=True)
class Residual:
    """A linear layer whose result is added to the state. Gemma normalises it first, and Granite scales it."""

    linear: Linear
    norm: Norm | None = None
    scale: float = 1

    def __call__(self, x: Tensor, state: Tensor, int8: bool) -> None:
        if self.norm or self.scale != 1:
            y = self.linear(x, int8=int8)
            state.add_(self.norm(y) if self.norm else y, alpha=self.scale)
        else:
            self.linear(x, onto=state, int8=int8)


@dataclass(frozen=True)
class GroupedAttention:
    kernels: Kernels
    heads: int
    width: int
    qkv: Linear
    output: Callable[[Tensor, Tensor, bool], None]
    norms: tuple[Norm, ...]
    """Of the queries, the keys and the values, as far as they have any."""

    def project(self, state: Tensor, int8: bool) -> tuple[Tensor, Tensor | None]:
        heads = self.qkv(state, int8=int8).view(state.shape[0], -1, self.width).transpose(0, 1)
        queries = heads[: self.heads]
        kv_heads = (heads.shape[0] - self.heads) // 2
        kv = heads[self.heads :].view(2, kv_heads, state.shape[0], self.width)
        if self.norms:
            for norm, part in zip(self.norms, (queries, *kv), strict=False):
                self.kernels.normalize(norm, part)
        return queries, (kv if kv_heads else None)


@dataclass(frozen=True)
class Dense:
    gate_up: Linear
    down: Residual

    def __call__(self, state: Tensor, int8: bool) -> None:
        self.down(self.gate_up(state, int8=int8), state, int8)


@dataclass(frozen=True)
class Experts:
    router: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
    """The model's own module, in float32. It gives logits, and each row's weights and experts: [rows, top k]."""
    count: int
    gate_up: GroupedLinear
    down: GroupedLinear

    def __call__(self, x: Tensor, routed_by: Tensor, int8: bool) -> Tensor:
        _, weights, numbers = self.router(routed_by.float())
        ascending, order = numbers.flatten().sort(stable=True)
        # Unlike a count, a search has a size that the host knows without asking the device.
        ends = torch.searchsorted(ascending, torch.arange(self.count, device=x.device), right=True, out_int32=True)
        y = self.through(x[order // numbers.shape[1]], ascending, ends, int8)
        mixed: Tensor = (y[order.argsort()].unflatten(0, numbers.shape) * weights[:, :, None]).sum(1)
        return mixed

    def through(self, x: Tensor, numbers: Tensor, ends: Tensor, int8: bool) -> Tensor:
        """The rows are in the order of their experts' `numbers`: [rows]."""
        return self.down(self.gate_up(x, ends, int8=int8), ends, int8=int8)


@dataclass(frozen=True)
class Mixture:
    norm: Norm
    experts: Experts
    shared: FeedForward | None

    def __call__(self, state: Tensor, int8: bool) -> None:
        x = self.norm(state)
        routed = self.experts(x, x, int8)
        if self.shared:
            self.shared(state, int8)
        state += routed
