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
    """Tokens of the prompt that an earlier turn has too. The arrays are [tokens]."""

    turn: Turn
    targets: np.ndarray
    """The positions in the prompt."""
    sources: np.ndarray
    """The positions in the turn."""
    recompute: np.ndarray
    """True for those that are computed anew all the same."""
    is_copy: bool
    """False for the history that led up to the last answer, which still follows the messages that it has seen."""


def repeats(prompt: Prompt, known: int, parent: Parent) -> Iterator[Repeat]:
    """The repeats past the `known` tokens: first the history, and then copies. No two have a target in common.

    Each move renews another part of the history, from front to back, so neither rounding nor the traces of text that
    has gone can build up.
    """
    tokens = np.array(prompt.tokens)
    unmatched = np.zeros(len(tokens), dtype=bool)
    unmatched[known : max(0, len(tokens) - prompt.header - _ENDING)] = True

    targets = np.arange(max(known, parent.positions.start), min(parent.positions.stop, len(tokens) - 1))
    if len(targets):
        unmatched[targets] = False
        recompute = (np.arange(len(targets)) < _SEAM) | np.isin(targets, parent.renewal)
        yield Repeat(parent.turn, targets=targets, sources=targets - parent.shift, recompute=recompute, is_copy=False)

    in_prompt = np.arange(len(tokens))
    for turn in islice(parent.turn.and_earlier(), _MOST_TURNS):
        in_turn = np.arange(len(turn.tokens))
        yield from _copies(tokens, unmatched, turn, in_prompt, in_turn)
        if prompt.numbering and len(turn.numbering):  # once more without line numbers, which an edit shifts
            yield from _copies(
                tokens, unmatched, turn, np.delete(in_prompt, prompt.numbering), np.delete(in_turn, turn.numbering)
            )


def _copies(
    tokens: np.ndarray, unmatched: np.ndarray, turn: Turn, in_prompt: np.ndarray, in_turn: np.ndarray
) -> Iterator[Repeat]:
    """Looks at these positions of the prompt and of the turn alone, and takes what it finds out of `unmatched`."""
    if np.count_nonzero(unmatched) < _SHORTEST_COPY:
        return
    in_prompt = in_prompt[in_prompt >= unmatched.argmax()]
    wanted = np.where(unmatched, tokens, -1)[in_prompt]
    for here, there in common_runs(wanted, turn.tokens[in_turn], _SHORTEST_COPY):
        targets, sources = _widened(tokens, turn.tokens, in_prompt[here], in_turn[there])
        unmatched[targets] = False
        # Both ends are seams, since its last tokens may begin a line that has changed.
        from_start = np.arange(len(targets))
        is_seam = np.minimum(from_start, from_start[::-1]) < _SEAM
        yield Repeat(turn, targets=targets, sources=sources, recompute=is_seam, is_copy=True)


def _widened(ours: np.ndarray, theirs: np.ndarray, targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Adds the start of each line number between the positions, as far as it is the same. Returns [2, tokens]."""
    pairs = [np.array([targets, sources])]
    for gap in np.flatnonzero((np.diff(targets) > 1) & (np.diff(sources) > 1)).tolist():
        here, there = targets[gap] + 1, sources[gap] + 1
        steps = np.arange(common_length(ours[here : targets[gap + 1]], theirs[there : sources[gap + 1]]))
        pairs.append(np.array([here + steps, there + steps]))
    joined = np.concatenate(pairs, axis=1)
    return joined[:, joined[0].argsort()]
