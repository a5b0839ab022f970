"""The tokens of finished turns, which show that a prompt continues a conversation, and where its history has moved."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from blender.prompt import Prompt
from blender.settings import BlendSettings
from storage.keys import Scope

_MOST_TURNS, _MOST_TOKENS = 4096, 8 << 20
_GRAM = 16


@dataclass(frozen=True)
class _Ending:
    """A run of a turn's tokens that ends in `gram`, and has to come back at least `length` tokens long."""

    gram: tuple[int, ...]
    end: int
    length: int


@dataclass(frozen=True, eq=False)
class _Turn:
    scope: Scope
    settings: BlendSettings
    tokens: np.ndarray
    asked: int
    """How many were its prompt."""
    messages: _Ending
    answers: tuple[_Ending, ...]


@dataclass(frozen=True)
class Repeat:
    """The last `length` of an earlier turn's first `tokens` stand in a prompt, where they stop at `end`."""

    tokens: np.ndarray
    end: int
    length: int


class Turns:
    def __init__(self) -> None:
        self._turns: deque[_Turn] = deque()
        self._tokens = 0

    def add(self, prompt: Prompt, settings: BlendSettings, answer: Sequence[int]) -> None:
        tokens, messages = (*prompt.tokens, *answer), len(prompt.tokens) - prompt.header

        def ending(end: int, length: int) -> _Ending:
            return _Ending(tokens[max(0, end - _GRAM) : end], end, length)

        # Clients strip an answer's last white space. Its earlier ones count apart, as a template may rewrite the last.
        answers = [ending(len(tokens) - 1, len(answer) - 1)] if answer else []
        answers += [ending(prompt.history.stop, len(prompt.history))] if prompt.history else []
        array, asked = np.array(tokens, dtype=np.int32), len(prompt.tokens)
        self._turns.appendleft(_Turn(prompt.scope, settings, array, asked, ending(messages, messages), tuple(answers)))
        self._tokens += len(tokens)
        while len(self._turns) > _MOST_TURNS or self._tokens > _MOST_TOKENS:
            self._tokens -= len(self._turns.pop().tokens)

    def continued(self, prompt: Prompt, settings: BlendSettings) -> int:
        """The length of the longest earlier prompt with these settings whose messages open this one, or 0."""
        tokens, longest = prompt.tokens, 0
        for turn in self._turns:
            gram, end = turn.messages.gram, turn.messages.end
            likely = longest < end and turn.asked < len(tokens) and tokens[end - len(gram) : end] == gram
            if likely and (turn.scope, turn.settings) == (prompt.scope, settings):
                longest = end if np.array_equal(turn.tokens[:end], tokens[:end]) else longest
        return longest

    def repeats(self, prompt: Prompt) -> list[Repeat]:
        """The newest first.

        Each holds a whole answer. KV carries something of all that stood before it, so a phrase that two conversations
        share by chance must not take one's KV into the other. Nor must an answer that they both gave.
        """
        found = list(self._repeats(prompt))
        givers = defaultdict(set)
        for repeat, is_own in found:
            if is_own:
                givers[repeat.end].add(repeat.tokens.tobytes())
        return [repeat for repeat, _ in found if len(givers[repeat.end]) < 2]

    def _repeats(self, prompt: Prompt) -> Iterator[tuple[Repeat, bool]]:
        """Each with whether it ends in its turn's own answer, and not in that turn's history."""
        ends = {prompt.tokens[max(0, at + 1 - _GRAM) : at + 1]: at + 1 for at in prompt.history}
        tokens = np.array(prompt.tokens[: prompt.history.stop])
        for turn in self._turns:
            for answer in turn.answers:
                if (end := ends.get(answer.gram)) and turn.scope == prompt.scope:
                    most = min(end, answer.end)
                    differ = np.flatnonzero(tokens[end - most : end] != turn.tokens[answer.end - most : answer.end])
                    if (length := most - 1 - int(differ[-1]) if len(differ) else most) >= answer.length:
                        yield Repeat(turn.tokens[: answer.end], end, length), answer.end >= turn.asked

    def forget(self, tenant: str) -> None:
        self._turns = deque(turn for turn in self._turns if turn.scope.tenant != tenant)
        self._tokens = sum(len(turn.tokens) for turn in self._turns)
