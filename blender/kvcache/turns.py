"""The tokens of finished turns, which show what conversation a prompt continues.

KV carries something of all that stood before it. So text that two conversations share, such as a greeting or an
application's examples, must not pass for proof that they are one.
"""

import hashlib
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from blender.kvcache.runs import common_length, gram_hashes
from blender.prompt import Prompt
from blender.settings import BlendSettings
from storage.keys import Scope

_MOST_TURNS, _MOST_TOKENS = 4096, 8 << 20
_MOST_PLACES = 16
# How many tokens must come back: if they end in the turn's own answer and that is the prompt's last, and otherwise.
_GRAM, _PROOF = 16, 64


@dataclass(frozen=True)
class _Ending:
    """The run [start, end) of a turn's tokens, which has to come back whole. `gram` is the hash of its last ones."""

    start: int
    end: int
    gram: int


@dataclass(frozen=True, eq=False)
class Turn:
    scope: Scope
    settings: BlendSettings
    tokens: np.ndarray
    numbering: np.ndarray
    asked: int
    """How many of the tokens were its prompt."""
    messages: int
    """The same without the header that opened its answer."""
    endings: tuple[_Ending, ...]
    key: bytes
    """Stands for its prompt and all that came before, so a request that is sent again has the same."""
    moved_from: bytes | None
    """As in its provenance."""
    moves: int
    """How often its conversation's history has moved."""
    earlier: "weakref.ref[Turn] | None"
    """The last turn of its conversation that has text which this one lacks."""
    shared_from: int
    """Where in that turn the history begins that this one has too."""

    def and_earlier(self) -> Iterator["Turn"]:
        turn: Turn | None = self
        while turn:
            yield turn
            turn = turn.earlier() if turn.earlier else None


@dataclass(frozen=True)
class Parent:
    """The turn that a prompt continues. The end of that turn is at the prompt's `positions`, `shift` further on."""

    turn: Turn
    positions: range
    shift: int


class Turns:
    def __init__(self) -> None:
        self._turns: deque[Turn] = deque()
        self._tokens = 0

    def add(
        self, prompt: Prompt, settings: BlendSettings, answer: Sequence[int], moved_from: bytes | None
    ) -> Parent | None:
        """Returns the turn that it continues."""
        tokens, asked = np.array((*prompt.tokens, *answer), dtype=np.int32), len(prompt.tokens)
        messages, key = asked - prompt.header, hashlib.sha256(tokens[:asked].data)
        moves, earlier, shared_from = 0, None, 0
        if parent := self.parent(prompt):
            key.update(parent.turn.key)
            moves = parent.turn.moves + (moved_from == parent.turn.key)
            earlier, shared_from = parent.turn.earlier, parent.turn.shared_from
            if parent.shift or parent.positions.start:
                earlier, shared_from = weakref.ref(parent.turn), parent.positions.start - parent.shift
        # Clients strip an answer's last white space, and templates may rewrite it. Then the exchange before it counts.
        runs = [(min(asked, len(tokens) - 1 - _GRAM), len(tokens) - 1)] if answer else []
        runs += [(min(prompt.answered, messages - _PROOF), messages)] if prompt.answered else []
        endings = tuple(
            _Ending(start, end, int(gram_hashes(tokens[end - _GRAM : end], _GRAM)[0]))
            for start, end in runs
            if start >= 0
        )
        numbering = np.array(prompt.numbering, dtype=np.int32)
        own = (tokens, numbering, asked, messages, endings, key.digest(), moved_from, moves, earlier, shared_from)
        self._turns.appendleft(Turn(prompt.scope, settings, *own))
        self._tokens += len(tokens)
        while len(self._turns) > _MOST_TURNS or self._tokens > _MOST_TOKENS:
            self._tokens -= len(self._turns.pop().tokens)
        return parent

    def continued(self, prompt: Prompt, settings: BlendSettings) -> int:
        """The length of the longest earlier prompt with these settings whose messages open this one, or 0."""
        tokens = np.array(prompt.tokens, dtype=np.int32)
        alike = (turn for turn in self._turns if (turn.scope, turn.settings) == (prompt.scope, settings))
        shorter = (turn for turn in alike if turn.asked < len(tokens))
        return max((one.messages for one in shorter if common_length(one.tokens, tokens) >= one.messages), default=0)

    def parent(self, prompt: Prompt) -> Parent | None:
        """The turn whose ending comes back last. If those of two conversations do alike, it is neither."""
        if not prompt.answered:
            return None
        tokens, endings = np.array(prompt.tokens, dtype=np.int32), defaultdict(list)
        for turn in self._turns:
            for ending in turn.endings if turn.scope == prompt.scope else ():
                endings[ending.gram].append((turn, ending))
        grams = gram_hashes(tokens[: len(tokens) - prompt.header - 1], _GRAM)
        for at in np.flatnonzero(np.isin(grams, np.array(list(endings), dtype=np.uint64)))[::-1][:_MOST_PLACES]:
            found = [_proven(prompt, tokens, int(at) + _GRAM, *one) for one in endings[int(grams[at])]]
            if starts := {one: max(one.positions.start, prompt.history.start) for one in found if one}:
                first = min(starts.values())
                best = [one for one, start in starts.items() if start == first]
                return best[0] if len({one.turn.key for one in best}) == 1 else None
        return None

    def forget(self, tenant: str) -> None:
        self._turns = deque(turn for turn in self._turns if turn.scope.tenant != tenant)
        self._tokens = sum(len(turn.tokens) for turn in self._turns)


def _proven(prompt: Prompt, tokens: np.ndarray, end: int, turn: Turn, ending: _Ending) -> Parent | None:
    """Whether the ending comes back in the prompt's tokens, up to `end`."""
    length = ending.end - ending.start
    if length > end or tokens[end - length : end].data != turn.tokens[ending.start : ending.end].data:
        return None
    start = end - common_length(tokens[:end][::-1], turn.tokens[: ending.end][::-1])
    is_last_answer = ending.end >= turn.asked and end > prompt.answered
    if not is_last_answer and end - max(start, prompt.history.start) < _PROOF:
        return None
    stop = end + common_length(tokens[end:], turn.tokens[ending.end :])
    return Parent(turn, range(start, stop), end - ending.end)
