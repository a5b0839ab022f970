"""The digests of a checkpoint's weights. Reading all of a large one takes a while, so they are kept between starts."""

import hashlib
from contextlib import suppress
from pathlib import Path

import torch
import transformers
import xxhash

from blender.cache_folder import cache_folder
from blender.loading.weights import Weights
from storage.durable import write_atomically
from storage.file_stamps import FileStamp

_LEAST_BYTES = 1 << 28  # fewer are read in no time
_LEAST_AGE_SECONDS = 3
_DIGEST_BYTES = 16


def weight_digests(name: str, weights: Weights) -> bytes:
    """One for each weight, in the order of their names."""
    saved = sorted(weights.saved(), key=lambda item: item[0])
    is_large = sum(weight.nbytes for _, weight in saved) >= _LEAST_BYTES
    path = _path_for(name) if is_large else None
    if path:
        with suppress(OSError):
            kept = path.read_bytes()
            if len(kept) == _DIGEST_BYTES * len(saved):
                return kept
    digests = b""
    for _, weight in saved:
        digests += xxhash.xxh3_128_digest(weight.reshape(-1).view(torch.uint8).numpy().data)
        weights.release()
    if path:
        with suppress(OSError):
            write_atomically(path, digests)
    return digests


def _path_for(name: str) -> Path | None:
    """It changes with any write to the checkpoint's folder. None if a write might not show, so nothing may be kept."""
    folder = Path(str(transformers.utils.cached_file(name, "config.json"))).parent
    identity: list[object] = [transformers.__version__]  # which decides the weights' names and layout
    for file in sorted(filter(Path.is_file, folder.iterdir())):
        stamp = FileStamp.of(file)
        if not stamp.shows_next_change(_LEAST_AGE_SECONDS * 10**9):
            return None
        identity.append((file.resolve(), stamp))
    return cache_folder() / "digests" / hashlib.sha256(repr(identity).encode()).hexdigest()
