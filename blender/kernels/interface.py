"""What the runner asks of a set of kernels."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Norm:
    """An RMS norm. weight: [features]."""

    weight: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        normed = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.epsilon)
        return normed.to(x.dtype) * self.weight.to(x.dtype)


@dataclass(frozen=True)
class Projection:
    """A linear layer with what is fused into it. weight: [outputs, inputs].

    A gated one stacks its gate rows on its up rows and gives `silu(gate) * up`.
    """

    weight: Tensor
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False


@dataclass(frozen=True)
class Rotation:
    """Rotary embedding tables in float32. cos, sin: [window, head_dim / 2]."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class Shift:
    """Vectors to add to tokens. table: [..., heads, groups, head_dim] in float32. groups: [tokens]."""

    table: Tensor
    groups: Tensor

    def __getitem__(self, index: int) -> "Shift":
        return Shift(self.table[index], self.groups)


@dataclass(frozen=True)
class Sight:
    """The cache slots that rows attend to.

    first, last: [rows], ascending, both ends included. hidden: [slots], true where a slot has no KV.
    """

    first: Tensor
    last: Tensor
    hidden: Tensor | None = None


class Linear(Protocol):
    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        """Projects x: [rows, inputs], adding the result to `onto` in place if given.

        `int8` permits int8 arithmetic, which is used if the layer was built for it.
        """


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype
    """What matrix products take in, and so what the cache holds."""
    activations: torch.dtype
    has_int8: bool

    def linear(self, projection: Projection, *, int8: bool = False) -> Linear: ...

    def place(
        self,
        source: Tensor,
        target: Tensor,
        slots: Tensor,
        turn: tuple[Rotation, Tensor] | None = None,
        shift: Shift | None = None,
    ) -> None:
        """Writes source: [heads, tokens, head_dim] to target[:, slots], shifted and then rotated if asked."""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, sight: Sight, scale: float, peaks: Tensor | None = None
    ) -> Tensor:
        """queries: [heads, rows, head_dim]; keys, values: [kv_heads, capacity, head_dim] -> [rows, heads * head_dim].

        peaks: [kv_heads, slots], zeroed float32, takes each slot's highest attention weight over rows and heads.
        """
