"""Recurrent states in the prefix cache. A prompt can go on only from a place that has one, however much KV follows.

They are filed in the radix tree beside the KV, so that both are given back in one order of use. A snapshot's node
has a name in place of tokens: its length, negated so that no prompt begins like it, and a hash of the tokens before it.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from blender.kvcache.radix_tree import Entry, Lineage, RadixTree, Tokens
from storage.keys import Scope


@dataclass(frozen=True)
class Snapshot:
    tokens: int
    entry: Entry


class Snapshots:
    def __init__(self, tree: RadixTree) -> None:
        self._tree = tree

    def last(self, scope: Scope, tokens: Tokens, lineage: Lineage) -> Snapshot | None:
        """The snapshot after the longest start of the tokens that has one."""
        filed = set(self._tree.openings(scope, (-len(tokens),), (0,)))
        names = _names(tokens, {-name[0] for name in filed})
        for name in sorted(filed.intersection(names)):  # the longest first
            path, length = self._tree.match(scope, name, lineage)
            if length == len(name):
                return Snapshot(tokens=-name[0], entry=path[0])
        return None

    def insert(self, scope: Scope, tokens: Tokens, lineage: Lineage, entry: Entry) -> list[Entry]:
        """As the tree's, for the state after all of the tokens."""
        (name,) = _names(tokens, [len(tokens)])
        return self._tree.insert(scope, name, lineage, [entry])


def _names(tokens: Tokens, lengths: Iterable[int]) -> Iterator[Tokens]:
    """The names of the snapshots after so many of the tokens."""
    numbers = np.array(tokens, dtype=np.int32)
    digest = hashlib.sha256()
    for start, end in pairwise([0, *sorted(lengths)]):
        digest.update(numbers[start:end].data)
        yield -end, int.from_bytes(digest.digest())
