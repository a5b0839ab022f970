"""Picks the device, the dtype and the kernels for this hardware."""

import logging
import math
from collections.abc import Collection

import torch

from blender.errors import ModelError
from blender.kernels.cpu.compiler import CompilerError, load_library
from blender.kernels.cpu.native import HEAD_DIM_MULTIPLE, NativeKernels
from blender.kernels.interface import Kernels, Scoring
from blender.kernels.plain import PlainKernels
from blender.specs import CacheSpec

log = logging.getLogger(__name__)


def choose_kernels(
    device_name: str,
    dtype_name: str,
    heads: int,
    kinds: Collection[tuple[CacheSpec, Scoring]],
    *,
    compiled: bool = True,
) -> Kernels:
    """Either name may be "auto". `kinds` has the model's kinds of attention.

    Without hardware for it, bfloat16 is several times slower than float32 on a CPU.
    """
    device = choose_device(device_name)
    dtype: torch.dtype | None = None if dtype_name == "auto" else getattr(torch, dtype_name)
    if device.type != "cpu":
        native_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = dtype or (torch.bfloat16 if native_bfloat16 else torch.float16)
        if compiled and device.type == "cuda" and not any(scoring.sinks for _, scoring in kinds):
            from blender.kernels.gpu.checking import checked_kernels

            if device.index is not None:
                torch.cuda.set_device(device)  # Triton launches on the calling thread's device
            return checked_kernels(device, dtype, heads, kinds)
        return PlainKernels(device, dtype)
    if compiled:
        try:
            return _compiled(dtype, math.gcd(*(math.gcd(spec.width, own.value_width) for spec, own in kinds)))
        except CompilerError as error:
            log.warning("Using plain torch, which is several times slower than the compiled CPU kernels: %s", error)
    return PlainKernels(device, dtype or torch.float32)


def _compiled(dtype: torch.dtype | None, head_dim: int) -> Kernels:
    if head_dim % HEAD_DIM_MULTIPLE:
        raise CompilerError(f"they need a head size that is a multiple of {HEAD_DIM_MULTIPLE}, not {head_dim}")
    library = load_library()
    supported = [torch.float32, torch.bfloat16] if library.has_bfloat16() else [torch.float32]
    if dtype not in (None, *supported):
        raise CompilerError(f"they do not compute in {dtype} on this CPU")
    return NativeKernels(library, dtype or supported[-1])


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].split(". ")[0].rstrip(".")
        raise ModelError(f"The device {name!r} cannot be used: {cause}. Use cpu, or cuda for an NVIDIA GPU.") from error
    if device.type not in ("cpu", "cuda"):
        log.warning("The device %r gets plain torch, and has not been tested.", name)
    return device
