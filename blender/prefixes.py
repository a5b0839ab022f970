"""KV of earlier requests, for prompts that begin with the same tokens.

A follow-up, which holds the whole of an earlier prompt and has its blend settings, takes all that they share. Any other
prompt takes exact KV only, and none past its own first segment: blended KV was chosen for one question, and a request
that asks for a mode must get that mode's work.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import LRUCache
from torch import Tensor

from blender.model.cache import KVCache
from blender.model.model import Model
from blender.planning import Plan
from blender.prompt import Prompt
from blender.settings import BlendSettings
from storage.keys import Scope


@dataclass(frozen=True)
class Known:
    """kv: [layers, 2, kv_heads, tokens, head_dim], of a prompt's first tokens."""

    kv: Tensor | None = None
    blended_by: Plan | None = None

    @property
    def tokens(self) -> int:
        return 0 if self.kv is None else self.kv.shape[3]

    def cache(self, model: Model, tokens: int) -> KVCache:
        cache = KVCache(model, tokens)
        if self.kv is not None:
            cache.restore(self.kv)
        return cache


NOTHING = Known()


@dataclass(frozen=True)
class _Entry:
    scope: Scope
    tokens: tuple[int, ...]
    held: int
    """At most this many of the tokens have their KV kept."""
    exact: int
    """How many of the tokens have exact KV."""
    asked: int = 0
    """How many were a turn's prompt. An opening has no settings, and no follow-ups."""
    settings: BlendSettings | None = None
    blended_by: Plan | None = None


class PrefixCache:
    def __init__(self, size_bytes: int) -> None:
        # Counting every entry as at least a 64th of the size bounds the search in `find`.
        self._kv: LRUCache[_Entry, Tensor] = LRUCache(size_bytes, getsizeof=lambda kv: max(kv.nbytes, size_bytes // 64))

    def find(self, prompt: Prompt, settings: BlendSettings) -> Known:
        usable = {entry: _usable(entry, prompt, settings) for entry in self._kv if entry.scope == prompt.scope}
        if not any(usable.values()):
            return NOTHING
        best = max(usable, key=lambda entry: (usable[entry], -len(entry.tokens)))
        return Known(self._kv[best][:, :, :, : usable[best]], best.blended_by if usable[best] > best.exact else None)

    def keep_opening(self, prompt: Prompt, cache: KVCache) -> None:
        """Keeps the prompt's prefix, or as much of it as fits."""
        length = min(prompt.prefix, self._fitting(cache))
        entry = _Entry(prompt.scope, prompt.tokens[:length], length, length)
        if length and entry not in self._kv:
            self._kv[entry] = cache.snapshot(length)

    def keep_turn(
        self, prompt: Prompt, settings: BlendSettings, answer: Sequence[int], cache: KVCache, blended_by: Plan | None
    ) -> None:
        """Takes the cache over, so nothing may write to it afterwards. Of one that is too large, it keeps the start."""
        tokens, fitting = (*prompt.tokens, *answer), self._fitting(cache)
        kv = cache.kv if cache.kv.shape[3] <= fitting else cache.snapshot(fitting)
        exact = 0 if blended_by else len(tokens)  # a blended turn's opening is an entry of its own
        if fitting:
            self._kv[_Entry(prompt.scope, tokens, fitting, exact, len(prompt.tokens), settings, blended_by)] = kv

    def _fitting(self, cache: KVCache) -> int:
        """How many tokens fill the cache, but for room for a few openings."""
        return int(self._kv.maxsize) * 15 // 16 // cache.kv[:, :, :, 0].nbytes

    def forget(self, tenant: str) -> None:
        for entry in [entry for entry in self._kv if entry.scope.tenant == tenant]:
            del self._kv[entry]


def _usable(entry: _Entry, prompt: Prompt, settings: BlendSettings) -> int:
    shared = _common_length(entry.tokens, prompt.tokens[:-1])
    # The earlier prompt's last token may have merged with the answer's first.
    if entry.settings == settings and entry.asked - 1 <= shared and entry.asked < len(prompt.tokens):
        shared = min(shared, entry.held)
        return next((span.positions.start for span in prompt.spans if shared in span.positions), shared)
    return min(shared, entry.held, entry.exact, prompt.prefix)


def _common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
