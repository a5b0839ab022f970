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
        stored = self.context_tokens - self.missed_tokens
        recomputed = self.recomputed_tokens
        if self.plan.recomputed(stored) == recomputed:
            return self.plan.ratio
        return round(recomputed / stored, 3)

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
    """One for each of the prompt's spans. `lookups` are of the last spans, which the prefix cache lacks.

    `recomputed` has scores by position, and `moved` the positions that took their conversation's KV.
    """

    def report(span: Span, lookup: Lookup | None) -> SpanReport:
        tokens = len(span.positions)
        scores = {at - span.positions.start: recomputed[at] for at in span.positions if at in recomputed}
        moved_tokens = sum(1 for at in span.positions if at in moved) if moved else 0
        if lookup is None or (moved_tokens > 0 and not lookup.used):
            return SpanReport(source="prefix", tokens=tokens, missed=0, recomputed=scores)
        missed = 0
        if blending and lookup.used:  # exact prefill misses nothing, as it looks for nothing
            missed = len(lookup.span.positions) - len(lookup.stored) - moved_tokens
        return SpanReport(source=lookup.source, tokens=tokens, missed=missed, recomputed=scores)

    in_prefix = len(prompt.spans) - len(lookups)
    reports = [report(span, None) for span in prompt.spans[:in_prefix]]
    reports += [report(span, lookup) for span, lookup in zip(prompt.spans[in_prefix:], lookups, strict=True)]
    return reports
