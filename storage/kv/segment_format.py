"""A segment file's header: safetensors', with a format version, the key and a checksum per part in the metadata.

Nothing is allocated by a size that a header gives, and nothing here imports torch.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from storage.errors import DamagedSegmentError

FORMAT = "kvblend-segment-1"
_MAX_HEADER_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20
_TYPES = {
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I32": ("int32", 4),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
}


class Extent(NamedTuple):
    """A part's place in the file."""

    offset: int
    size: int
    dtype: str
    checksum: str


@contextmanager
def reading(key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DamagedSegmentError(key, f"cannot be read: {error.strerror}", lasting=False) from error


def read_header(descriptor: int, key: str) -> dict[str, Extent]:
    """The parts by name. They lie inside the file, and fill it."""
    with reading(key):
        length, size = int.from_bytes(os.pread(descriptor, 8, 0), "little"), os.fstat(descriptor).st_size
        if length > min(_MAX_HEADER_BYTES, size - 8):
            raise DamagedSegmentError(key, "has an unreadable header")
        text = os.pread(descriptor, length, 8)
    try:
        header = json.loads(text)
        metadata = header.pop("__metadata__")
        if (metadata.pop("format"), metadata.pop("key")) != (FORMAT, key):
            raise DamagedSegmentError(key, "holds another format or key")
        extents = {name: _extent(header[name], 8 + length, checksum) for name, checksum in metadata.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedSegmentError(key, "has an unreadable header") from error
    end = 8 + length
    for extent in sorted(extents.values(), key=lambda extent: extent.offset):
        end = end + extent.size if extent.offset == end else -1
    if end != size or not extents:
        raise DamagedSegmentError(key, "is cut short or misshapen")
    return extents


def _extent(entry: Any, start: int, checksum: Any) -> Extent:
    (low, high), shape, (dtype, item_bytes) = entry["data_offsets"], tuple(entry["shape"]), _TYPES[entry["dtype"]]
    sound = len(shape) <= 5 and set(map(type, (low, high, *shape))) == {int} and min(low, high, *shape) >= 0
    if not sound or high - low != math.prod(shape) * item_bytes:
        raise ValueError("a part's shape does not fit its bytes")
    return Extent(start + low, high - low, dtype, checksum)


def check_file(path: Path, key: str) -> None:
    """Raises DamagedSegmentError unless every part passes its checksum."""
    with reading(key), path.open("rb", buffering=0) as file:
        for name, extent in read_header(file.fileno(), key).items():
            digest, end = xxhash.xxh3_64(), extent.offset + extent.size
            for at in range(extent.offset, end, _CHUNK_BYTES):
                digest.update(os.pread(file.fileno(), min(_CHUNK_BYTES, end - at), at))
            if digest.hexdigest() != extent.checksum:
                raise DamagedSegmentError(key, f"fails its checksum at {name}")
