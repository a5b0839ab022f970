"""Prompt lookup: drafts a sequence's next tokens from what followed its last ones before, in the prompt or the answer.

A draft is only ever compared with tokens that were sampled as usual, so it changes no answer's distribution.
"""

from collections.abc import Sequence

import numpy as np

# How often an earlier place goes on as the answer does, by how many tokens the two already share.
_CHANCES = (0.0, 0.2, 0.4, 0.55, 0.65, 0.72, 0.78, 0.83, 0.88)
_PRIOR_HITS = 2  # the table counts for so many of a sequence's own outcomes
_MEMORY = 0.9
_SUREST = 0.97


class PromptLookup:
    """It checks its first guess at every token, drafted or not, so it learns for free when drafts would pay."""

    def __init__(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """`answer` is the list that the sequence goes on adding to."""
        self._answer, self._start = answer, len(prompt)
        self._tokens = np.array(prompt, dtype=np.int32)
        self._source = self._shared = 0
        self._hits = self._expected = 0.0

    def _add(self, token: int) -> None:
        followed = bool(self._shared and token == self._tokens[self._source])
        if self._shared:
            self._hits = _MEMORY * self._hits + followed
            self._expected = _MEMORY * self._expected + _CHANCES[self._shared]
        self._tokens = tokens = np.append(self._tokens, np.int32(token))
        if followed and self._shared == len(_CHANCES) - 1:
            self._source += 1
            return
        ends, self._shared = np.flatnonzero(tokens[:-1] == token), 0
        while len(ends) and self._shared < len(_CHANCES) - 1:
            self._source, self._shared = int(ends[-1]) + 1, self._shared + 1
            ends = ends[ends >= self._shared]
            ends = ends[tokens[ends - self._shared] == tokens[-1 - self._shared]]

    def draft(self, most: int, cost: float) -> list[int]:
        """The tokens that are likelier to be reached than `cost`: what one more row costs, in plain tokens."""
        for token in self._answer[len(self._tokens) - self._start :]:
            self._add(token)
        trust, chance, count = (self._hits + _PRIOR_HITS) / (self._expected + _PRIOR_HITS), 1.0, 0
        while self._shared and count < most:
            chance *= min(trust * _CHANCES[min(self._shared + count, len(_CHANCES) - 1)], _SUREST)
            if chance <= cost:
                break
            count += 1
        return list(self._tokens[self._source : self._source + count].tolist())
