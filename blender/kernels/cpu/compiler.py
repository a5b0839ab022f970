"""Compiles the C++ kernels for this CPU on first use and caches the library."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from blender.cache_folder import cache_folder

T = TypeVar("T")

_SOURCES = Path(__file__).parent
_FLAGS = ("-O3", "-std=c++17", "-pthread", "-fPIC", "-fno-strict-aliasing", "-fno-math-errno")
_LIST_MACROS = ("-E", "-dM", "-x", "c++", os.devnull)
_NATIVE = {"aarch64": "-mcpu=native", "arm64": "-mcpu=apple-m1"}  # the second is macOS's name, and its oldest


class CompilerError(Exception):
    """The kernels cannot be built on this machine."""


def compiler_for(target: str | None = None, program: str | None = None) -> list[str]:
    """`target` is the flag that names a CPU, which by default is this one.

    clang's OpenMP would be a second one beside torch's, and Apple's has none, so with clang the kernels do without.
    """
    first, *own = shlex.split(program or os.environ.get("CXX") or "c++")
    is_clang = b"__clang__" in _run([first, *own, *_LIST_MACROS])
    target = target or _NATIVE.get(platform.machine(), "-march=native")
    return [first, *_FLAGS, target, *([] if is_clang else ["-fopenmp"]), *own]


def load_library(target: str | None = None, program: str | None = None) -> ctypes.CDLL:
    return with_library(compiler_for(target, program), lambda path: ctypes.CDLL(str(path)))


def with_library(compiler: list[str], load: Callable[[Path], T]) -> T:
    """The file may be gone once `load` has returned."""
    # The compiler's macros name its version and the CPU's features, so machines may share a cache folder.
    digest = hashlib.sha256(repr(compiler).encode() + _run([*compiler, *_LIST_MACROS]))
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    name = f"kernels-{digest.hexdigest()[:16]}.so"
    cache = cache_folder()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        return load(_build(compiler, cache / name))
    except OSError:  # a read-only home folder
        with tempfile.TemporaryDirectory() as folder:
            try:
                return load(_build(compiler, Path(folder, name)))
            except OSError as error:
                raise CompilerError(str(error)) from error


def _build(compiler: list[str], library: Path) -> Path:
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built = Path(folder, library.name)
            _run([*compiler, "-shared", str(_SOURCES / "kernels.cpp"), "-o", str(built)])
            built.replace(library)
    return library


def _run(command: list[str]) -> bytes:
    try:
        done = subprocess.run(command, capture_output=True, check=False)
    except OSError as error:
        raise CompilerError(f"no C++ compiler runs as {command[0]!r}") from error
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise CompilerError(next((line for line in lines if "error" in line), f"{command[0]} failed"))
    return done.stdout
