"""KV of earlier requests, for prompts that begin with the same tokens.

A follow-up, which holds the whole of an earlier prompt and has its blend settings, takes all that they share. Any other
prompt takes exact KV only, and none past its own first segment: blended KV was chosen for one question, and a request
that asks for a mode must get that mode's work.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import Pool
from blender.prompt import Prompt
from blender.settings import BlendPlan, BlendSettings
from blender.specs import BLOCK_TOKENS
from storage.keys import Scope

_MOST_ENTRIES = 64  # bounds the search in `find`


@dataclass(frozen=True)
class PrefixMatch:
    """A new cache that shares the KV of a prompt's first tokens."""

    cache: BlockTable
    tokens: int = 0
    blended_by: BlendPlan | None = None
    exact_until: int | None = None
    """None if all of that KV is exact."""


@dataclass(frozen=True)
class _Entry:
    scope: Scope
    tokens: tuple[int, ...]
    held: int
    """At most this many of the tokens have their KV kept."""
    exact: int
    """How many of the tokens have exact KV."""
    asked: int = 0
    """How many were a turn's prompt. A prefix has no settings, and no follow-ups."""
    settings: BlendSettings | None = None
    blended_by: BlendPlan | None = None


class PrefixCache:
    """It holds blocks of the pool, up to its size, and gives them back when the pool runs short."""

    def __init__(self, pool: Pool, size_bytes: int) -> None:
        self._pool, self._size = pool, size_bytes
        self._caches: OrderedDict[_Entry, BlockTable] = OrderedDict()
        self.references = np.zeros_like(pool.references)
        """Its own part of the pool's."""
        pool.reclaim = self._reclaim

    def match(self, prompt: Prompt, settings: BlendSettings) -> tuple[int, _Entry | None]:
        """How many of the prompt's tokens it has."""
        own = [(_usable(entry, prompt, settings), entry) for entry in self._caches if entry.scope == prompt.scope]
        usable = [(tokens, entry) for tokens, entry in own if tokens and self._caches[entry].can_continue(tokens)]
        return max(usable, key=lambda found: (found[0], -len(found[1].tokens))) if usable else (0, None)

    def find(self, prompt: Prompt, settings: BlendSettings) -> PrefixMatch:
        tokens, entry = self.match(prompt, settings)
        if entry is None:
            return PrefixMatch(BlockTable(self._pool))
        self._caches.move_to_end(entry)
        cache = self._caches[entry].fork(tokens)
        return (
            PrefixMatch(cache, tokens, entry.blended_by, entry.exact)
            if tokens > entry.exact
            else PrefixMatch(cache, tokens)
        )

    def keep_prefix(self, prompt: Prompt, cache: BlockTable) -> None:
        """Keeps the prompt's prefix, or as much of it as fits."""
        length = self._fitting(cache, prompt.prefix)
        entry = _Entry(prompt.scope, prompt.tokens[:length], length, length)
        if entry not in self._caches:
            self._keep(entry, cache)

    def keep_turn(
        self,
        prompt: Prompt,
        settings: BlendSettings,
        answer: Sequence[int],
        cache: BlockTable,
        blended_by: BlendPlan | None,
        exact_until: int | None = None,
    ) -> None:
        """`answer` has the tokens that decoding has put in the cache. Of too large a turn, it keeps the start."""
        tokens = (*prompt.tokens, *answer)
        # A blended turn's prefix is an entry of its own.
        exact = 0 if blended_by else len(tokens) if exact_until is None else exact_until
        held = self._fitting(cache, len(tokens))
        prefix = _Entry(prompt.scope, prompt.tokens[: prompt.prefix], prompt.prefix, prompt.prefix)
        whole = min(held, exact) >= prompt.prefix and (cache.blocks >= 0).all()
        if whole and not prompt.spans and prefix in self._caches:  # the turn takes over from it
            self._drop(prefix)
        self._keep(_Entry(prompt.scope, tokens, held, exact, len(prompt.tokens), settings, blended_by), cache)

    def _fitting(self, cache: BlockTable, tokens: int) -> int:
        """How many of the tokens fit, with room left for a few prefixes."""
        most = self._size * 15 // 16 // self._pool.config.block_bytes
        return min(tokens, int(((cache.blocks >= 0).sum(0).cumsum() <= most).sum()) * BLOCK_TOKENS)

    def _keep(self, entry: _Entry, cache: BlockTable) -> None:
        if entry in self._caches:
            self._drop(entry)
        if entry.held and cache.can_continue(entry.held):
            self._caches[entry] = cache.fork(entry.held)
            self.references[self._caches[entry].held] += 1
        block_bytes = self._pool.config.block_bytes
        while len(self._caches) > _MOST_ENTRIES or np.count_nonzero(self.references) * block_bytes > self._size:
            self._drop(next(iter(self._caches)))

    def _drop(self, entry: _Entry) -> None:
        with self._caches.pop(entry) as cache:
            self.references[cache.held] -= 1

    def _reclaim(self, count: int) -> None:
        """Frees so many blocks, or if it has too few to itself, none."""
        wanted = self._pool.free + count
        if np.count_nonzero((self.references > 0) & (self.references == self._pool.references)) >= count:
            while self._pool.free < wanted:
                self._drop(next(iter(self._caches)))

    def forget(self, tenant: str) -> None:
        for entry in [entry for entry in self._caches if entry.scope.tenant == tenant]:
            self._drop(entry)


def _usable(entry: _Entry, prompt: Prompt, settings: BlendSettings) -> int:
    shared = _common_length(entry.tokens, prompt.tokens[:-1])
    # The earlier prompt's last token may have merged with the answer's first.
    if entry.settings == settings and entry.asked - 1 <= shared and entry.asked < len(prompt.tokens):
        shared = min(shared, entry.held)
        return next((span.positions.start for span in prompt.spans if shared in span.positions), shared)
    return min(shared, entry.held, entry.exact, prompt.prefix)


def _common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
