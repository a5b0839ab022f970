"""Finds the runs that two sequences of tokens have in common, in time that is about linear in their lengths."""

from collections.abc import Iterator

import numpy as np

_MULTIPLIER = 0x9E3779B97F4A7C15


def gram_hashes(tokens: np.ndarray, length: int) -> np.ndarray:
    """A hash of the `length` tokens from each position on. `length` is a power of two."""
    hashes = tokens.astype(np.uint64)
    width = 1
    while width < length:
        hashes = hashes[:-width] * np.uint64(pow(_MULTIPLIER, width, 1 << 64)) + hashes[width:]
        width *= 2
    return hashes


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of their common prefix. It compares in growing steps, so an early difference is found at once."""
    most = min(len(first), len(second))
    done = 0
    while done < most:
        end = min(most, 2 * done + 256)
        differences = np.flatnonzero(first[done:end] != second[done:end])
        if len(differences):
            return done + int(differences[0])
        done = end
    return most


def common_runs(target: np.ndarray, source: np.ndarray, shortest: int) -> Iterator[tuple[slice, slice]]:
    """Where each run of at least `shortest` tokens stands in the target and in the source.

    Runs do not overlap in the target. If the source has one several times, the last is taken.
    """
    target_hashes = gram_hashes(target, shortest)
    source_hashes = gram_hashes(source, shortest)
    if not len(source_hashes):
        return
    order = np.argsort(source_hashes, kind="stable")
    # For each position of the target, the last one of the source with the same hash, if there is any.
    origins = order[np.searchsorted(source_hashes[order], target_hashes, "right") - 1]
    starts = np.flatnonzero(source_hashes[origins] == target_hashes)
    index = 0
    while index < len(starts):
        start = int(starts[index])
        origin = int(origins[start])
        length = common_length(target[start:], source[origin:])
        if length >= shortest:
            yield slice(start, start + length), slice(origin, origin + length)
        index = int(np.searchsorted(starts, start + max(length, 1)))
