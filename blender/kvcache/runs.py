"""Finds the runs that two sequences of tokens have in common, in time that is about linear in their lengths."""

from collections.abc import Iterator

import numpy as np

_MULTIPLIER = 0x9E3779B97F4A7C15


def gram_hashes(tokens: np.ndarray, length: int) -> np.ndarray:
    """A hash of the `length` tokens from each position on. `length` is a power of two."""
    hashes, width = tokens.astype(np.uint64), 1
    while width < length:
        hashes = hashes[:-width] * np.uint64(pow(_MULTIPLIER, width, 1 << 64)) + hashes[width:]
        width *= 2
    return hashes


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """Of their starts."""
    done, most = 0, min(len(one), len(other))
    while done < most:
        end = min(most, 2 * done + 256)
        if len(differ := np.flatnonzero(one[done:end] != other[done:end])):
            return done + int(differ[0])
        done = end
    return most


def common_runs(target: np.ndarray, source: np.ndarray, shortest: int) -> Iterator[tuple[slice, slice]]:
    """Where each stands in the target and in the source. They do not overlap in the target, and take the last copy."""
    ours, theirs = gram_hashes(target, shortest), gram_hashes(source, shortest)
    if not len(theirs):
        return
    order = np.argsort(theirs, kind="stable")
    origins = order[np.searchsorted(theirs[order], ours, "right") - 1]
    starts, at = np.flatnonzero(theirs[origins] == ours), 0
    while (index := np.searchsorted(starts, at)) < len(starts):
        start, origin = int(starts[index]), int(origins[starts[index]])
        if (length := common_length(target[start:], source[origin:])) >= shortest:
            yield slice(start, start + length), slice(origin, origin + length)
        at = start + max(length, 1)
