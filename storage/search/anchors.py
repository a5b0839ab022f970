"""Anchors: a sample of a text's substrings, chosen so that two texts with a long enough run in common share one.

This is winnowing. Every `GRAM` characters are hashed, and the lowest hash in each window is kept. Anchors are stored,
so a change to the hash or the sizes needs a migration.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

GRAM = 24
SURE_RUN = 48
"""The shortest common run that is sure to hold an anchor of both texts."""

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def characters(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)


def anchors_of(text: str, sure_run: int = SURE_RUN) -> list[tuple[int, int]]:
    """Each anchor's hash and position, in order."""
    if len(text) < sure_run:
        return []
    codes, count = characters(text), len(text) - GRAM + 1
    hashes = np.zeros(count, dtype=np.uint64)
    for step in range(GRAM):
        hashes += codes[step : step + count]
        hashes *= _MULTIPLIER
    hashes >>= np.uint64(17)  # the high bits are the well-mixed ones, and SQLite keeps 47 of them in 6 bytes
    windows = sliding_window_view(hashes, sure_run - GRAM + 1)
    positions = np.unique(windows.argmin(1) + np.arange(len(windows)))
    return list(zip(hashes[positions].tolist(), positions.tolist(), strict=True))
