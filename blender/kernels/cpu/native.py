"""Calls the compiled CPU kernels. Activations stay in float32 between them."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_long, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor

from blender.kernels.blocks import Blocks, Matrix
from blender.kernels.cpu.packing import PackedLinear, QuantizedLinear
from blender.kernels.cpu.structures import AttentionArguments, Choice, Hashing, Placement, Recurrence, address, pages_of
from blender.kernels.interface import (
    BlockSearch,
    DecodeMetadata,
    DeltaInputs,
    DeltaRule,
    Embedding,
    GroupedLinear,
    Layout,
    Linear,
    Norm,
    PrefillMetadata,
    Projection,
    Rotation,
    Runs,
    Scoring,
    Shift,
)
from blender.kernels.plain import in_key_order
from storage.kv.quantization import plain_width

HEAD_DIM_MULTIPLE = 16


@dataclass(frozen=True)
class LinearsInTurn:
    linears: Sequence[Linear]

    def __call__(self, x: Tensor, ends: Tensor, *, int8: bool = False) -> Tensor:
        groups = zip(self.linears, x.tensor_split(ends[:-1].tolist()), strict=True)
        return torch.cat([linear(rows, int8=int8) for linear, rows in groups if len(rows)])


class NativeKernels:
    name = "compiled"
    device = torch.device("cpu")
    activations = torch.float32
    has_int8 = True
    layout: Layout = "head-major"

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        """`dtype` is float32, or bfloat16 if `library.has_bfloat16()`."""
        library.linear.argtypes = [c_void_p, c_void_p, c_long, c_void_p, c_int, c_int]
        library.quantized_linear.argtypes = [c_void_p, c_void_p, c_long, c_void_p, c_int, c_int, c_int]
        library.widen_rows.argtypes = [c_void_p, c_void_p, c_long, c_void_p]
        library.quantize_weights.argtypes = [c_void_p, c_long, c_long, c_void_p, c_void_p, c_int]
        library.hash_keys.argtypes = [c_void_p, c_void_p, c_void_p, c_long, c_int]
        self._library = library
        self.dtype = dtype

    def linear(self, projection: Projection, *, int8: bool = False) -> Linear:
        if isinstance(weight := projection.weight, Blocks):
            return QuantizedLinear(self._library, projection, weight, int8)
        return PackedLinear(self._library, projection, weight, self.dtype, int8)

    def grouped_linear(self, projections: Sequence[Projection], *, int8: bool = False) -> GroupedLinear:
        return LinearsInTurn([self.linear(projection, int8=int8) for projection in projections])

    def embedding(self, weight: Matrix) -> Embedding:
        if isinstance(weight, Blocks):
            return QuantizedLinear(self._library, Projection(weight), weight, False)
        return weight.clone()

    def normalize(self, norm: Norm, x: Tensor) -> None:
        x.copy_(norm(x))

    def store_kv(
        self,
        source: Tensor,
        target: Tensor,
        slots: Tensor,
        rope: tuple[Rotation, Tensor] | None = None,
        shift: Shift | None = None,
        channels: Tensor | None = None,
    ) -> None:
        tables = (rope[1], rope[0].cos, rope[0].sin) if rope else (None, None, None)
        shifts = (shift.table, shift.indices, shift.weights) if shift else (None, None, None)
        placement = Placement(
            pages_of(source),
            pages_of(target),
            *map(address, (slots, *tables, *shifts, channels)),
            plain_width(target),
            *((shift.table.shape[2], shift.indices.shape[1]) if shift else (0, 0)),
            *((rope[0].start, rope[0].cos.shape[1]) if rope else (0, 0)),
        )
        self._library.store_kv(byref(placement), torch.get_num_threads())

    def attend(
        self, queries: Tensor, pages: Tensor, metadata: PrefillMetadata, scoring: Scoring, peaks: Tensor | None = None
    ) -> Tensor:
        if not metadata.int8:
            pages, metadata = in_key_order(pages, metadata)
        heads, rows, dim = queries.shape
        out, sinks = torch.empty(rows, heads * scoring.value_width), scoring.sink_scores
        seen = (metadata.table, metadata.first, metadata.last, metadata.key_mask, metadata.keys)
        tensors = (queries, *seen, None, out, peaks, sinks)
        sizes = (rows, heads, dim, scoring.value_width, 0, metadata.end, 0)
        attention = AttentionArguments(pages_of(pages), *map(address, tensors), *sizes, scoring.scale, scoring.cap or 0)
        if metadata.int8:
            self._library.attend_in_int8(byref(attention), torch.get_num_threads())
        else:
            self._library.attend(byref(attention), self.dtype == torch.bfloat16, torch.get_num_threads())
        return out

    def step(
        self, queries: Tensor, pages: Tensor, metadata: DecodeMetadata, scoring: Scoring, chosen: Tensor | None = None
    ) -> Tensor:
        heads, rows, dim = queries.shape
        out, sinks = torch.empty(rows, heads * scoring.value_width), scoring.sink_scores
        tensors = (queries, metadata.tables, metadata.first, metadata.last, None, None, chosen, out, None, sinks)
        most = 0 if chosen is None else chosen.shape[2]
        sizes = (rows, heads, dim, scoring.value_width, metadata.tables.shape[1], metadata.end, most)
        attention = AttentionArguments(pages_of(pages), *map(address, tensors), *sizes, scoring.scale, scoring.cap or 0)
        self._library.step(byref(attention), torch.get_num_threads())
        return out

    def recur(self, rule: DeltaRule, inputs: DeltaInputs, states: Tensor, first_head: int, runs: Runs) -> Tensor:
        out, ends = torch.empty_like(inputs.gates), torch.tensor(runs.ends)
        weights = (rule.taps, rule.decay_rates, rule.decay_bias, rule.norm.weight)
        recurrence = Recurrence(
            *map(address, (*inputs, *weights, ends, runs.blocks, out)),
            states.data_ptr(),
            *(len(ends), runs.blocks.shape[2], states.stride(0), states.shape[1], first_head),
            *(rule.key_heads, rule.heads, rule.key_width, rule.value_width, rule.taps.shape[0]),
            rule.norm.epsilon,
        )
        self._library.recur(byref(recurrence), torch.get_num_threads())
        return out

    def hash_keys(self, pages: Tensor, slots: Tensor, matrix: Tensor, codes: Tensor) -> None:
        hashing, threads = _hashing(matrix, codes), torch.get_num_threads()
        self._library.hash_keys(byref(hashing), byref(pages_of(pages)), address(slots), slots.shape[0], threads)

    def choose(
        self, queries: Tensor, matrix: Tensor, codes: Tensor, metadata: DecodeMetadata, search: BlockSearch
    ) -> Tensor:
        heads, rows, _ = queries.shape
        chosen = torch.empty(rows, codes.shape[0], search.most, dtype=torch.int64)
        choice = Choice(
            *map(address, (queries, metadata.tables, metadata.last, search.counts, chosen)),
            *(rows, heads, metadata.tables.shape[1], search.most, search.first_blocks, search.last_blocks),
            search.reduction == "mean",
        )
        self._library.choose(byref(_hashing(matrix, codes)), byref(choice), torch.get_num_threads())
        return chosen


def _hashing(matrix: Tensor, codes: Tensor) -> Hashing:
    return Hashing(address(matrix), address(codes), *matrix.shape, *codes.shape[:2])
