"""Compiles the C++ kernels for this CPU on first use and caches the library."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

_SOURCES = Path(__file__).parent
_FLAGS = ("-O3", "-std=c++17", "-fopenmp", "-fPIC", "-fno-strict-aliasing", "-fno-math-errno")


class CompilerError(Exception):
    """The kernels cannot be built on this machine."""


def load_library(architecture: str = "native") -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, f"-march={architecture}"]
    # The compiler's macros name its version and the CPU's features, so machines may share a cache folder.
    digest = hashlib.sha256(repr(compiler).encode() + _run([*compiler, "-E", "-dM", "-x", "c++", os.devnull]))
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    name = f"kernels-{digest.hexdigest()[:16]}.so"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvblend"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        return _build(compiler, cache / name)
    except OSError:  # a read-only home folder
        with tempfile.TemporaryDirectory() as folder:
            try:
                return _build(compiler, Path(folder, name))
            except OSError as error:
                raise CompilerError(str(error)) from error


def _build(compiler: list[str], library: Path) -> ctypes.CDLL:
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built = Path(folder, library.name)
            _run([*compiler, "-shared", str(_SOURCES / "kernels.cpp"), "-o", str(built)])
            built.replace(library)
    return ctypes.CDLL(str(library))


def _run(command: list[str]) -> bytes:
    try:
        done = subprocess.run(command, capture_output=True, check=False)
    except OSError as error:
        raise CompilerError(f"no C++ compiler runs as {command[0]!r}") from error
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise CompilerError(next((line for line in lines if "error" in line), f"{command[0]} failed"))
    return done.stdout
