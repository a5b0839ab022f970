"""Anchors: a sample of a text's substrings, chosen so that two texts with a long enough run in common share one.

This is winnowing. Every `GRAM` characters of the folded text are hashed, and the lowest hash in each window is kept.
Anchors are stored, so a change to the hash or the sizes needs a migration, unless it only adds some.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from storage.search.folding import Folded, fold

GRAM = 20
SURE_RUN = 38
"""The shortest common run of folded text that is sure to hold an anchor of both texts."""

_DENSE = 0x800  # from here on, as in Chinese or Thai, a character is worth about three Latin ones in tokens
_SMALLEST_WINDOW = 5
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def anchors_of(text: str | Folded, sure_run: int = SURE_RUN) -> list[tuple[int, int]]:
    """Each anchor's hash and its position in the folded text, in order. Dense scripts get more, for shorter runs."""
    codes = (fold(text) if isinstance(text, str) else text).codes
    if len(codes) < GRAM:
        return []
    hashes = np.zeros(count := len(codes) - GRAM + 1, dtype=np.uint64)
    for step in range(GRAM):
        hashes += codes[step : step + count]
        hashes *= _MULTIPLIER
    hashes >>= np.uint64(17)  # the high bits are the well-mixed ones, and SQLite keeps 47 of them in 6 bytes
    positions = _lowest(hashes, sure_run - GRAM + 1)
    if (dense := dense_grams(codes)).any():
        closer = _lowest(hashes, max(_SMALLEST_WINDOW, sure_run // 3 - GRAM + 1))
        positions = np.union1d(positions, closer[dense[closer]])
    return list(zip(hashes[positions].tolist(), positions.tolist(), strict=True))


def dense_grams(codes: np.ndarray) -> np.ndarray:
    """True for each position whose `GRAM` characters are mostly of a dense script."""
    before = np.concatenate([[0], np.cumsum(codes >= _DENSE)])
    return np.asarray(2 * (before[GRAM:] - before[:-GRAM]) > GRAM)


def _lowest(hashes: np.ndarray, window: int) -> np.ndarray:
    if len(hashes) < window:
        return np.empty(0, dtype=np.int64)
    windows = sliding_window_view(hashes, window)
    return np.unique(windows.argmin(1) + np.arange(len(windows)))
