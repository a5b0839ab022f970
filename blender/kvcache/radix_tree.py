"""The pool's blocks by the tokens that lead up to them, with the least lately used given back first.

A node is a block's worth of tokens, or fewer at a leaf. It has either one exact entry, or an approximate one for each
of some blend settings. The ancestors of an exact entry are exact.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from blender.kvcache.block_table import GONE
from blender.kvcache.pool import Pool
from blender.settings import BlendPlan, BlendSettings
from blender.specs import BLOCK_TOKENS
from storage.keys import Scope

Tokens = tuple[int, ...]
Lineage = BlendSettings | tuple[BlendSettings, bytes] | None
"""The settings that approximate KV was made with, and that it serves. None stands for exact KV, which serves all.

KV that was moved from an earlier turn has that turn's key too. It bears traces of text that is no longer ahead of it,
so it serves that conversation alone.
"""

_TOKENS = attrgetter("tokens")


@dataclass(eq=False)
class Entry:
    blocks: tuple[int, ...]
    """One for each group of layers, or those of a snapshot."""
    plan: BlendPlan | None = None
    stale: int = 0
    """A bit for each token whose KV was computed in another context."""


@dataclass(eq=False)
class _Node:
    tokens: Tokens
    parent: "_Node | Scope"
    children: list["_Node"] = field(default_factory=list)
    """In the order of their tokens, so those that share most with some tokens stand next to where these would."""
    entries: dict[Lineage, Entry] = field(default_factory=dict)

    def entry(self, lineage: Lineage) -> Entry | None:
        return self.entries.get(None) or self.entries.get(lineage)

    def child(self, tokens: Tokens) -> "_Node | None":
        at = bisect.bisect_left(self.children, tokens, key=_TOKENS)
        return self.children[at] if at < len(self.children) and self.children[at].tokens == tokens else None

    def nearest(self, tokens: Tokens, lineage: Lineage) -> "tuple[int, _Node, Entry] | None":
        """The child that shares the most of the tokens, and how many."""
        at, found = bisect.bisect_left(self.children, tokens, key=_TOKENS), []
        for side in (range(at, len(self.children)), range(at - 1, -1, -1)):
            for child in map(self.children.__getitem__, side):
                if entry := child.entry(lineage):
                    found.append((_common_length(child.tokens, tokens), child, entry))
                    break
        return max((one for one in found if one[0]), key=lambda one: one[0], default=None)


class RadixTree:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._roots: dict[Scope, _Node] = {}
        self._by_use: OrderedDict[Entry, tuple[_Node, Lineage]] = OrderedDict()

    def match(self, scope: Scope, tokens: Tokens, lineage: Lineage) -> tuple[list[Entry], int]:
        """The entries along the longest start of the tokens that it has, and that start's length."""
        node, path, length = self._roots.get(scope), [], 0
        while node and (found := node.nearest(tokens[length : length + BLOCK_TOKENS], lineage)):
            shared, child, entry = found
            path.append(entry)
            node, length = child if shared == BLOCK_TOKENS else None, length + shared
        return path, length

    def openings(self, scope: Scope, low: Tokens, high: Tokens) -> list[Tokens]:
        """The tokens of the first nodes that sort from `low` up to `high`."""
        nodes = self._roots[scope].children if scope in self._roots else []
        start, end = (bisect.bisect_left(nodes, bound, key=_TOKENS) for bound in (low, high))
        return [node.tokens for node in nodes[start:end]]

    def is_exact(self, entry: Entry) -> bool:
        return self._by_use[entry][1] is None

    def insert(self, scope: Scope, tokens: Tokens, lineage: Lineage, entries: Iterable[Entry]) -> list[Entry]:
        """Takes an entry for each block of the tokens, and returns those that now stand for them."""
        node, path = self._roots.setdefault(scope, _Node((), scope)), []
        for start, entry in zip(range(0, len(tokens), BLOCK_TOKENS), entries, strict=False):
            own = tokens[start : start + BLOCK_TOKENS]
            shared, child, held = node.nearest(own, lineage) or (0, node, entry)
            if shared < len(own):
                held = (child := self._branch(node, own, lineage, entry)).entries[lineage]
            elif child.tokens != own:  # they end inside another sequence's block, which is no use of the rest of it
                break
            elif self._by_use[held][1] == lineage:
                # An exact leaf is often the start of an approximate block, and then costs nothing if it shares that.
                self._update(held, entry, newer_is_better=lineage is not None or len(own) < BLOCK_TOKENS)
            node = child
            path.append(held)
        return path

    def _branch(self, parent: _Node, tokens: Tokens, lineage: Lineage, entry: Entry) -> _Node:
        """Adds the entry, and drops those that it makes needless."""
        if (node := parent.child(tokens)) is None:
            bisect.insort(parent.children, node := _Node(tokens, parent), key=_TOKENS)
        lengths = range(1, len(tokens) + 1) if len(parent.children) > 1 else [len(tokens)]
        starts = filter(None, (parent.child(tokens[:length]) for length in lengths))
        self._hold(entry.blocks)
        if lineage is None and node.entries:  # it takes an approximate one's place in the order of use
            _, old = node.entries.popitem()
            self._release(old.blocks)
            old.blocks, old.plan, old.stale, entry = entry.blocks, None, 0, old
        needless = [old for one in starts for own, old in one.entries.items() if lineage in (None, own)]
        node.entries[lineage], self._by_use[entry] = entry, (node, lineage)
        for old in needless:
            self._drop(old)
        return node

    def _update(self, held: Entry, new: Entry, *, newer_is_better: bool) -> None:
        """Each may have blocks that the other has lost to a sliding window."""
        better, worse = (new, held) if newer_is_better else (held, new)
        blocks = tuple(other if own == GONE else own for own, other in zip(better.blocks, worse.blocks, strict=True))
        replaced = blocks == new.blocks != held.blocks
        held.plan, held.stale = better.plan, new.stale if replaced else held.stale & new.stale
        if blocks != held.blocks:
            self._hold(blocks)
            self._release(held.blocks)
            held.blocks = blocks

    def touch(self, path: Sequence[Entry]) -> None:
        """A block counts as used after those that follow it, so a path is evicted from its end."""
        for entry in reversed(path):
            self._by_use.move_to_end(entry)

    def put_last(self, entry: Entry) -> None:
        """Makes it the first to be given back."""
        self._by_use.move_to_end(entry, last=False)

    def drop_approximate(self, path: Sequence[Entry]) -> None:
        for entry in reversed(path):
            if not self.is_exact(entry):
                self._drop(entry)

    def shrink(self, blocks: int) -> None:
        while np.count_nonzero(self._pool.in_cache) > blocks:
            self._drop(next(iter(self._by_use)))

    def reclaim(self, count: int) -> None:
        """Frees so many blocks, or if it has too few to itself, none."""
        wanted, in_sequences = self._pool.free + count, self._pool.in_sequences
        if np.count_nonzero((self._pool.in_cache > 0) & (in_sequences == 0)) < count:
            return
        while self._pool.free < wanted:
            oldest = next(iter(self._by_use))
            blocks = _present(oldest.blocks)
            if len(blocks) and in_sequences[blocks].all():
                self._by_use.move_to_end(oldest)
            else:
                self._drop(oldest)

    def forget(self, tenant: str) -> None:
        for root in [root for scope, root in self._roots.items() if scope.tenant == tenant]:
            self._remove(root)

    def _drop(self, entry: Entry) -> None:
        node, lineage = self._by_use.pop(entry)
        del node.entries[lineage]
        self._release(entry.blocks)
        if not node.entries:
            self._remove(node)

    def _remove(self, node: _Node) -> None:
        """With all that follows it."""
        below = [node]
        for one in below:
            below += one.children
            for entry in one.entries.values():
                del self._by_use[entry]
                self._release(entry.blocks)
            one.children, one.entries = [], {}
        if isinstance(parent := node.parent, Scope):
            del self._roots[parent]
            return
        del parent.children[bisect.bisect_left(parent.children, node.tokens, key=_TOKENS)]
        if not parent.children and not parent.entries:
            self._remove(parent)

    def _hold(self, blocks: Sequence[int]) -> None:
        self._pool.share(_present(blocks), cached=True)

    def _release(self, blocks: Sequence[int]) -> None:
        self._pool.release(_present(blocks), cached=True)


def _present(blocks: Sequence[int]) -> np.ndarray:
    return np.array([block for block in blocks if block != GONE], dtype=np.int64)


def _common_length(a: Tokens, b: Tokens) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
