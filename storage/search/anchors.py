"""Anchors: a sample of a text's substrings, chosen so that two texts with a long enough run in common share one.

This is winnowing. Every `GRAM` characters of the folded text are hashed, and the lowest hash in each window is kept.
Anchors are stored, so a change to the hash or the sizes needs a migration.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from storage.search.folding import Folded, fold

GRAM = 20
SURE_RUN = 38
"""The shortest common run of folded text that is sure to hold an anchor of both texts."""

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def anchors_of(text: str | Folded, sure_run: int = SURE_RUN) -> list[tuple[int, int]]:
    """Each anchor's hash and its position in the folded text, in order."""
    codes = (fold(text) if isinstance(text, str) else text).codes
    if len(codes) < sure_run:
        return []
    hashes = np.zeros(count := len(codes) - GRAM + 1, dtype=np.uint64)
    for step in range(GRAM):
        hashes += codes[step : step + count]
        hashes *= _MULTIPLIER
    hashes >>= np.uint64(17)  # the high bits are the well-mixed ones, and SQLite keeps 47 of them in 6 bytes
    windows = sliding_window_view(hashes, sure_run - GRAM + 1)
    positions = np.unique(windows.argmin(1) + np.arange(len(windows)))
    return list(zip(hashes[positions].tolist(), positions.tolist(), strict=True))
