"""Notices that prompts begin alike."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from service.prompts.builder import TokenizedPrompt
from storage.catalog.deletions import DocumentName
from storage.keys import Scope

_REMEMBERED_PROMPTS = 512
_LABEL_TOKENS = 64


@dataclass(frozen=True, eq=False)
class Opening:
    """A prompt that may be learned from."""

    scope: Scope
    key: str
    """That of its first block."""
    tokens: np.ndarray
    learnable: int
    """How many of them may be saved."""
    boundaries: tuple[int, ...]
    """Where other prompts are likely to part from it: behind its system prompt, and behind its documents."""
    documents: dict[DocumentName, int]
    """Where anything of each stored document may first stand."""
    deletions: int
    """How many its tenant had had."""


def opening_of(tokenized: TokenizedPrompt, key: str, deletions: int) -> Opening:
    prompt = tokenized.prompt
    documents: dict[DocumentName, int] = {}
    before = None
    for span, origin in zip(prompt.spans, tokenized.origins, strict=True):
        start, passage = span.positions.start, origin.piece.passage
        if before is None:  # a label or a row's cells stand ahead of the text
            longest = _LABEL_TOKENS + len(f"{span.label}{passage.context or ''}".encode())
            before = prompt.preamble if 0 < prompt.preamble <= start else max(0, start - longest)
        if passage.collection is not None:
            documents.setdefault((passage.collection, str(passage.document_id)), before)
        before = span.positions.stop
    return Opening(
        scope=prompt.scope,
        key=key,
        tokens=np.array(prompt.tokens, dtype=np.int32),
        learnable=_learnable(tokenized),
        boundaries=(prompt.preamble, len(prompt.context)),
        documents=documents,
        deletions=deletions,
    )


def _learnable(tokenized: TokenizedPrompt) -> int:
    """A conversation's turns come back without recurring. Of those, only the first message's documents count."""
    prompt = tokenized.prompt
    if tokenized.recalled:
        return 0
    if not prompt.answers:
        return len(prompt.tokens) - prompt.header
    first_answer, _ = prompt.answers[0]
    ends = (span.positions.stop for span in prompt.spans if span.positions.stop <= first_answer)
    return max([prompt.preamble, *ends])


class Openings:
    """Remembers the last prompts, in memory alone. Use it from one thread at a time."""

    def __init__(self) -> None:
        self._seen: deque[Opening] = deque(maxlen=_REMEMBERED_PROMPTS)

    def see(self, opening: Opening) -> int:
        """Returns how many of its learnable tokens have opened an earlier prompt too."""
        longest = 0
        for earlier in [one for one in self._seen if (one.key, one.deletions) == (opening.key, opening.deletions)]:
            length = min(earlier.learnable, opening.learnable)
            differences = np.flatnonzero(earlier.tokens[:length] != opening.tokens[:length])
            shared = int(differences[0]) if len(differences) else length
            longest = max(longest, shared)
            if shared == earlier.learnable:
                self._seen.remove(earlier)
        self._seen.append(opening)
        return longest

    def forget(self, condition: Callable[[Opening], bool]) -> None:
        self._seen = deque((one for one in self._seen if not condition(one)), maxlen=_REMEMBERED_PROMPTS)
