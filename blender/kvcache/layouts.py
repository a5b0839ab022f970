"""The orders in which a pool's one buffer can hold its pages."""

import torch
from torch import Tensor

from blender.kernels.interface import Layout
from blender.specs import BLOCK_TOKENS, CacheSpec


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def lay_out(layout: Layout, spec: CacheSpec, layers: int, buffer: Tensor, dtype: torch.dtype) -> Tensor:
    """A view [layers, blocks, planes, kv_heads, BLOCK_TOKENS, width] of buffer: [blocks, bytes].

    Pages stride by their padded size and are compact inside. Head-major splits a page up, so it pads the layer's end.
    """
    # Sizes and strides count items of the dtype.
    row = spec.row_bytes(dtype_name(dtype)) // dtype.itemsize
    page = spec.page_bytes(dtype_name(dtype)) // dtype.itemsize
    head = BLOCK_TOKENS * row
    blocks, block = buffer.view(dtype).shape
    match layout:
        case "layer-major":
            strides = (blocks * page, page, spec.kv_heads * head, head)
        case "block-major":
            strides = (page, block, spec.kv_heads * head, head)
        case "head-major":
            strides = (blocks * page, head, spec.kv_heads * blocks * head, blocks * head)
    shape = (layers, blocks, spec.planes, spec.kv_heads, BLOCK_TOKENS, row)
    return buffer.view(dtype).as_strided(shape, (*strides, row, 1))
