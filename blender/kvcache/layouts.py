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
    row, page = (size(dtype_name(dtype)) // dtype.itemsize for size in (spec.row_bytes, spec.page_bytes))
    (blocks, block), head = buffer.view(dtype).shape, BLOCK_TOKENS * row
    strides = {
        "layer-major": (blocks * page, page, spec.kv_heads * head, head),
        "block-major": (page, block, spec.kv_heads * head, head),
        "head-major": (blocks * page, head, spec.kv_heads * blocks * head, blocks * head),
    }[layout]
    shape = (layers, blocks, spec.planes, spec.kv_heads, BLOCK_TOKENS, row)
    return buffer.view(dtype).as_strided(shape, (*strides, row, 1))
