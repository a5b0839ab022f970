"""What a layer keeps for one sequence, in bytes. A layer with an indexer has two caches.

For a sequence of so many tokens, each kind of cache gives:

- `exact`: what it holds.
- `growth`: what one more token adds to that.
- `paged`: what it takes in the pool, in whole pages.
- `peak`: the most that it takes there, which is while the prompt is read.
- `stored`: what it takes in a segment's file.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

from blender.specs import BLOCK_TOKENS, ITEM_BYTES, MOST_STATES, CacheSpec, blocks_for

_INDEX_BYTES = 4
_PLANE_HEADER_BYTES = 125
_TOKENS_PER_DIGEST_TOKEN = 10


@dataclass(frozen=True)
class AttentionCache:
    """Full, sliding-window or latent attention: the kinds that the pool and the store hold."""

    kind: str
    spec: CacheSpec
    dtype: str
    code_bytes: int
    """Sparse decoding's, per token."""

    @property
    def token_bytes(self) -> int:
        return self.spec.token_bytes(self.dtype) + self.code_bytes

    @property
    def page_bytes(self) -> int:
        return self.spec.page_bytes(self.dtype) + BLOCK_TOKENS * self.code_bytes

    def growth(self, tokens: int) -> Fraction:
        return Fraction(self.exact(tokens + 1) - self.exact(tokens))

    def exact(self, tokens: int) -> int:
        return min(tokens, self.spec.sliding_window or tokens) * self.token_bytes

    def paged(self, tokens: int) -> int:
        return self.spec.pages(tokens) * self.page_bytes

    def peak(self, tokens: int) -> int:
        """While the prompt is read, no block has been given back yet."""
        return blocks_for(tokens) * self.page_bytes

    def stored(self, tokens: int) -> int:
        """A segment is stored whole, whatever the window, with its digest's positions."""
        digest = math.ceil(tokens / _TOKENS_PER_DIGEST_TOKEN)
        rows = self.spec.token_bytes(self.dtype) * tokens
        return rows + _INDEX_BYTES * digest + _PLANE_HEADER_BYTES * self.spec.planes


@dataclass(frozen=True)
class Slots:
    """A compressed layer or an indexer: a ring of `window` slots, and one more for every `ratio` tokens."""

    kind: str
    slot_bytes: int
    window: int
    ratio: int
    """At 0 there is only the window."""

    @property
    def page_bytes(self) -> int:
        return BLOCK_TOKENS * self.slot_bytes

    def growth(self, tokens: int) -> Fraction:
        """The mean, since slots come in steps."""
        return Fraction(self.slot_bytes, self.ratio) if self.ratio else Fraction(0)

    def _slots(self, tokens: int) -> int:
        return self.window + (tokens // self.ratio if self.ratio else 0)

    def exact(self, tokens: int) -> int:
        return self._slots(tokens) * self.slot_bytes

    def paged(self, tokens: int) -> int:
        return blocks_for(self._slots(tokens)) * self.page_bytes

    peak = paged
    stored = exact


@dataclass(frozen=True)
class RecurrentState:
    """A recurrent layer's tensors, which make one page whatever the length."""

    kind: str
    page_bytes: int

    def growth(self, tokens: int) -> Fraction:
        return Fraction(0)

    def exact(self, tokens: int) -> int:
        return self.page_bytes

    paged = peak = stored = exact


@dataclass(frozen=True)
class DeltaNetState(RecurrentState):
    """The recurrent layer that is served. A decode step reads one state and writes another, and a segment has none."""

    spec: CacheSpec

    def paged(self, tokens: int) -> int:
        return 2 * self.spec.kv_heads * self.spec.width * ITEM_BYTES["float32"]

    def peak(self, tokens: int) -> int:
        return self.paged(tokens) // 2 * MOST_STATES

    def stored(self, tokens: int) -> int:
        return 0


Cache = AttentionCache | Slots | RecurrentState
