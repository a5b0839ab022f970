"""A prompt as the blender sees it: token ids, and where segments lie in them."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from storage.keys import Scope
from storage.kv.segment_store import Source

LEAD_TOKENS = 48
_QUESTION_END = 128


@dataclass(frozen=True)
class Span:
    """A segment's place in a prompt."""

    segment: tuple[int, ...]
    """The segment's tokens when it stands alone, which is how it is stored."""
    positions: range
    matched: Sequence[int]
    """Those that have the segment's own tokens. Others have merged with a neighbour, or were escaped or re-spaced."""
    indices: Sequence[int]
    """Where each of the matched tokens is in `segment`. Both ascend."""
    is_stored: bool = False
    """Whether the segment is that of a stored document which the caller may read."""
    label: str = ""
    """Its document's name and its headings, as far as its own text lacks them, with " > " between them."""

    def after(self, known: int) -> Self:
        first = bisect.bisect_left(self.matched, known)
        positions = range(max(known, self.positions.start), self.positions.stop)
        return replace(self, positions=positions, matched=self.matched[first:], indices=self.indices[first:])


@dataclass(frozen=True)
class Needs:
    """What a prompt's question needs recomputed whole."""

    passages: tuple[range, ...] = ()
    """Their positions, the most needed first."""
    alike: bool = False
    """Whether some of them resemble other passages."""

    @property
    def are_several(self) -> bool:
        return len(self.passages) > 1

    @property
    def positions(self) -> list[int]:
        return [at for passage in self.passages for at in passage]


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    """In order, not overlapping, and ending before the last token."""
    prefix: int = 0
    """How many leading tokens a blend leaves exact. They end at or before the first span."""
    scope: Scope = field(default_factory=Scope)
    lead: range = range(0)
    """The user's text ahead of a segment, where some clients put the question."""
    history: range = range(0)
    """The conversation's earlier turns. The question follows them."""
    preamble: int = 0
    """How many tokens stand ahead of the first message that is not the system's, as its tools do."""
    header: int = 1
    """How many of the last tokens open the answer. The next turn's history may have others in their place."""
    needs: Needs = Needs()
    answered: int = 0
    """Where the last answer of its history begins, with the markup that opens it. 0 if it has none."""
    numbering: Sequence[int] = ()
    """The positions of line numbers."""
    user: str = ""
    """Stands for the application's name for its user. History never moves between two."""
    answers: Sequence[tuple[int, str]] = ()
    """Where each answer of its history begins, as in `answered`, and its text without white space at the ends."""
    last_call_ids: Sequence[str] = ()
    """The ids of the last answer's tool calls."""
    call_mark: str = ""
    """Random letters that end the ids of its own answer's tool calls, by which the next turn shows that it has them."""

    @property
    def context(self) -> tuple[int, ...]:
        """The tokens up to the last segment's end, which other questions on the same documents share."""
        return self.tokens[: self.spans[-1].positions.stop if self.spans else 0]

    @property
    def tail_start(self) -> int:
        """Where the text after the last segment and the history starts."""
        return max(len(self.context), self.history.stop, self.prefix)

    def scope_of(self, span: Span) -> Scope:
        """The one in which its segment's KV is kept."""
        return self.scope.shared if span.is_stored else self.scope

    def question(self, lead_tokens: int = LEAD_TOKENS) -> list[int]:
        """The positions of the lead's end and of the tail; of a long tail, its two ends."""
        start, end = self.tail_start, len(self.tokens)
        tail = [at for at in range(start, end) if at < start + _QUESTION_END or at >= end - _QUESTION_END]
        return [*self.lead[max(0, len(self.lead) - lead_tokens) :], *tail]

    def after(self, known: int) -> Self:
        """What is left to do when the first `known` tokens have their KV."""
        spans = tuple(span.after(known) for span in self.spans if span.positions.stop > known)
        return replace(self, spans=spans, prefix=spans[0].positions.start if spans else known)


@dataclass(frozen=True)
class Lookup:
    """A span, and where its KV is."""

    span: Span
    key: str
    source: Source
    used: bool = True
    """False if the span is computed, or gets the KV that its conversation has, though it may have stored KV."""

    @property
    def stored(self) -> Sequence[int]:
        """The positions that have stored KV."""
        return self.span.matched if self.used and self.source != "miss" else range(0)
