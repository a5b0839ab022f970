"""A file with a part of a saved prefix. It has a segment file's form, so the disk tier checks and evicts it alike."""

import os
from collections.abc import Mapping

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from storage.errors import DamagedSegmentError
from storage.kv.disk_tier import DiskTier
from storage.kv.segment_format import FORMAT, read_header, reading


def _memory(part: Tensor) -> memoryview:
    return part.flatten().view(torch.uint8).numpy().data


def serialize(key: str, parts: Mapping[str, Tensor]) -> bytes:
    """The parts are contiguous, and on the CPU."""
    checksums = {name: xxhash.xxh3_64_hexdigest(_memory(part)) for name, part in parts.items()}
    return safetensors.torch.save(dict(parts), {"format": FORMAT, "key": key, **checksums})


def read_into(disk: DiskTier, key: str, parts: Mapping[str, Tensor]) -> None:
    """Fills the blank parts, or raises DamagedSegmentError."""
    with reading(key), disk.open(key) as file:
        extents = read_header(file.fileno(), key)
        for name, part in parts.items():
            extent = extents.get(name)
            if extent is None or (extent.size, f"torch.{extent.dtype}") != (part.nbytes, str(part.dtype)):
                raise DamagedSegmentError(key, f"is misshapen at {name}")
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
        for name, part in parts.items():
            memory, extent = _memory(part), extents[name]
            size = os.preadv(file.fileno(), [memory], extent.offset)
            if size != extent.size or xxhash.xxh3_64_hexdigest(memory) != extent.checksum:
                raise DamagedSegmentError(key, f"fails its checksum at {name}")
