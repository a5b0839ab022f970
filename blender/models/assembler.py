"""Turns transformers' modules into the kernels' linear layers, norms and rotary tables."""

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from blender.kernels.blocks import Matrix, form_of, stack, widen
from blender.kernels.interface import Embedding, Gate, GroupedLinear, Kernels, Linear, Norm, Projection, Rotation
from blender.models.layers import Experts, SideBySide

GATES: dict[str, Gate] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
_POSITIONS_AT_ONCE = 1 << 15


def activation_of(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


class Matrices(Protocol):
    source: Any
    """transformers' model."""

    @property
    def has_tiled_heads(self) -> bool:
        """Whether a recurrent layer's output matrix takes the first head of each group, then the second, and so on."""

    def matrix(self, weight: Tensor, expert: int | None = None) -> Matrix:
        """One of its parameters, in the form that is to be kept. Whoever keeps it copies it."""

    def release(self) -> None:
        """Gives back the memory that reading has taken."""


class Assembler:
    def __init__(self, weights: Matrices, kernels: Kernels, window: int, *, int8: bool) -> None:
        self.weights = weights
        self.decoder = weights.source.get_decoder()
        self.kernels = kernels
        self.config = self.decoder.config
        self._window = window
        self._int8 = int8
        self._gate = GATES[activation_of(self.config)]
        self._rotations: dict[tuple[str, ...], Rotation] = {}
        self.embedding, self.head = self._ends()

    def _ends(self) -> tuple[Embedding, Linear]:
        """If the embedding and the head are tied, a quantised head serves as both."""
        source = self.weights.source.lm_head
        table = self.decoder.embed_tokens.weight
        matrix = self.weights.matrix(source.weight)
        head = self.kernels.linear(Projection(stack([matrix]), source.bias, self.norm(self.decoder.norm)))
        self.weights.release()
        if table is not source.weight:
            return self.kernels.embedding(self.weights.matrix(table)), head
        if isinstance(head, Embedding):
            return head, head
        return self.kernels.embedding(matrix), head

    def floats(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.kernels.device, torch.float32, copy=True)

    def norm(self, module: Any) -> Norm:
        return Norm(self.floats(module.weight), module.variance_epsilon)

    def linear(
        self, *linears: Any, norm: Norm | None = None, gated: bool = False, rows: Tensor | None = None
    ) -> Linear:
        """Stacks the layers' outputs. Of the first layer's it takes only `rows`."""
        matrices = [self.weights.matrix(linear.weight) for linear in linears]
        biases = [linear.bias for linear in linears]
        if rows is not None:
            matrices[0] = matrices[0][rows]
            if biases[0] is not None:
                biases[0] = biases[0][rows]
        if not self.kernels.has_int8:
            matrices = [widen(matrix) for matrix in matrices]
        # Only neighbours of one form can be stacked.
        pairs = zip(matrices, biases, strict=True)
        runs = [list(run) for _, run in groupby(pairs, lambda pair: form_of(pair[0]))]

        def joined(run: Sequence[tuple[Matrix, Any]], gate: Gate | None) -> Linear:
            _, first_bias = run[0]
            bias = None if first_bias is None else torch.cat([bias for _, bias in run])
            weight = stack([matrix for matrix, _ in run])
            return self.kernels.linear(Projection(weight, bias=bias, norm=norm, gate=gate), int8=self._int8)

        gate = self._gate if gated else None
        if len(runs) == 1:
            return joined(runs[0], gate)
        return SideBySide(tuple(joined(run, None) for run in runs), gate)

    def grouped(self, projections: Sequence[Projection]) -> GroupedLinear:
        return self.kernels.grouped_linear(projections, int8=self._int8)

    def router(self, module: Any) -> Any:
        return copy.deepcopy(module).to(self.kernels.device, torch.float32)

    def experts(self, router: Any, source: Any) -> Experts:
        def grouped(weight: Tensor, gate: Gate | None) -> GroupedLinear:
            each = [Projection(self.weights.matrix(weight, expert), gate=gate) for expert in range(len(weight))]
            return self.grouped(each)

        gate_up = grouped(source.gate_up_proj, self._gate)
        down = grouped(source.down_proj, None)
        return Experts(router=self.router(router), count=len(source.down_proj), gate_up=gate_up, down=down)

    def rotary_tables(self, *kind: str, start: int = 0) -> Rotation:
        """They carry YaRN's scale. A stored key has never met them, so it is scaled once, where it is placed."""
        if kind not in self._rotations:
            positions = torch.arange(self._window, device=self.decoder.norm.weight.device)
            parts = (self.turns(chunk[None], kind) for chunk in positions.split(_POSITIONS_AT_ONCE))
            cos, sin = map(torch.cat, zip(*parts, strict=True))
            self._rotations[kind] = Rotation(cos, sin, start)
        return self._rotations[kind]

    def turns(self, positions: Tensor, kind: tuple[str, ...]) -> list[Tensor]:
        """positions: [1, tokens]. Their cosines and sines, each [tokens, frequencies]."""
        found = self.decoder.rotary_emb(positions.float(), positions, *kind)
        # A family gives one complex table, or two that have each frequency twice.
        tables = (found.real, found.imag) if isinstance(found, Tensor) else (both.chunk(2, -1)[0] for both in found)
        return [table[0].contiguous().to(self.kernels.device) for table in tables]
