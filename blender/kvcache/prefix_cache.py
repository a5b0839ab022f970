"""KV of earlier requests, for prompts that begin with the same tokens.

Exact KV serves any request. Approximate KV serves only requests with the blend settings that made it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from blender.errors import PoolFullError
from blender.kvcache.block_table import BlockTable, continuable
from blender.kvcache.moving import no_positions
from blender.kvcache.pool import Pool
from blender.kvcache.radix_tree import Entry, Lineage, RadixTree, Tokens
from blender.kvcache.snapshots import Snapshots
from blender.settings import BlendPlan, BlendSettings
from blender.specs import BLOCK_TOKENS, blocks_for
from storage.keys import Scope


@dataclass(frozen=True)
class Provenance:
    """What is approximate in a sequence's KV."""

    exact_until: int | None = None
    """None if nothing is."""
    plan: BlendPlan | None = None
    """That of the last blend, if there was one. Sparse decoding approximates too."""
    stale: np.ndarray = field(default_factory=no_positions)
    """The positions whose KV was computed in another context."""
    moved_from: bytes | None = None
    """The key of the last turn that some of it was moved from."""

    @property
    def is_exact(self) -> bool:
        return self.exact_until is None

    def approximate_from(self, position: int) -> int:
        """What `exact_until` becomes if the KV from this position on is approximate too."""
        return position if self.exact_until is None else self.exact_until


def lineage_of(settings: BlendSettings, moved_from: bytes | None) -> Lineage:
    return (settings, moved_from) if moved_from else settings


@dataclass(frozen=True)
class PrefixMatch:
    """A cached start of a prompt. It holds no block, so it is good only until the pool next gives one out."""

    tokens: int
    path: Sequence[Entry]
    blocks: np.ndarray
    """[groups, blocks]."""
    provenance: Provenance
    state: Entry | None = None
    """The recurrent layers' state after these tokens."""
    branch: int = 0
    """How many tokens had KV. If that is more, other prompts part from this one at a place that lacks a state."""


@dataclass(frozen=True)
class Held:
    """blocks: [groups, blocks], some of them GONE. stale: [tokens]."""

    blocks: np.ndarray
    stale: np.ndarray


class PrefixCache:
    """It holds any blocks that requests leave, or up to `size_bytes`, and gives them back when the pool runs short."""

    def __init__(self, pool: Pool, size_bytes: int | None) -> None:
        self.pool = pool
        self._tree = RadixTree(pool)
        self._snapshots = Snapshots(self._tree)
        self.most_blocks = pool.blocks if size_bytes is None else size_bytes // pool.config.block_bytes
        pool.evict_cached = self._tree.evict

    def match(self, scope: Scope, tokens: Tokens, lineage: Lineage) -> PrefixMatch:
        """The longest start of the tokens that a prefill can go on from."""
        path, matched = self._tree.match(scope, tokens, lineage)
        blocks = self._blocks(path)
        with_kv = continuable(self.pool.config, blocks, matched)
        length, state = with_kv, None
        if self.pool.config.state_blocks:
            snapshot = self._snapshots.last(scope, tokens[:with_kv], lineage)
            length = snapshot.tokens if snapshot else 0
            state = snapshot.entry if snapshot else None
        path = path[: blocks_for(length)]
        return PrefixMatch(
            tokens=length,
            path=path,
            blocks=blocks[:, : len(path)],
            provenance=self._provenance(path, state, length, lineage),
            state=state,
            branch=with_kv,
        )

    def _provenance(self, path: list[Entry], state: Entry | None, length: int, lineage: Lineage) -> Provenance:
        entries = [*path, state] if state else path
        first_inexact = next((index for index, entry in enumerate(entries) if not self._tree.is_exact(entry)), None)
        if first_inexact is None:
            return Provenance()
        return Provenance(
            exact_until=min(first_inexact * BLOCK_TOKENS, length - 1),
            plan=next((entry.plan for entry in reversed(entries) if entry.plan), None),
            stale=np.flatnonzero(_stale(path)[:length]),
            moved_from=lineage[1] if isinstance(lineage, tuple) else None,
        )

    def _blocks(self, path: Sequence[Entry]) -> np.ndarray:
        """[groups, blocks]."""
        return np.array([entry.blocks for entry in path], dtype=np.int64).reshape(-1, len(self.pool.config.groups)).T

    def take(self, match: PrefixMatch) -> BlockTable:
        """As `share`, and it counts as a use."""
        if match.state:
            self._tree.touch([*match.path, match.state])
        else:
            self._tree.touch(match.path[: match.tokens // BLOCK_TOKENS])
        return self.share(match)

    def share(self, match: PrefixMatch) -> BlockTable:
        """A new cache that shares the match's blocks."""
        cache = BlockTable.sharing(self.pool, match.blocks)
        cache.states.share(match.tokens, np.array(match.state.blocks) if match.state else None)
        return cache

    def share_exact(self, scope: Scope, tokens: Tokens) -> BlockTable:
        """A new cache with the whole blocks of exact KV that it has of the tokens, to copy from. Some may be GONE."""
        path, length = self._tree.match(scope, tokens, None)
        return BlockTable.sharing(self.pool, self._blocks(path[: length // BLOCK_TOKENS]))

    def make_writable(self, cache: BlockTable, positions: np.ndarray) -> None:
        """Copies the blocks that a top-up will write to, since it must change no other request's KV.

        In a full pool, a block that is shared with the prefix cache alone is written in place.
        """
        try:
            cache.unshare(positions)
        except PoolFullError:
            blocks = cache.blocks[:, positions // BLOCK_TOKENS]
            if (self.pool.in_sequences[blocks] > 1).any():
                raise

    def held(self, scope: Scope, tokens: Tokens, lineage: Lineage) -> Held:
        """All that it has of the tokens, to copy from. That counts as a use, so making room for the copy spares it."""
        path, length = self._tree.match(scope, tokens, lineage)
        self._tree.touch(path)
        return Held(blocks=self._blocks(path), stale=_stale(path)[:length])

    def keep(
        self, scope: Scope, tokens: Tokens, cache: BlockTable, provenance: Provenance, settings: BlendSettings | None
    ) -> None:
        """Inserts the tokens' KV, which `cache` has. If it is too much, the start stays.

        Approximate KV is filed under the settings. Without settings, only the exact start is kept.
        """
        columns = [tuple(blocks) for blocks in cache.blocks.T.tolist()]
        exact = tokens[: provenance.exact_until]
        paths = []
        if exact:
            paths.append(self._tree.insert(scope, exact, None, map(Entry, columns)))
        if settings and len(exact) < len(tokens):
            with_bits = zip(columns, _stale_bits(provenance.stale, len(columns)), strict=True)
            entries = (Entry(blocks, plan=provenance.plan, stale=bits) for blocks, bits in with_bits)
            paths.append(self._tree.insert(scope, tokens, lineage_of(settings, provenance.moved_from), entries))
        for length in sorted(cache.states.held.keys() & {*cache.states.snapshots, len(tokens)}):
            if length <= len(exact):
                paths.append(self._keep_state(scope, tokens[:length], cache))
            elif settings and length <= len(tokens):
                paths.append(self._keep_state(scope, tokens[:length], cache, settings, provenance.plan))
        for path in reversed(paths):
            self._tree.touch(path)
        self._tree.shrink(self.most_blocks)

    def _keep_state(
        self, scope: Scope, tokens: Tokens, cache: BlockTable, lineage: Lineage = None, plan: BlendPlan | None = None
    ) -> list[Entry]:
        entry = Entry(tuple(cache.states.held[len(tokens)].tolist()), plan)
        return self._snapshots.insert(scope, tokens, lineage, entry)

    def make_exact(self, scope: Scope, tokens: Tokens, cache: BlockTable, *, goes_on: bool) -> None:
        """Puts exact KV in the place of approximate KV, which does not count as a use.

        If the caller `goes_on` from there, the recurrent state is for it alone, and must not crowd others out.
        """
        self._tree.insert(scope, tokens, None, (Entry(tuple(blocks)) for blocks in cache.blocks.T.tolist()))
        if cache.states.held:
            entries = self._keep_state(scope, tokens, cache)
            if goes_on:
                for entry in entries:
                    self._tree.mark_oldest(entry)
        self._tree.shrink(self.most_blocks)

    def evict(self, scope: Scope, tokens: Tokens, lineage: Lineage, start: int) -> None:
        """Drops the tokens' approximate blocks from position `start` on."""
        path, _ = self._tree.match(scope, tokens, lineage)
        self._tree.drop_approximate(path[blocks_for(start) :])

    def forget(self, tenant: str) -> None:
        self._tree.forget(tenant)


def _stale_bits(positions: np.ndarray, blocks: int) -> list[int]:
    """For each of so many blocks, a number with a bit set for each of the positions that it has."""
    stale = np.zeros(blocks * BLOCK_TOKENS, dtype=bool)
    stale[positions] = True
    bits: list[int] = np.packbits(stale, bitorder="little").view("<u8").tolist()
    return bits


def _stale(path: Sequence[Entry]) -> np.ndarray:
    """[tokens], true for the stale ones."""
    bits = np.array([entry.stale for entry in path], dtype="<u8").view(np.uint8)
    return np.unpackbits(bits, bitorder="little").astype(bool)
