"""Unpacks a GGUF tensor. Levels and scales stay the file's own, wherever a form can hold them."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, ReaderTensor
from gguf.quants import IQ4_NL
from torch import Tensor

from blender.forms import Form
from blender.gguf.file import HELD_AS
from blender.kernels.blocks import Blocks, Matrix, in_runs
from blender.loading import gguf_codebooks
from blender.loading.mxfp4 import levels_and_units

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IQ4_LEVELS = (torch.tensor(IQ4_NL.kvalues) + 128).to(torch.uint8)

Parts = tuple[Form, Tensor, Tensor, Tensor | None]
"""The form, levels, units and factors of some of the file's blocks, which a function gets as rows of bytes."""


def unpack(tensor: ReaderTensor, expert: int | None = None) -> Matrix:
    data = tensor.data if expert is None else tensor.data[expert]
    kind = tensor.tensor_type
    if kind.name in _FLOATS:
        return torch.from_numpy(np.array(data)).view(_FLOATS[kind.name])
    inputs = int(tensor.shape[0])
    _, block_bytes = GGML_QUANT_SIZES[kind]

    def run(rows: slice) -> Blocks:
        raw = torch.from_numpy(np.array(data[rows]))
        form, levels, units, factors = _UNPACKERS[kind.name](raw.view(-1, block_bytes))
        shape = (len(raw), -1, 2 if form.minimums else 1)
        factors = None if factors is None else factors.view(torch.int8).reshape(shape)
        return Blocks(form, inputs, levels.reshape(len(raw), -1, form.block), units.reshape(shape), factors)

    return in_runs(len(data), inputs, run)


def _halves(raw: Tensor) -> Tensor:
    return raw.contiguous().view(torch.float16)


def _fields(raw: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes gives the lowest field of all its bytes, then the next field, and so on."""
    runs = raw.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)


def _q8_0(raw: Tensor) -> Parts:
    return Form(8), raw[:, 2:] ^ 128, _halves(raw[:, :2]), None


def _flat(form: Form, raw: Tensor) -> Parts:
    levels = _fields(raw[:, -16:], 4, 16)
    units = _halves(raw[:, :4] if form.minimums else raw[:, :2])
    if form.bits == 5:
        levels |= _fields(raw[:, -20:-16], 1, 1) << 4
    units[:, 1:] *= -1  # the file adds its minimum
    return form, levels, units, None


def _nested(bits: int, raw: Tensor) -> Parts:
    levels = _fields(raw[:, -128:], 4, 32)
    if bits == 5:
        levels |= _fields(raw[:, 16:48], 1, 32) << 4
    # Four scales and four minimums have a byte each, whose top two bits belong to the other four of each.
    first = raw[:, 4:12]
    second = _fields(raw[:, 12:16], 4, 4) | first >> 6 << 4
    factors = torch.cat([part.view(-1, 2, 4) for part in (first & 63, second)], dim=2).mT
    return Form(bits, minimums=True, nested=True), levels, _halves(raw[:, :4]), factors


def _q6_k(raw: Tensor) -> Parts:
    levels = _fields(raw[:, :128], 4, 64) | _fields(raw[:, 128:192], 2, 32) << 4
    return Form(6, nested=True), levels, _halves(raw[:, 208:]), raw[:, 192:208]


def _q3_k(raw: Tensor) -> Parts:
    """Its middle level is 4, where that of six bits is 32."""
    levels = _fields(raw[:, 32:96], 2, 32) | _fields(raw[:, :32], 1, 32) << 2
    factors = _fields(raw[:, 96:104], 4, 8) | _fields(raw[:, 104:108], 2, 4) << 4
    return HELD_AS["Q3_K"], levels + 28, _halves(raw[:, 108:]), factors - 32


def _q2_k(raw: Tensor) -> Parts:
    factors = _fields(raw[:, :16], 4, 1)
    return HELD_AS["Q2_K"], _fields(raw[:, 16:80], 2, 32), _halves(raw[:, 80:]), factors


def _iq4_nl(raw: Tensor) -> Parts:
    return HELD_AS["IQ4_NL"], _IQ4_LEVELS[_fields(raw[:, 2:], 4, 16).int()], _halves(raw[:, :2]), None


def _iq4_xs(raw: Tensor) -> Parts:
    factors = _fields(raw[:, 4:8], 4, 1) | _fields(raw[:, 2:4], 2, 1) << 4
    return HELD_AS["IQ4_XS"], _IQ4_LEVELS[_fields(raw[:, 8:], 4, 16).int()], _halves(raw[:, :2]), factors - 32


def _mxfp4(raw: Tensor) -> Parts:
    return HELD_AS["MXFP4"], *levels_and_units(_fields(raw[:, 1:], 4, 16), raw[:, :1]), None


def _from_codebook(kind: str, raw: Tensor) -> Parts:
    return HELD_AS[kind], *gguf_codebooks.decode(kind, raw)


_UNPACKERS: dict[str, Callable[[Tensor], Parts]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_flat, Form(4)),
    "Q4_1": partial(_flat, Form(4, minimums=True)),
    "Q5_0": partial(_flat, Form(5)),
    "Q5_1": partial(_flat, Form(5, minimums=True)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_nested, 4),
    "Q5_K": partial(_nested, 5),
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    **{kind: partial(_from_codebook, kind) for kind in gguf_codebooks.SCALES},
}
