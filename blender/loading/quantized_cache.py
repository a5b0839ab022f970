"""Keeps the matrices that --quantization has rounded, a file for each, so that the next start reads them."""

import logging
import shutil
from pathlib import Path

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from blender.forms import Form
from blender.kernels.blocks import Blocks
from storage.durable import make_folder, write_atomically

_LEFT_FREE = 2 * 10**9  # the store may be on the same disk, and needs it more

log = logging.getLogger(__name__)


class QuantizedCache:
    """The folder is one checkpoint's, in one quantisation. Several processes may share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._is_writable = True

    def get(self, name: str, form: Form, inputs: int) -> Blocks | None:
        """None if the file is missing or damaged."""
        try:
            with safe_open(self._path(name), "pt") as file:
                parts = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  it is no dict
                metadata = file.metadata()
        except (OSError, SafetensorError):
            return None
        if metadata != _metadata(form, parts):
            return None
        levels = parts["levels"]
        if form.bits == 4:
            levels = torch.cat([levels & 15, levels >> 4], dim=2)
        return Blocks(form, inputs, levels, parts["units"], parts.get("factors"))

    def put(self, name: str, blocks: Blocks) -> None:
        """If the disk is full or read-only, it warns once and keeps nothing more."""
        if not self._is_writable:
            return
        parts = {"levels": blocks.levels, "units": blocks.units}
        if blocks.factors is not None:
            parts["factors"] = blocks.factors
        if blocks.form.bits == 4:
            low, high = blocks.levels.chunk(2, dim=2)
            parts["levels"] = low | high << 4
        try:
            self._write(self._path(name), safetensors.torch.save(parts, _metadata(blocks.form, parts)))
        except OSError as error:
            self._is_writable = False
            log.warning("The quantised weights cannot be kept in %s, so each start rounds them: %s", self.folder, error)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _write(self, path: Path, content: bytes) -> None:
        make_folder(self.folder)
        if shutil.disk_usage(self.folder).free < len(content) + _LEFT_FREE:
            raise OSError("the disk is nearly full")
        write_atomically(path, content)


def _metadata(form: Form, parts: dict[str, Tensor]) -> dict[str, str]:
    checksum = xxhash.xxh3_128()
    for name, part in sorted(parts.items()):
        checksum.update(f"{name} {part.dtype} {tuple(part.shape)}".encode())
        checksum.update(part.reshape(-1).view(torch.uint8).numpy().data)
    return {"form": repr(form), "checksum": checksum.hexdigest()}
