"""Finds which of a prompt's tokens its conversation has computed before, and where they stood then."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from blender.kvcache.runs import common_length, common_runs
from blender.kvcache.turns import Parent, Turn
from blender.prompt import Prompt

_SHORTEST_COPY = 128  # records of one form share shorter runs, and must not get each other's KV
_SEAM = 16  # a run's first tokens depend most on what stood before them
_ENDING = 32  # of the prompt, which always goes through the model
_MOST_TURNS = 8


@dataclass(frozen=True)
class Repeat:
    """targets, sources: [tokens], the positions in the prompt and in the turn. due: [tokens], true to compute anew."""

    turn: Turn
    targets: np.ndarray
    sources: np.ndarray
    due: np.ndarray
    is_copy: bool
    """False for the history that led up to the last answer, which still follows the messages that it has seen."""


def repeats(prompt: Prompt, known: int, parent: Parent) -> Iterator[Repeat]:
    """Past the `known` tokens. No two have a target in common.

    Each move renews another part of the history, from front to back, so neither rounding nor the traces of text that
    has gone can build up.
    """
    tokens, free = np.array(prompt.tokens), np.zeros(len(prompt.tokens), dtype=bool)
    free[known : max(0, len(tokens) - prompt.header - _ENDING)] = True
    targets = np.arange(max(known, parent.positions.start), min(parent.positions.stop, len(tokens) - 1))
    if len(targets):
        order, free[targets] = np.arange(len(targets)), False
        due = (order < _SEAM) | np.isin(targets, parent.renewal)
        yield Repeat(parent.turn, targets, targets - parent.shift, due, is_copy=False)
    for turn in islice(parent.turn.and_earlier(), _MOST_TURNS):
        yield from _copies(tokens, free, turn, np.arange(len(tokens)), np.arange(len(turn.tokens)))
        if prompt.numbering and len(turn.numbering):
            ours = np.delete(np.arange(len(tokens)), prompt.numbering)
            yield from _copies(tokens, free, turn, ours, np.delete(np.arange(len(turn.tokens)), turn.numbering))


def _copies(tokens: np.ndarray, free: np.ndarray, turn: Turn, ours: np.ndarray, theirs: np.ndarray) -> Iterator[Repeat]:
    """Looks at these positions of the prompt and of the turn alone, and takes what it finds out of `free`."""
    if np.count_nonzero(free) < _SHORTEST_COPY:
        return
    ours = ours[ours >= free.argmax()]
    for here, there in common_runs(np.where(free, tokens, -1)[ours], turn.tokens[theirs], _SHORTEST_COPY):
        targets, sources = _widened(tokens, turn.tokens, ours[here], theirs[there])
        order, free[targets] = np.arange(len(targets)), False
        # Its last tokens may begin a line that has changed.
        yield Repeat(turn, targets, sources, np.minimum(order, order[::-1]) < _SEAM, is_copy=True)


def _widened(ours: np.ndarray, theirs: np.ndarray, targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Adds the start of each line number between the positions, as far as it is the same. Returns [2, tokens]."""
    pairs = [np.array([targets, sources])]
    for gap in np.flatnonzero((np.diff(targets) > 1) & (np.diff(sources) > 1)).tolist():
        here, there = targets[gap] + 1, sources[gap] + 1
        steps = np.arange(common_length(ours[here : targets[gap + 1]], theirs[there : sources[gap + 1]]))
        pairs.append(np.array([here + steps, there + steps]))
    joined = np.concatenate(pairs, axis=1)
    return joined[:, joined[0].argsort()]
