"""The pool's blocks by the tokens that lead up to them, with the least lately used given back first.

A node is a block's worth of tokens, or fewer at a leaf. It has either one exact entry, or an approximate one for each
of some blend settings. The ancestors of an exact entry are exact.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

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


class _Nearest(NamedTuple):
    shared: int
    """How many of its first tokens are those that were looked for."""
    node: "_Node"
    entry: Entry


@dataclass(eq=False)
class _Node:
    tokens: Tokens
    parent: "_Node | Scope"
    children: list["_Node"] = field(default_factory=list)
    """In the order of their tokens, so those that share most with some tokens stand next to where these would."""
    entries: dict[Lineage, Entry] = field(default_factory=dict)

    def entry(self, lineage: Lineage) -> Entry | None:
        """The one that serves this lineage: the exact one, or else the lineage's."""
        return self.entries.get(None) or self.entries.get(lineage)

    def child(self, tokens: Tokens) -> "_Node | None":
        at = bisect.bisect_left(self.children, tokens, key=_TOKENS)
        return self.children[at] if at < len(self.children) and self.children[at].tokens == tokens else None

    def nearest(self, tokens: Tokens, lineage: Lineage) -> _Nearest | None:
        """Of the children that serve the lineage, the one that shares the most of the tokens, if any shares some."""
        at = bisect.bisect_left(self.children, tokens, key=_TOKENS)
        best = None
        for side in (range(at, len(self.children)), range(at - 1, -1, -1)):
            for index in side:
                child = self.children[index]
                entry = child.entry(lineage)
                if entry is None:
                    continue
                shared = _common_length(child.tokens, tokens)
                if shared > (best.shared if best else 0):
                    best = _Nearest(shared, child, entry)
                break
        return best


class RadixTree:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._roots: dict[Scope, _Node] = {}
        self._by_use: OrderedDict[Entry, tuple[_Node, Lineage]] = OrderedDict()
        """Where each entry is filed, with the least lately used first."""

    def match(self, scope: Scope, tokens: Tokens, lineage: Lineage) -> tuple[list[Entry], int]:
        """The entries along the longest start of the tokens that it has, and that start's length."""
        node = self._roots.get(scope)
        path = []
        length = 0
        while node:
            nearest = node.nearest(tokens[length : length + BLOCK_TOKENS], lineage)
            if nearest is None:
                break
            path.append(nearest.entry)
            length += nearest.shared
            if nearest.shared < BLOCK_TOKENS:
                break
            node = nearest.node
        return path, length

    def openings(self, scope: Scope, low: Tokens, high: Tokens) -> list[Tokens]:
        """The tokens of the first nodes that sort from `low` up to `high`."""
        nodes = self._roots[scope].children if scope in self._roots else []
        start, end = (bisect.bisect_left(nodes, bound, key=_TOKENS) for bound in (low, high))
        return [node.tokens for node in nodes[start:end]]

    def is_exact(self, entry: Entry) -> bool:
        return self._lineage(entry) is None

    def _lineage(self, entry: Entry) -> Lineage:
        _, lineage = self._by_use[entry]
        return lineage

    def insert(self, scope: Scope, tokens: Tokens, lineage: Lineage, entries: Iterable[Entry]) -> list[Entry]:
        """Takes an entry for each block of the tokens, and returns those that now stand for them."""
        node = self._roots.setdefault(scope, _Node(tokens=(), parent=scope))
        path = []
        for start, entry in zip(range(0, len(tokens), BLOCK_TOKENS), entries, strict=False):
            block_tokens = tokens[start : start + BLOCK_TOKENS]
            nearest = node.nearest(block_tokens, lineage)
            if nearest is None or nearest.shared < len(block_tokens):
                node = self._branch(node, block_tokens, lineage, entry)
                path.append(node.entries[lineage])
                continue
            if nearest.node.tokens != block_tokens:
                break  # they end inside another sequence's block, which is no use of the rest of it
            if self._lineage(nearest.entry) == lineage:
                # An exact leaf is often the start of an approximate block, and then costs nothing if it shares that.
                newer_is_better = lineage is not None or len(block_tokens) < BLOCK_TOKENS
                self._update(nearest.entry, entry, newer_is_better=newer_is_better)
            node = nearest.node
            path.append(nearest.entry)
        return path

    def _branch(self, parent: _Node, tokens: Tokens, lineage: Lineage, entry: Entry) -> _Node:
        """Files the entry in the parent's child with these tokens, and drops the entries that it makes needless."""
        node = parent.child(tokens)
        if node is None:
            node = _Node(tokens, parent)
            bisect.insort(parent.children, node, key=_TOKENS)
        self._hold(entry.blocks)
        if lineage is None and node.entries:  # it takes an approximate one's place in the order of use
            _, replaced = node.entries.popitem()
            self._release(replaced.blocks)
            replaced.blocks = entry.blocks
            replaced.plan = None
            replaced.stale = 0
            entry = replaced
        needless = _covered_entries(parent, tokens, lineage)
        node.entries[lineage] = entry
        self._by_use[entry] = (node, lineage)
        for covered in needless:
            self._drop(covered)
        return node

    def _update(self, held: Entry, new: Entry, *, newer_is_better: bool) -> None:
        """Merges a new entry into the one held. Each may have blocks that the other has lost to a sliding window."""
        better, worse = (new, held) if newer_is_better else (held, new)
        pairs = zip(better.blocks, worse.blocks, strict=True)
        blocks = tuple(fallback if block == GONE else block for block, fallback in pairs)
        held.plan = better.plan
        if blocks == new.blocks and blocks != held.blocks:
            held.stale = new.stale
        else:
            held.stale &= new.stale
        if blocks != held.blocks:
            self._hold(blocks)
            self._release(held.blocks)
            held.blocks = blocks

    def touch(self, path: Sequence[Entry]) -> None:
        """A block counts as used after those that follow it, so a path is evicted from its end."""
        for entry in reversed(path):
            self._by_use.move_to_end(entry)

    def mark_oldest(self, entry: Entry) -> None:
        """Makes it the first to be given back."""
        self._by_use.move_to_end(entry, last=False)

    def drop_approximate(self, path: Sequence[Entry]) -> None:
        for entry in reversed(path):
            if not self.is_exact(entry):
                self._drop(entry)

    def shrink(self, blocks: int) -> None:
        """Drops the least lately used entries until it holds at most so many blocks."""
        while np.count_nonzero(self._pool.in_cache) > blocks:
            self._drop(next(iter(self._by_use)))

    def evict(self, count: int) -> None:
        """Frees so many blocks, or if it has too few to itself, none."""
        wanted = self._pool.free + count
        in_sequences = self._pool.in_sequences
        if np.count_nonzero((self._pool.in_cache > 0) & (in_sequences == 0)) < count:
            return
        while self._pool.free < wanted:
            oldest = next(iter(self._by_use))
            blocks = _present(oldest.blocks)
            if len(blocks) and in_sequences[blocks].all():  # dropping it would free nothing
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
        """Removes the node with all that follows it, and then any ancestors that are left empty."""
        subtree = [node]
        for member in subtree:  # the list grows meanwhile
            subtree += member.children
            for entry in member.entries.values():
                del self._by_use[entry]
                self._release(entry.blocks)
            member.children = []
            member.entries = {}
        parent = node.parent
        if isinstance(parent, Scope):
            del self._roots[parent]
            return
        del parent.children[bisect.bisect_left(parent.children, node.tokens, key=_TOKENS)]
        if not parent.children and not parent.entries:
            self._remove(parent)

    def _hold(self, blocks: Sequence[int]) -> None:
        self._pool.share(_present(blocks), cached=True)

    def _release(self, blocks: Sequence[int]) -> None:
        self._pool.release(_present(blocks), cached=True)


def _covered_entries(parent: _Node, tokens: Tokens, lineage: Lineage) -> list[Entry]:
    """The children's entries for these tokens or a start of them, whose requests an entry of this lineage serves."""
    lengths = range(1, len(tokens) + 1) if len(parent.children) > 1 else [len(tokens)]
    covered = []
    for length in lengths:
        child = parent.child(tokens[:length])
        if child:
            covered += [entry for other, entry in child.entries.items() if lineage is None or lineage == other]
    return covered


def _present(blocks: Sequence[int]) -> np.ndarray:
    return np.array([block for block in blocks if block != GONE], dtype=np.int64)


def _common_length(a: Tokens, b: Tokens) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
