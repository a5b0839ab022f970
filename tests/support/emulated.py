"""The kernels built for ARM and run under qemu, in the place of a loaded library.

For each call, the tensors that it points into are copied to memory that both processes map, and then back.
"""

import atexit
import ctypes
import mmap
import subprocess
import tempfile
import weakref
from pathlib import Path

import torch

from blender.kernels.cpu.compiler import compiler_for, with_library

_BYTES = 1 << 28
_LOWEST_ADDRESS = 1 << 24  # a smaller argument is a number
_storages = weakref.WeakValueDictionary()


def _noting_data_ptr(tensor):
    _storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
    return torch._C.TensorBase.data_ptr(tensor)


class EmulatedLibrary:
    def __init__(self, target, program):
        torch.Tensor.data_ptr = _noting_data_ptr
        compiler = compiler_for(target, program)
        with tempfile.TemporaryDirectory() as folder, Path(folder, "memory").open("w+b") as file:
            driver, source = Path(folder, "driver"), Path(__file__).with_suffix(".cpp")
            subprocess.run([*compiler, source, "-o", driver], check=True)
            file.truncate(_BYTES)
            self._memory = (ctypes.c_char * _BYTES).from_buffer(mmap.mmap(file.fileno(), _BYTES))
            emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
            command = [*emulator, driver, with_library(compiler, str), file.name, str(_BYTES)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self._base = int(self._process.stdout.readline())
        atexit.register(self._process.communicate)

    def __getattr__(self, name):
        return lambda *arguments: self._call(name, arguments)

    def _call(self, name, arguments):
        self._used, self._copied = 0, {}
        numbers = [*map(self._argument, arguments), *[0] * (7 - len(arguments))]
        print(name, *numbers, file=self._process.stdin, flush=True)
        result = int(self._process.stdout.readline())
        for start, offset in self._copied.items():
            ctypes.memmove(start, ctypes.addressof(self._memory) + offset, _storages[start].nbytes())
        return result

    def _argument(self, given):
        if isinstance(given, int):
            return self._pointer(given) if given >= _LOWEST_ADDRESS else int(given)
        copy = type(given._obj).from_buffer_copy(given._obj)
        self._relocate(copy)
        return self._base + self._put(ctypes.addressof(copy), ctypes.sizeof(copy))

    def _relocate(self, structure):
        for name, kind in structure._fields_:
            if issubclass(kind, ctypes.Structure):
                self._relocate(getattr(structure, name))
            elif kind is ctypes.c_void_p and (address := getattr(structure, name)):
                setattr(structure, name, self._pointer(address))

    def _pointer(self, address):
        start = max(start for start in _storages if start <= address)
        if start not in self._copied:
            self._copied[start] = self._put(start, _storages[start].nbytes())
        return self._base + self._copied[start] + address - start

    def _put(self, address, size):
        offset, self._used = self._used, self._used + size + -size % 64
        assert self._used <= _BYTES
        ctypes.memmove(ctypes.addressof(self._memory) + offset, address, size)
        return offset
