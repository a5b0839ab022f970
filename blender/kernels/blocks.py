"""A quantised matrix before any kernels have packed it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor

from blender.forms import GROUP, Form

_WEIGHTS_A_RUN = 1 << 17  # as float32 with its temporaries, a run stays in the cache


@dataclass(frozen=True)
class Blocks:
    """Scales come before minimums in the last dimension of `units` and `factors`.

    levels: [outputs, blocks, block] of uint8, padded past `inputs`.
    units: [outputs, groups or blocks, 1 or 2] of float16.
    factors: [outputs, blocks, 1 or 2] of int8, if the form is nested.
    """

    form: Form
    inputs: int
    levels: Tensor
    units: Tensor
    factors: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.levels), self.inputs

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return self.map(lambda part: part[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        factors = None if self.factors is None else change(self.factors)
        return replace(self, levels=change(self.levels), units=change(self.units), factors=factors)

    def ranges(self) -> tuple[Tensor, Tensor]:
        """Each block's scale and minimum: [outputs, blocks, 1] in float32."""
        own = self.units.float()
        if self.factors is not None:
            own = own.repeat_interleave(GROUP // self.form.block, dim=1) * self.factors
        return own[..., :1], own[..., 1:] if self.form.minimums else own * (1 << self.form.bits - 1)


Matrix = Tensor | Blocks
"""[outputs, inputs]."""


def widen(matrix: Matrix) -> Tensor:
    """Quantised weights come back in float32."""
    if isinstance(matrix, Tensor):
        return matrix
    scales, minimums = matrix.ranges()
    return matrix.levels.float().mul_(scales).sub_(minimums).flatten(1)[:, : matrix.inputs]


def columns_of(matrix: Matrix, wanted: slice) -> Matrix:
    """They are widened unless they are whole groups."""
    if isinstance(matrix, Tensor) or wanted.start % GROUP or wanted.stop % GROUP:
        return widen(matrix)[:, wanted]

    def cut(part: Tensor) -> Tensor:
        return part[:, part.shape[1] * wanted.start // matrix.inputs : part.shape[1] * wanted.stop // matrix.inputs]

    return replace(matrix.map(lambda part: cut(part).contiguous()), inputs=wanted.stop - wanted.start)


def form_of(matrix: Matrix) -> Form | torch.dtype:
    return matrix.form if isinstance(matrix, Blocks) else matrix.dtype


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """A copy of their rows, one matrix after another. They are widened unless they are alike."""
    if not (len(set(map(form_of, matrices))) == 1 and isinstance(first := matrices[0], Blocks)):
        return torch.cat([widen(one) for one in matrices])
    parts = cast(Sequence[Blocks], matrices)
    factors = [one.factors for one in parts if one.factors is not None]
    levels, units = torch.cat([one.levels for one in parts]), torch.cat([one.units for one in parts])
    return replace(first, levels=levels, units=units, factors=torch.cat(factors) if factors else None)


def in_runs(outputs: int, inputs: int, make: Callable[[slice], Blocks]) -> Blocks:
    """Makes a matrix a few rows at a time, which bounds the temporaries."""
    step = max(1, _WEIGHTS_A_RUN * torch.get_num_threads() // inputs)
    whole = make(slice(1)).map(lambda part: part.new_empty(outputs, *part.shape[1:]))
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        run = make(rows)
        whole.levels[rows], whole.units[rows] = run.levels, run.units
        if whole.factors is not None and run.factors is not None:
            whole.factors[rows] = run.factors
    return whole
