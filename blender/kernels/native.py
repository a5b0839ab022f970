"""Packs weights for the compiled CPU kernels and calls them. Activations stay in float32 between kernels."""

import ctypes
from ctypes import byref, c_double, c_int, c_long, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import pad

from blender.kernels.interface import Linear, Projection, Rotation, Shift, Sight

HEAD_DIM_MULTIPLE = 16
_KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
_IN_FLOAT32, _IN_WIDENED, _IN_BFLOAT16, _IN_INT8 = range(4)


def _fields(pointers: str, longs: str, doubles: str = "") -> list[tuple[str, type]]:
    kinds = ((pointers, c_void_p), (longs, c_long), (doubles, c_double))
    return [(name, kind) for names, kind in kinds for name in names.split()]


class _Matrix(ctypes.Structure):
    _fields_ = _fields("panels bias norm scales totals", "inputs width outputs arithmetic gated", "epsilon")


class _Attention(ctypes.Structure):
    _fields_ = _fields(
        "queries keys values first last hidden out peaks", "rows heads kv_heads dim capacity slots kind", "scale"
    )


class _Placement(ctypes.Structure):
    _fields_ = _fields(
        "source target slots positions cos sin shifts groups",
        "heads tokens dim head_stride token_stride capacity group_count source_kind target_kind",
    )


def _address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if not tensor.is_contiguous():
        raise ValueError("the compiled kernels take contiguous tensors")
    return tensor.data_ptr()


class PackedLinear:
    def __init__(self, library: ctypes.CDLL, projection: Projection, dtype: torch.dtype, int8: bool) -> None:
        self._library = library
        self._panel: int = library.panel_width()
        self._gated = projection.gated
        self._outputs = len(projection.weight) // (2 if projection.gated else 1)
        self._inputs = projection.weight.shape[1]
        self._epsilon = projection.norm.epsilon if projection.norm else 0.0
        self._norm = projection.norm.weight.float().clone() if projection.norm else None
        self._bias = None if projection.bias is None else self._in_panel_order(projection.bias[:, None]).float()
        self._kept: list[Tensor | None] = []  # what the structures point into

        weight = pad(self._in_panel_order(projection.weight), (0, -self._inputs % 64))
        if dtype == torch.bfloat16:
            self._exact = self._pack(weight.bfloat16(), _IN_BFLOAT16)
        elif weight.dtype == torch.bfloat16:
            self._exact = self._pack(weight, _IN_WIDENED)
        else:
            self._exact = self._pack(weight.float(), _IN_FLOAT32)
        self._int8 = self._quantize(weight) if int8 else self._exact

    def _in_panel_order(self, weight: Tensor) -> Tensor:
        """Pads weight: [outputs, inputs] to whole panels, each with matching gate and up columns if gated."""
        parts: Tensor = weight.unflatten(0, (2 if self._gated else 1, -1))
        columns = self._panel // len(parts)
        parts = pad(parts, (0, 0, 0, -self._outputs % columns))
        return parts.view(len(parts), -1, columns, parts.shape[2]).transpose(0, 1).flatten(0, 2)

    def _quantize(self, weight: Tensor) -> _Matrix:
        scratch = weight.to(torch.float32, copy=True)
        levels, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
        self._library.quantize_weights(
            _address(scratch), *weight.shape, _address(levels), _address(scales), torch.get_num_threads()
        )
        return self._pack(levels, _IN_INT8, scales, levels.sum(1, dtype=torch.int32))

    def _pack(
        self, weight: Tensor, arithmetic: int, scales: Tensor | None = None, totals: Tensor | None = None
    ) -> _Matrix:
        words = weight.contiguous().view(torch.int32).unflatten(0, (-1, self._panel)).mT
        tensors = [words.contiguous(), self._bias, self._norm, scales, totals]
        self._kept += tensors
        sizes = (self._inputs, weight.shape[1], self._outputs)
        return _Matrix(*map(_address, tensors), *sizes, arithmetic, self._gated, self._epsilon)

    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, self._outputs) if onto is None else onto
        matrix = self._int8 if int8 else self._exact
        self._library.linear(byref(matrix), _address(x), rows, _address(out), onto is not None, torch.get_num_threads())
        return out


class NativeKernels:
    name = "compiled"
    device = torch.device("cpu")
    activations = torch.float32
    has_int8 = True

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        """`dtype` is float32, or bfloat16 if `library.has_bfloat16()`."""
        library.linear.argtypes = [c_void_p, c_void_p, c_long, c_void_p, c_int, c_int]
        library.quantize_weights.argtypes = [c_void_p, c_long, c_long, c_void_p, c_void_p, c_int]
        self._library = library
        self.dtype = dtype

    def linear(self, projection: Projection, *, int8: bool = False) -> Linear:
        return PackedLinear(self._library, projection, self.dtype, int8)

    def place(
        self,
        source: Tensor,
        target: Tensor,
        slots: Tensor,
        turn: tuple[Rotation, Tensor] | None = None,
        shift: Shift | None = None,
    ) -> None:
        tables = (turn[1], turn[0].cos, turn[0].sin) if turn else (None, None, None)
        shifts = (shift.table, shift.groups) if shift else (None, None)
        placement = _Placement(
            source.data_ptr(),
            *map(_address, (target, slots, *tables, *shifts)),
            *source.shape[:2],
            target.shape[2],
            *source.stride()[:2],
            target.shape[1],
            shift.table.shape[1] if shift else 0,
            _KINDS[source.dtype],
            _KINDS[target.dtype],
        )
        self._library.place(byref(placement), torch.get_num_threads())

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, sight: Sight, scale: float, peaks: Tensor | None = None
    ) -> Tensor:
        heads, rows, dim = queries.shape
        kv_heads, capacity, _ = keys.shape
        out = torch.empty(rows, heads * dim)
        tensors = (queries, keys, values, sight.first, sight.last, sight.hidden, out, peaks)
        sizes = (rows, heads, kv_heads, dim, capacity, 0 if peaks is None else peaks.shape[1])
        attention = _Attention(*map(_address, tensors), *sizes, _KINDS[keys.dtype], scale)
        self._library.attend(byref(attention), torch.get_num_threads())
        return out
