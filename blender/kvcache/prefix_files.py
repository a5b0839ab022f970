"""Exact KV of a prompt's start as files: one for each whole block, with the pool's very bits.

An ending is a file with the KV behind the last whole block. It also has the state of any recurrent layers, which can
go on from nowhere else.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blender.kvcache.block_table import GONE, BlockTable
from blender.kvcache.layouts import dtype_name
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.specs import BLOCK_TOKENS, SHORTEST_SAVED_PREFIX
from storage.keys import Scope, segment_key
from storage.kv.segment_store import SegmentStore

_VERSION = 1  # of the pool's numbers. A change to what exact KV is needs a new one.
_STATE = "state"

Parts = dict[str, Tensor]


@dataclass(frozen=True)
class PrefixFile:
    key: str
    parent: str | None
    """The key of the block before it."""
    start: int
    end: int
    has_state: bool = False


@dataclass(frozen=True)
class SavedPrefix:
    """What the disk has of a prompt."""

    blocks: Sequence[PrefixFile] = ()
    endings: Sequence[PrefixFile] = ()
    """The shortest first."""


class PrefixKeys:
    """Any thread may ask. A key stands for all tokens up to its file's end, and for how their KV was computed."""

    def __init__(self, config: KVCacheConfig) -> None:
        model, kernels = config.model, config.model.kernels
        self._fingerprint = model.fingerprint
        self._dtype = dtype_name(config.dtype)
        self._arithmetic = f"prefix {_VERSION} {type(kernels).__name__} {kernels.device.type} {kernels.dtype}"
        self.has_states = model.geometry.is_hybrid

    def blocks(self, scope: Scope, tokens: Sequence[int]) -> list[PrefixFile]:
        """The files of the tokens' whole blocks, whether or not the disk has them."""
        files = []
        parent = None
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            start = end - BLOCK_TOKENS
            key = self._key(f"block after {parent}", scope, tokens[start:end])
            files.append(PrefixFile(key, parent=parent, start=start, end=end))
            parent = key
        return files

    def ending(self, scope: Scope, tokens: Sequence[int], blocks: Sequence[PrefixFile], end: int) -> PrefixFile:
        """The ending of the first `end` tokens. `blocks` are the files of the tokens' whole blocks."""
        last = blocks[end // BLOCK_TOKENS - 1]
        key = self._key(f"ending after {last.key}", scope, tokens[last.end : end])
        return PrefixFile(key, parent=last.key, start=last.end, end=end, has_state=self.has_states)

    def first(self, scope: Scope, tokens: Sequence[int]) -> str | None:
        """The key that all of a prompt's other files follow. None if it is too short to have any."""
        if len(tokens) <= SHORTEST_SAVED_PREFIX:
            return None
        return self.blocks(scope, tokens[:BLOCK_TOKENS])[0].key

    def _key(self, place: str, scope: Scope, tokens: Sequence[int]) -> str:
        return segment_key(self._fingerprint, f"{self._arithmetic} {place}", self._dtype, scope, tokens)

    def find(self, store: SegmentStore, scope: Scope, tokens: Sequence[int]) -> SavedPrefix:
        """Asks the disk which of the tokens' files it has."""
        blocks = []
        for file in self.blocks(scope, tokens):
            if store.locate(file.key) == "miss":
                break
            blocks.append(file)
        covered = len(blocks) * BLOCK_TOKENS
        first = SHORTEST_SAVED_PREFIX if self.has_states else max(SHORTEST_SAVED_PREFIX, covered + 1)
        ends = range(first, min(len(tokens) + 1, covered + BLOCK_TOKENS))
        endings = (self.ending(scope, tokens, blocks, end) for end in ends)
        return SavedPrefix(blocks, [file for file in endings if store.locate(file.key) != "miss"])


def blank_parts(pool: Pool, file: PrefixFile) -> Parts:
    """Empty tensors on the CPU for the file's contents.

    A group of layers has [layers, planes, kv_heads, tokens, width], and the state [heads, width].
    """
    parts = {}
    for name, group in _groups(pool, file).items():
        *outer, _, width = pool.pages_of(group, 0).shape
        parts[name] = torch.empty(*outer, file.end - file.start, width, dtype=pool.config.dtype)
    if file.has_state:
        heads = sum(spec.kv_heads for spec in pool.config.model.geometry.specs if spec.is_recurrent)
        parts[_STATE] = torch.empty(heads, pool.config.state_width, dtype=torch.float32)
    return parts


def copy_out(cache: BlockTable, file: PrefixFile) -> Parts | None:
    """The file's contents, from the pool. None if a sliding window has dropped some.

    It leaves out a block's unused rows, which may have another request's KV.
    """
    if file.start < file.end and GONE in cache.blocks[:, file.start // BLOCK_TOKENS]:
        return None
    parts = blank_parts(cache.pool, file)
    for part, place in _places(cache, file, parts):
        _copy(place, part)
    return parts


def copy_in(cache: BlockTable, file: PrefixFile, parts: Parts) -> None:
    """Writes the file's contents to the pool. The cache must have unshared blocks for its tokens and state."""
    for part, place in _places(cache, file, parts):
        _copy(part, place)


def _copy(source: Tensor, target: Tensor) -> None:
    """On a CPU, torch would gather its threads for each of these small copies, which on a busy one takes far longer."""
    if source.is_cpu and target.is_cpu:
        np.copyto(target.view(torch.uint8).numpy(), source.view(torch.uint8).numpy())
    else:
        target.copy_(source)


def _groups(pool: Pool, file: PrefixFile) -> dict[str, int]:
    """The groups of layers by their parts' names. A part for each layer would take longer to handle than to read."""
    if file.start == file.end:
        return {}
    return {f"group.{group:03}": group for group in range(len(pool.config.groups))}


def _places(cache: BlockTable, file: PrefixFile, parts: Parts) -> list[tuple[Tensor, Tensor]]:
    """Each part, or piece of the state, and its view in the pool."""
    pool = cache.pool
    pairs = []
    for name, group in _groups(pool, file).items():
        block = int(cache.blocks[group, file.start // BLOCK_TOKENS])
        pairs.append((parts[name], pool.pages_of(group, block)[..., : file.end - file.start, :]))
    if file.has_state:
        pieces = parts[_STATE].split(pool.config.states_a_block)
        for piece, block in zip(pieces, cache.states.held[file.end].tolist(), strict=True):
            pairs.append((piece, pool.states[block, : len(piece)]))
    return pairs
