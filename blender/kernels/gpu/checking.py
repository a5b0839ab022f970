"""Chooses the Triton kernels only if they run here and agree with the reference. Importing this needs no triton."""

import logging
from collections.abc import Iterable

import torch

from blender.kernels.gpu.trials import KernelTrials
from blender.kernels.interface import Kernels, Scoring
from blender.kernels.plain import PlainKernels
from blender.specs import CacheSpec

log = logging.getLogger(__name__)

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
"""Relative to the size of a result's row."""
_INT8_TOLERANCE = 2e-2
"""A number on the edge of two levels may round to either."""


class MismatchError(Exception):
    """A kernel's result is not the reference's."""


def checked_kernels(
    device: torch.device, dtype: torch.dtype, heads: int, kinds: Iterable[tuple[CacheSpec, Scoring]]
) -> Kernels:
    try:
        from blender.kernels.gpu.kernels import TritonKernels

        kernels = TritonKernels(device, dtype)
        for spec, scoring in kinds:
            compare(kernels, KernelTrials(device, dtype, spec, heads, scoring))
    except Exception as error:  # Triton's compiler, its assembler and the driver share no narrower class.
        cause = str(error).strip().rpartition("\n")[2]
        log.warning("Using plain torch, which is slower than the Triton kernels: %s: %s", type(error).__name__, cause)
        return PlainKernels(device, dtype)
    return kernels


def compare(kernels: Kernels, trials: KernelTrials) -> None:
    """Raises MismatchError at the first trial in which any row differs from the reference's."""
    reference = PlainKernels(kernels.device, kernels.dtype)
    for name, trial in trials.all():
        tolerance = max(_TOLERANCES[kernels.dtype], _INT8_TOLERANCE if name.endswith("into int8") else 0)
        for found, expected in zip(trial(kernels), trial(reference), strict=True):
            sizes = expected.float().norm(dim=-1).clamp(min=1e-6)
            error = float(((found.float() - expected.float()).norm(dim=-1) / sizes).max())
            if not error <= tolerance:
                raise MismatchError(f"{name} differs from the reference by {error:.2g}")
