"""Exact KV of prompts' openings, such as a system prompt, kept between requests."""

from cachetools import LRUCache
from torch import Tensor

from blender.model.cache import KVCache
from blender.prompt import Prompt
from storage.segment import Scope


class PrefixCache:
    def __init__(self, size_bytes: int) -> None:
        # Counting every entry as at least a 64th of the size bounds the search in `restore`.
        self._snapshots: LRUCache[tuple[Scope, tuple[int, ...]], Tensor] = LRUCache(
            size_bytes, getsizeof=lambda snapshot: max(snapshot.nbytes, size_bytes // 64)
        )

    def restore(self, prompt: Prompt, cache: KVCache) -> int:
        """Fills the cache with as much of the prompt's prefix as is known. Returns how many tokens that is."""
        prefix = prompt.tokens[: prompt.prefix]
        shared = {key: _common_length(key[1], prefix) for key in self._snapshots if key[0] == prompt.scope}
        if not any(shared.values()):
            return 0
        best = max(shared, key=shared.__getitem__)
        cache.restore(self._snapshots[best][:, :, :, : shared[best]])
        return shared[best]

    def remember(self, prompt: Prompt, cache: KVCache) -> None:
        key = (prompt.scope, prompt.tokens[: prompt.prefix])
        size = cache.kv[:, :, :, : prompt.prefix].nbytes
        if key not in self._snapshots and 0 < size <= self._snapshots.maxsize:
            self._snapshots[key] = cache.snapshot(prompt.prefix)


def _common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
