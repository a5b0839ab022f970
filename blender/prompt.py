"""A prompt as the blender sees it: token ids, and where segments lie in them."""

from dataclasses import dataclass, field, replace
from typing import Self

from storage.keys import Scope
from storage.kv.segment_store import Source


@dataclass(frozen=True)
class Span:
    """A segment's place in a prompt."""

    segment: tuple[int, ...]
    """The segment's tokens when it stands alone, which is how it is stored."""
    positions: range
    matched: range
    """The part of `positions` that has the segment's own tokens. At an edge they can merge with their neighbours."""
    offset: int = 0
    """The index in `segment` of the first matched token."""


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    """In order, not overlapping, and ending before the last token."""
    prefix: int = 0
    """How many leading tokens other requests are likely to share. They end at or before the first span."""
    scope: Scope = field(default_factory=Scope)
    lead: range = range(0)
    """The user's text ahead of a segment, where some clients put the question."""

    @property
    def context(self) -> tuple[int, ...]:
        """The tokens up to the last segment's end, which other questions on the same documents share."""
        return self.tokens[: self.spans[-1].positions.stop if self.spans else 0]

    def after(self, known: int) -> Self:
        """What is left to do when the first `known` tokens have their KV. They must not end inside a span."""
        spans = tuple(span for span in self.spans if span.positions.start >= known)
        if len(spans) == len(self.spans):
            return self
        return replace(self, spans=spans, prefix=spans[0].positions.start if spans else known)


@dataclass(frozen=True)
class Lookup:
    """A span, and where its KV is."""

    span: Span
    key: str
    source: Source

    @property
    def stored(self) -> range:
        """The positions that have stored KV."""
        return range(0) if self.source == "miss" else self.span.matched
