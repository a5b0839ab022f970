"""What a prefill did."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal

from blender.prompt import Lookup, Prompt, Span
from blender.settings import BlendPlan, SelectorName
from storage.kv.segment_store import Source


@dataclass(frozen=True)
class SpanReport:
    source: Source | Literal["prefix", "remote"]
    tokens: int
    missed: int
    recomputed: dict[int, float | None]
    """The recomputed tokens by their index in the span, each with its score if a selector ran."""


@dataclass(frozen=True)
class Timings:
    """Seconds. `load` is the time that compute waited for the disk, and is not counted in the other two."""

    load: float = 0
    probe: float = 0
    blend: float = 0


@dataclass(frozen=True)
class Report:
    plan: BlendPlan | None
    """That of its own blend, or else of the one that its prefix came from."""
    reason: str
    exact: bool
    prefix_tokens: int
    """How many the prefix cache had."""
    cached_tokens: int
    """How many did not go through the model."""
    spans: list[SpanReport]
    timings: Timings

    @property
    def mode(self) -> Literal["blend", "full"]:
        return "blend" if self.plan else "full"

    @property
    def ratio(self) -> float:
        """The share of the stored tokens that it recomputed; the plan's own figure, if that comes to the same."""
        if not self.plan:
            return 1.0
        stored, recomputed = self.context_tokens - self.missed_tokens, self.recomputed_tokens
        return self.plan.ratio if self.plan.recomputed(stored) == recomputed else round(recomputed / stored, 3)

    @property
    def selector(self) -> SelectorName | None:
        return self.plan.name if self.plan else None

    @property
    def context_tokens(self) -> int:
        return sum(span.tokens for span in self.spans)

    @property
    def recomputed_tokens(self) -> int:
        return sum(len(span.recomputed) for span in self.spans)

    @property
    def missed_tokens(self) -> int:
        return sum(span.missed for span in self.spans)

    @property
    def reused_tokens(self) -> int:
        return self.context_tokens - self.recomputed_tokens - self.missed_tokens


def report_spans(
    prompt: Prompt,
    lookups: Sequence[Lookup],
    recomputed: Mapping[int, float | None],
    moved: Set[int],
    *,
    blending: bool,
) -> list[SpanReport]:
    """`lookups` are of what the prefix cache lacks, and the next two are by position. Only a blend can miss tokens."""

    def report(span: Span, lookup: Lookup | None) -> SpanReport:
        own = {at - span.positions.start: recomputed[at] for at in span.positions if at in recomputed}
        taken = sum(at in moved for at in span.positions) if moved else 0
        if lookup is None or (taken and not lookup.used):
            return SpanReport("prefix", len(span.positions), 0, own)
        missed = len(lookup.span.positions) - len(lookup.stored) - taken if blending and lookup.used else 0
        return SpanReport(lookup.source, len(span.positions), missed, own)

    return list(map(report, prompt.spans, [*[None] * (len(prompt.spans) - len(lookups)), *lookups]))
