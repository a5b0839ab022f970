"""The structures that the compiled kernels take. Each mirrors the one of its name in the headers."""

import ctypes
from ctypes import c_double, c_long, c_void_p

import torch
from torch import Tensor

KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3, torch.uint8: 4}


def _fields(pointers: str, longs: str, doubles: str = "") -> list[tuple[str, type]]:
    kinds = ((pointers, c_void_p), (longs, c_long), (doubles, c_double))
    return [(name, kind) for names, kind in kinds for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = _fields("panels bias norm scales totals", "inputs width outputs arithmetic gated", "epsilon")


class Quantized(ctypes.Structure):
    _fields_ = (("m", Matrix), *_fields("units factors", "bits minimums"))


class Pages(ctypes.Structure):
    _fields_ = _fields("base", "block_stride plane_stride head_stride row_stride planes heads size kind")


class AttentionArguments(ctypes.Structure):
    _fields_ = (
        ("pages", Pages),
        *_fields(
            "queries tables first last key_mask keys chosen out peaks sinks",
            "rows heads dim value_dim table_size end most",
            "scale cap",
        ),
    )


class Placement(ctypes.Structure):
    _fields_ = (
        ("source", Pages),
        ("target", Pages),
        *_fields("slots positions cos sin shifts indices weights channels", "width vectors terms start half"),
    )


class Recurrence(ctypes.Structure):
    _fields_ = _fields(
        "qkv gates steps taps decay_rates decay_bias norm ends blocks out states",
        "runs state_blocks block_stride heads_a_block first_head key_heads heads key_width value_width tap_count",
        "epsilon",
    )


class Hashing(ctypes.Structure):
    _fields_ = _fields("matrix codes", "dim bits kv_heads slots")


class Choice(ctypes.Structure):
    _fields_ = _fields(
        "queries tables last counts chosen", "rows heads table_size most first_blocks last_blocks by_mean"
    )


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if not tensor.is_contiguous():
        raise ValueError("the compiled kernels take contiguous tensors")
    return tensor.data_ptr()


def pages_of(tensor: Tensor) -> Pages:
    """tensor: [blocks, planes, heads, size, width], or one block of that."""
    size, (*strides, _) = tensor.element_size(), (0, *tensor.stride())[-5:]
    return Pages(tensor.data_ptr(), *[stride * size for stride in strides], *tensor.shape[-4:-1], KINDS[tensor.dtype])
