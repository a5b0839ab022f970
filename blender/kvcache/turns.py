"""The tokens of finished turns, which show what conversation a prompt continues.

KV carries something of all that stood before it, so it may move only within one conversation. What a client wrote, such
as an application's scripted opening, may stand in anyone's. It helps to find a turn, and only what the server wrote in
that turn is proof: its answer, or the id of a tool call.
"""

import bisect
import hashlib
import math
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
_MOVES_A_ROUND = 32
_GRAM = 16  # the fewest tokens by which a turn is found
_LONG_RUN = 64  # the same, unless they end in the prompt's last answer
_PROOF_CHARACTERS = 20  # of a conversation's answers together, since anyone may write "OK."
_PROOF_TOKENS = 8  # of an answer that is known by its tokens and not by its text
_STOP_CHARACTERS = 32  # the client does not get a stop string


@dataclass(frozen=True)
class _Ending:
    """The run [start, end) of a turn's tokens, which has to come back whole. `gram` is the hash of its last ones."""

    start: int
    end: int
    gram: int


@dataclass(frozen=True)
class _Proof:
    """An answer of the server's that has come back in a prompt."""

    position: int
    characters: int


@dataclass(frozen=True, eq=False)
class Turn:
    scope: Scope
    user: str
    settings: BlendSettings
    tokens: np.ndarray
    numbering: np.ndarray
    """The positions of its line numbers."""
    asked: int
    """How many of the tokens were its prompt."""
    messages: int
    """The same without the header that opened its answer."""
    text: str
    """Its answer."""
    call_mark: str
    endings: tuple[_Ending, ...]
    proofs: tuple[_Proof, ...]
    """The last answers in its prompt that the server wrote."""
    key: bytes
    """Stands for its user, its prompt and all that came before, so a request that is sent again has the same."""
    moved_from: bytes | None
    """As in its provenance."""
    renewed: int
    """How many tokens from the start of its history the moves have computed anew, in this round."""
    earlier: "weakref.ref[Turn] | None"
    """The last turn of its conversation that has text which this one lacks."""
    shared_from: int
    """Where in that turn the history begins that this one has too."""

    def and_earlier(self) -> Iterator["Turn"]:
        """This turn, and then each `earlier` one that is still remembered."""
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
    proofs: tuple[_Proof, ...]
    """The turn's own answer is the last."""

    @property
    def is_proven(self) -> bool:
        return sum(proof.characters for proof in self.proofs) >= _PROOF_CHARACTERS

    @property
    def renewal(self) -> range:
        """The positions that a move computes anew. They follow the last move's, even if the history has grown."""
        first = self.turn.renewed if self.turn.renewed < len(self.positions) else 0
        return self.positions[first : first + math.ceil(len(self.positions) / _MOVES_A_ROUND)]


class Turns:
    def __init__(self) -> None:
        self._turns: deque[Turn] = deque()
        self._tokens = 0

    def add(
        self, prompt: Prompt, settings: BlendSettings, answer: Sequence[int], text: str, moved_from: bytes | None
    ) -> Parent | None:
        """`text` is the whole answer, even if `answer` lacks its last token. Returns the turn that it continues."""
        tokens = np.array((*prompt.tokens, *answer), dtype=np.int32)
        asked = len(prompt.tokens)
        key = hashlib.sha256(hashlib.sha256(prompt.user.encode()).digest() + tokens[:asked].tobytes())
        renewed = shared_from = 0
        earlier = None
        likely = self._likely_parent(prompt)
        parent = likely if likely and likely.is_proven else None
        if parent:
            key.update(parent.turn.key)
            renewed = parent.turn.renewed
            if moved_from == parent.turn.key:
                renewed = parent.renewal.stop - parent.positions.start
            if parent.shift or parent.positions.start:  # the parent has text that this turn lacks
                earlier = weakref.ref(parent.turn)
                shared_from = parent.positions.start - parent.shift
            else:
                earlier = parent.turn.earlier
                shared_from = parent.turn.shared_from
        turn = Turn(
            scope=prompt.scope,
            user=prompt.user,
            settings=settings,
            tokens=tokens,
            numbering=np.array(prompt.numbering, dtype=np.int32),
            asked=asked,
            messages=asked - prompt.header,
            text=text.strip(),
            call_mark=prompt.call_mark,
            endings=_endings(prompt, tokens),
            proofs=likely.proofs[-_PROOF_CHARACTERS:] if likely else (),
            key=key.digest(),
            moved_from=moved_from,
            renewed=renewed,
            earlier=earlier,
            shared_from=shared_from,
        )
        self._turns.appendleft(turn)
        self._tokens += len(tokens)
        while len(self._turns) > _MOST_TURNS or self._tokens > _MOST_TOKENS:
            self._tokens -= len(self._turns.pop().tokens)
        return parent

    def continued(self, prompt: Prompt, settings: BlendSettings) -> int:
        """The length of the longest earlier prompt with these settings whose messages open this one, or 0."""
        tokens = np.array(prompt.tokens, dtype=np.int32)
        alike = (turn for turn in self._turns if (turn.scope, turn.settings) == (prompt.scope, settings))
        shorter = (turn for turn in alike if turn.asked < len(tokens))
        opening = (turn for turn in shorter if common_length(turn.tokens, tokens) >= turn.messages)
        return max((turn.messages for turn in opening), default=0)

    def parent(self, prompt: Prompt) -> Parent | None:
        """The turn that the prompt continues, if enough of the server's answers come back to prove that."""
        likely = self._likely_parent(prompt)
        return likely if likely and likely.is_proven else None

    def _likely_parent(self, prompt: Prompt) -> Parent | None:
        """The turn whose answer comes back last, however short. If two conversations' do alike, it is neither."""
        if not prompt.answered:
            return None

        def rank(candidate: Parent) -> tuple[int, int]:
            """A later answer wins, and then a history that reaches further back."""
            return candidate.proofs[-1].position, -max(candidate.positions.start, prompt.history.start)

        candidates = list(self._candidates(prompt))
        highest = max(map(rank, candidates), default=None)
        best = [candidate for candidate in candidates if rank(candidate) == highest]
        keys = {candidate.turn.key for candidate in best}
        return best[0] if len(keys) == 1 else None

    def _candidates(self, prompt: Prompt) -> Iterator[Parent]:
        """The same user's turns that have an ending which comes back in the prompt, from its last places backwards."""
        endings = defaultdict(list)
        for turn in self._turns:
            if turn.scope == prompt.scope and turn.user == prompt.user:
                for ending in turn.endings:
                    endings[ending.gram].append((turn, ending))
        tokens = np.array(prompt.tokens, dtype=np.int32)
        grams = gram_hashes(tokens[: len(tokens) - prompt.header - 1], _GRAM)
        places = np.flatnonzero(np.isin(grams, np.array(list(endings), dtype=np.uint64)))
        for at in places[::-1][:_MOST_PLACES]:
            for turn, ending in endings[int(grams[at])]:
                candidate = _candidate(prompt, tokens, int(at) + _GRAM, turn, ending)
                if candidate:
                    yield candidate

    def forget(self, tenant: str) -> None:
        self._turns = deque(turn for turn in self._turns if turn.scope.tenant != tenant)
        self._tokens = sum(len(turn.tokens) for turn in self._turns)


def _endings(prompt: Prompt, tokens: np.ndarray) -> tuple[_Ending, ...]:
    """The answer, less what may be white space, and the exchange before it, for an answer that a template rewrites."""
    asked = len(prompt.tokens)
    messages = asked - prompt.header
    runs = [(min(prompt.answered or messages, messages - _LONG_RUN), messages)]
    if len(tokens) > asked:
        runs.append((min(asked, len(tokens) - 1 - _GRAM), len(tokens) - 1))
    return tuple(
        _Ending(start, end, int(gram_hashes(tokens[end - _GRAM : end], _GRAM)[0])) for start, end in runs if start >= 0
    )


def _candidate(prompt: Prompt, tokens: np.ndarray, end: int, turn: Turn, ending: _Ending) -> Parent | None:
    """None unless the ending comes back in the prompt's tokens, up to `end`, and the turn's answer does too."""
    length = ending.end - ending.start
    shift = end - ending.end
    if length > end or tokens[end - length : end].data != turn.tokens[ending.start : ending.end].data:
        return None
    characters = _returned_characters(prompt, turn, ending, shift)
    if not characters:
        return None
    start = end - common_length(tokens[:end][::-1], turn.tokens[: ending.end][::-1])
    if end < prompt.answered and end - max(start, prompt.history.start) < _LONG_RUN:
        return None
    stop = end + common_length(tokens[end:], turn.tokens[ending.end :])
    proofs = [_Proof(old.position + shift, old.characters) for old in turn.proofs if old.position + shift >= start]
    proofs.append(_Proof(min(turn.messages + shift, prompt.answered), characters))
    return Parent(turn, positions=range(start, stop), shift=shift, proofs=tuple(proofs))


def _returned_characters(prompt: Prompt, turn: Turn, ending: _Ending, shift: int) -> int:
    """How much of the turn's answer follows its messages in the prompt."""
    if ending.end - turn.asked >= _PROOF_TOKENS:
        return len(turn.text)
    if turn.call_mark and any(identity.endswith(turn.call_mark) for identity in prompt.last_call_ids):
        return _PROOF_CHARACTERS
    # Thinking need not come back, and text may come back as other tokens.
    text = _answer_at(prompt, turn.messages + shift)
    at = turn.text.rfind(text)
    if at < 0 or len(turn.text) - at - len(text) > _STOP_CHARACTERS:
        return 0
    return len(text)


def _answer_at(prompt: Prompt, position: int) -> str:
    """The text of the answer whose opening markup has this position, or ""."""
    index = bisect.bisect_right(prompt.answers, position, key=lambda answer: answer[0])
    if not index:
        return ""
    start, text = prompt.answers[index - 1]
    return text if position - start <= _GRAM else ""
