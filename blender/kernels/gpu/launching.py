"""How the kernels are declared and started."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor


def kernel(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`, naming the arguments whose value or alignment changes by call and must not cause a recompile."""
    return triton.jit(do_not_specialize=varying, do_not_specialize_on_alignment=varying)  # type: ignore[no-any-return]


def launch(function: Any, grid: tuple[int, ...], leading: Tensor, /, *arguments: object, **options: int) -> None:
    # Triton launches on the thread's current device, wherever the tensors are.
    with torch.cuda.device_of(leading):
        function[grid](leading, *arguments, **options)


def tiles_for(count: int, tile: int) -> int:
    """As `triton.cdiv`, which takes microseconds on the host."""
    return -(-count // tile)


def padded(count: int) -> int:
    """The next power of two, which each side of a tile has to be."""
    return 1 << (count - 1).bit_length()
