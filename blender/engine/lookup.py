"""Prompt lookup: drafts a sequence's next tokens from what followed its last ones before, in the prompt or the answer.

A draft is only ever compared with tokens that were sampled as usual, so it changes no answer's distribution.
"""

from collections.abc import Sequence

import numpy as np

# How often an earlier place goes on as the answer does, by how many tokens the two already share.
_CHANCES = (0.0, 0.2, 0.4, 0.55, 0.65, 0.72, 0.78, 0.83, 0.88)
_LONGEST_MATCH = len(_CHANCES) - 1
_PRIOR_HITS = 2  # the table counts for so many of a sequence's own outcomes
_MEMORY = 0.9
_SUREST = 0.97


class PromptLookup:
    """It checks its first guess at every token, drafted or not, so it learns for free when drafts would pay."""

    def __init__(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """`answer` is the list that the sequence goes on adding to."""
        self._answer = answer
        self._start = len(prompt)
        self._tokens = np.array(prompt, dtype=np.int32)
        self._source = 0
        """The position of the guess at the next token."""
        self._shared = 0
        """How many tokens ahead of that position are the same as the last ones. 0 if there is no guess."""
        self._hits = self._expected = 0.0
        """How many recent guesses were right, and how many would have been by the table."""

    def _add(self, token: int) -> None:
        was_right = self._shared > 0 and token == self._tokens[self._source]
        if self._shared:
            self._hits *= _MEMORY
            if was_right:
                self._hits += 1
            self._expected = _MEMORY * self._expected + _CHANCES[self._shared]
        self._tokens = np.append(self._tokens, np.int32(token))
        if was_right and self._shared == _LONGEST_MATCH:
            self._source += 1
        else:
            self._find_match()

    def _find_match(self) -> None:
        """Finds the latest of the earlier places that share the most of the last tokens."""
        tokens = self._tokens
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        self._shared = 0
        while len(ends) and self._shared < _LONGEST_MATCH:
            self._source = int(ends[-1]) + 1
            self._shared += 1
            ends = ends[ends >= self._shared]
            ends = ends[tokens[ends - self._shared] == tokens[-1 - self._shared]]

    def draft(self, most: int, cost: float) -> list[int]:
        """The tokens that are likelier to be reached than `cost`: what one more row costs, in plain tokens."""
        for token in self._answer[len(self._tokens) - self._start :]:
            self._add(token)
        trust = (self._hits + _PRIOR_HITS) / (self._expected + _PRIOR_HITS)
        chance = 1.0
        count = 0
        while self._shared and count < most:
            chance *= min(trust * _CHANCES[min(self._shared + count, _LONGEST_MATCH)], _SUREST)
            if chance <= cost:
                break
            count += 1
        return list(self._tokens[self._source : self._source + count].tolist())
