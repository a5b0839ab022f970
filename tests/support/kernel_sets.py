"""The sets of kernels by name. A CPU with AVX-512 runs the AVX2 build too, as haswell."""

import functools
import platform

import pytest
import torch

from blender.kernels.cpu.compiler import load_library
from blender.kernels.cpu.native import NativeKernels
from blender.kernels.plain import PlainKernels

ON_X86_LINUX = platform.machine() == "x86_64" and platform.system() == "Linux"
COMPILED = ["native-float32", "native-bfloat16", "haswell-float32"]
library = functools.cache(load_library)


def kernels_for(name):
    if name == "torch":
        return PlainKernels(torch.device("cpu"), torch.float32)
    architecture, dtype = name.split("-")
    if not ON_X86_LINUX or (dtype == "bfloat16" and not library(architecture).has_bfloat16()):
        pytest.skip(f"this machine does not run {name}")
    return NativeKernels(library(architecture), getattr(torch, dtype))
