"""What the runner asks of a set of kernels.

*Pages* are one layer's part of the pool: [blocks, planes, kv_heads, BLOCK_TOKENS, width], with any strides in the first
three dimensions. An int8 row ends in its scale. Plane 0 has the keys and plane 1 the values. With one plane, as under
MLA, a value is the start of its key. A *table* lists a sequence's blocks in the order of their positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from blender.kernels.blocks import Matrix

KERNEL_BLOCK = 16
"""Sparse decoding splits each block of the pool into blocks of this many tokens."""

Gate = Literal["silu", "gelu"]
Layout = Literal["layer-major", "block-major", "head-major"]
Reduction = Literal["min", "mean"]


@dataclass(frozen=True)
class Norm:
    """An RMS norm. weight: [features]."""

    weight: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        normed = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.epsilon)
        return (normed * self.weight).to(x.dtype)


@dataclass(frozen=True)
class Projection:
    """A linear layer with what is fused into it. weight: [outputs, inputs].

    A gated one stacks its gate rows on its up rows and gives `gate(gate rows) * up rows`. GELU is the tanh form.
    """

    weight: Matrix
    bias: Tensor | None = None
    norm: Norm | None = None
    gate: Gate | None = None


@dataclass(frozen=True)
class Rotation:
    """Rotary tables in float32. cos, sin: [window, half]. Channel `start + i` pairs with `start + half + i`."""

    cos: Tensor
    sin: Tensor
    start: int = 0


@dataclass(frozen=True)
class Shift:
    """Adds to each token a weighted sum of a few of the table's vectors.

    table: [planes, heads, vectors, width] in float32. indices, weights: [tokens, terms], the weights in float32.
    """

    table: Tensor
    indices: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Scoring:
    """A score is `scale * query . key`, and with a `cap`, `cap * tanh(that / cap)`."""

    scale: float
    value_width: int
    cap: float | None = None
    sinks: tuple[float, ...] = ()
    """For each head, the score of a further key whose value is 0."""

    @cached_property
    def sink_scores(self) -> Tensor | None:
        return torch.tensor(self.sinks) if self.sinks else None


@dataclass(frozen=True)
class PrefillMetadata:
    """The positions that some rows of one sequence attend to.

    first, last: [rows], ascending, both ends included. `end` is the last row's `last` + 1.
    key_mask: [end], true where a position has no KV. Its slot may hold anything, NaN too.
    `int8` permits int8 arithmetic, which the kernels use if they have it.
    keys: [end], a list of positions in any order. With it, `first`, `last` and `end` count in that list, so rows that
    see only its start cost no more than that.
    """

    table: Tensor
    first: Tensor
    last: Tensor
    end: int
    key_mask: Tensor | None = None
    int8: bool = False
    keys: Tensor | None = None


@dataclass(frozen=True)
class DecodeMetadata:
    """The positions that one row each of several sequences attends to.

    tables: [rows, blocks]. first, last: [rows], both ends included. `end` is above the highest `last`.
    A table's entries outside of that range name any block of the pool.
    """

    tables: Tensor
    first: Tensor
    last: Tensor
    end: int


@dataclass(frozen=True)
class BlockSearch:
    """How to choose kernel blocks. counts: [rows], how many each row takes, at most `most`.

    Its first `first_blocks` and last `last_blocks` blocks are always among them.
    """

    counts: Tensor
    most: int
    first_blocks: int
    last_blocks: int
    reduction: Reduction


@dataclass(frozen=True)
class DeltaRule:
    """Gated DeltaNet between its projections. Consecutive heads share a query and a key. All tensors are float32.

    Queries, keys and values pass a causal convolution and SiLU, and the first two are scaled to length 1. For each
    token a head's matrix S decays, and then moves by a share `beta` towards giving that value for that key:
    `S += beta * key^T (value - key S)`. The head gives `norm(query S / sqrt(key_width)) * silu(gate)`.

    taps: [taps, channels of `DeltaInputs.qkv`], the oldest first. decay_rates, decay_bias: [heads].
    """

    key_heads: int
    key_width: int
    taps: Tensor
    decay_rates: Tensor
    decay_bias: Tensor
    norm: Norm

    @property
    def heads(self) -> int:
        return self.decay_rates.shape[0]

    @property
    def value_width(self) -> int:
        return self.norm.weight.shape[0]


class DeltaInputs(NamedTuple):
    """qkv: [rows, all queries + all keys + all values]. gates: [rows, all values].

    steps: [rows, 2 * heads]: each head's b, and then each one's a. `beta` is `sigmoid(b)`, and the decay
    `exp(-decay_rate * softplus(a + decay_bias))`.
    """

    qkv: Tensor
    gates: Tensor
    steps: Tensor


@dataclass(frozen=True)
class Runs:
    """Consecutive rows that lead from one recurrent state to another. A run may be empty, or follow an earlier one.

    ends: the row at which each ends. blocks: [runs, 2, blocks], of the state that it reads and the one that it writes.
    """

    ends: Sequence[int]
    blocks: Tensor


class Linear(Protocol):
    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        """Projects x: [rows, inputs], adding the result to `onto` in place if given.

        `int8` permits int8 arithmetic, which is used if the layer was built for it.
        """


class GroupedLinear(Protocol):
    def __call__(self, x: Tensor, ends: Tensor, *, int8: bool = False) -> Tensor:
        """Each group of rows meets its own matrix. ends: [matrices] in int32, the row at which each group ends."""


@runtime_checkable
class Embedding(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, tokens: Tensor, /) -> Tensor:
        """[tokens] -> [tokens, features]."""


class Kernels(Protocol):
    """Index tensors are int64, and on the kernels' device."""

    name: str
    device: torch.device
    dtype: torch.dtype
    """What matrix products take in, and so what the pool holds unless it is int8."""
    activations: torch.dtype
    has_int8: bool
    """Whether they compute in int8. Those that do not widen quantised weights."""
    layout: Layout
    """The pool's layout that these kernels are quickest on."""

    def linear(self, projection: Projection, *, int8: bool = False) -> Linear: ...

    def grouped_linear(self, projections: Sequence[Projection], *, int8: bool = False) -> GroupedLinear:
        """They have one shape and one gate, and no bias or norm."""

    def embedding(self, weight: Matrix) -> Embedding: ...

    def normalize(self, norm: Norm, x: Tensor) -> None:
        """In place, over the last dimension of x: [heads, rows, features], which may be strided in the others."""

    def store_kv(
        self,
        source: Tensor,
        target: Tensor,
        slots: Tensor,
        rope: tuple[Rotation, Tensor] | None = None,
        shift: Shift | None = None,
        channels: Tensor | None = None,
    ) -> None:
        """Writes source: [planes, heads, tokens, width] to target: [blocks, planes, heads, size, width].

        A token goes to block `slot // size`, at `slot % size`. It is shifted, and then plane 0 is rotated to its
        position. Either tensor may be int8, and strided in all but its last dimension. With `channels` the source
        is as `int4.pack` gave it.
        """

    def attend(
        self, queries: Tensor, pages: Tensor, metadata: PrefillMetadata, scoring: Scoring, peaks: Tensor | None = None
    ) -> Tensor:
        """queries: [heads, rows, width] -> [rows, heads * value_width].

        peaks: [kv_heads, metadata.end], zeroed float32, takes each position's highest weight over rows and heads.
        """

    def step(
        self, queries: Tensor, pages: Tensor, metadata: DecodeMetadata, scoring: Scoring, chosen: Tensor | None = None
    ) -> Tensor:
        """As `attend`. With chosen: [rows, kv_heads, most], from `choose`, it sees only those kernel blocks."""

    def recur(self, rule: DeltaRule, inputs: DeltaInputs, states: Tensor, first_head: int, runs: Runs) -> Tensor:
        """Returns [rows, heads * value_width].

        states: [blocks, heads a block, width], each head's as `CacheSpec.delta_net` has it. The heads in a state's
        blocks are numbered through, and this layer's begin at `first_head`.
        """

    def hash_keys(self, pages: Tensor, slots: Tensor, matrix: Tensor, codes: Tensor) -> None:
        """Packs the signs of `key @ matrix` for these slots into codes: [kv_heads, blocks * BLOCK_TOKENS, bits / 8].

        matrix: [width, bits] in float32. Bit i of a byte is set if the byte's product i is above 0.
        """

    def choose(
        self, queries: Tensor, matrix: Tensor, codes: Tensor, metadata: DecodeMetadata, search: BlockSearch
    ) -> Tensor:
        """The kernel blocks whose keys' codes are nearest to that of each group's mean query; of equals, the earlier.

        Returns [rows, kv_heads, most]: their numbers in the sequence, ascending, and then -1. Every `first` is 0.
        """
