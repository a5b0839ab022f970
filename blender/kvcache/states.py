"""One sequence's recurrent states, each known by how many tokens have gone into it.

A pass reads the state at its start and writes new ones, so forks and the prefix cache share a state without a copy,
and a rejected draft leaves nothing to undo. For a model without recurrent layers, nothing here does anything.
"""

from collections.abc import Iterable

import numpy as np
import torch

from blender.kvcache.pool import Pool


class States:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._size = pool.config.state_blocks
        self.held: dict[int, np.ndarray] = {}
        """Each state's blocks, by its number of tokens."""
        self.snapshots: set[int] = set()
        """Those that stay when the sequence has gone past them."""

    def share(self, tokens: int, blocks: np.ndarray | None) -> None:
        if blocks is not None:
            self._pool.share(blocks)
            self.held[tokens] = blocks

    def want(self, snapshots: Iterable[int]) -> None:
        """Makes the coming passes leave a snapshot at each of these positions. It may raise PoolFullError."""
        if not self._size:
            return
        for tokens in snapshots:
            self._make_writable(tokens)
            self.snapshots.add(tokens)

    def reserve(self, start: int, ends: Iterable[int]) -> None:
        """For a pass that goes on from `start` and writes the states at `ends`. It may raise PoolFullError."""
        if not self._size:
            return
        for passed in [tokens for tokens in self.held if tokens < start and tokens not in self.snapshots]:
            self._pool.release(self.held.pop(passed))
        if start == 0 and start not in self.held:  # a sequence begins with a state of zeros
            blocks = torch.from_numpy(self._make_writable(start)).to(self._pool.device)
            self._pool.states.index_fill_(0, blocks, 0)
        if start not in self.held:
            raise ValueError(f"the sequence has no recurrent state at position {start}")
        for end in ends:
            self._make_writable(end)

    def _make_writable(self, tokens: int) -> np.ndarray:
        """Unshared blocks for this state. Shared ones are not copied, since a pass writes the whole state."""
        old = self.held.get(tokens)
        if old is None or self._pool.references(old[:1]) > 1:
            self.held[tokens] = self._pool.allocate(self._size)
            if old is not None:
                self._pool.release(old)
        return self.held[tokens]

    def release(self) -> None:
        self.snapshots.clear()
        for blocks in self.held.values():
            self._pool.release(blocks)
        self.held.clear()
