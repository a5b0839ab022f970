"""The sets of kernels by name. An x86 CPU also runs the AVX2 build, as haswell, and the ARM builds under qemu.

`conftest.py` marks the tests of those as slow.
"""

import functools
import os
import platform
import shutil

import pytest
import torch

from blender.kernels.cpu.compiler import load_library
from blender.kernels.cpu.native import NativeKernels
from blender.kernels.plain import PlainKernels
from tests.support.emulated import EmulatedLibrary

ON_X86_LINUX = platform.machine() == "x86_64" and platform.system() == "Linux"
_ARM = {
    "arm_dotprod": ("-mcpu=neoverse-n1", "aarch64-linux-gnu-g++"),
    "arm_clang_i8mm": ("-march=armv8.2-a+dotprod+i8mm", "clang++ --target=aarch64-linux-gnu"),  # it has no OpenMP
}
COMPILED = ["native-float32", "native-bfloat16", "haswell-float32"]
COMPILED += [f"{name}-float32" for name in _ARM]


@functools.cache
def library(name):
    if name not in _ARM:
        return load_library(None if name == "native" else f"-march={name}")
    if not all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-g++", "clang++"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs qemu, clang and a cross-compiler.")
    return EmulatedLibrary(*_ARM[name])


def kernels_for(name):
    if name == "torch":
        return PlainKernels(torch.device("cpu"), torch.float32)
    architecture, dtype = name.split("-")
    if not (ON_X86_LINUX or architecture == "native") or (
        dtype == "bfloat16" and not library(architecture).has_bfloat16()
    ):
        pytest.skip(f"this machine does not run {name}")
    return NativeKernels(library(architecture), getattr(torch, dtype))
