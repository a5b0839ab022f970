"""What a prefill did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from blender.planning import Plan
from blender.prompt import Lookup
from blender.settings import SelectorName
from storage.segment_store import Source


@dataclass(frozen=True)
class SpanReport:
    source: Source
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
    mode: Literal["blend", "full"]
    ratio: float
    selector: SelectorName | None
    prefix_tokens: int
    """How many came from the prefix cache."""
    spans: list[SpanReport]
    timings: Timings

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


def report_blend(
    plan: Plan, lookups: Sequence[Lookup], prefix_tokens: int, timings: Timings, chosen: Tensor, scores: Tensor
) -> Report:
    """chosen, scores: [prompt tokens]."""
    is_chosen, score = chosen.tolist(), scores.nan_to_num().tolist()
    spans = [_report_span(lookup, {at: score[at] for at in lookup.stored if is_chosen[at]}) for lookup in lookups]
    return Report("blend", plan.ratio, plan.selector, prefix_tokens, spans, timings)


def report_exact(plan: Plan | None, lookups: Sequence[Lookup], prefix_tokens: int, timings: Timings) -> Report:
    """With a plan, this was a blend that left no token to reuse."""
    if plan:
        spans = [_report_span(lookup, dict.fromkeys(lookup.stored)) for lookup in lookups]
        return Report("blend", plan.ratio, plan.selector, prefix_tokens, spans, timings)
    sizes = [(lookup.source, len(lookup.span.positions)) for lookup in lookups]
    spans = [SpanReport(source, size, 0, dict.fromkeys(range(size))) for source, size in sizes]
    return Report("full", 1.0, None, prefix_tokens, spans, timings)


def _report_span(lookup: Lookup, recomputed: Mapping[int, float | None]) -> SpanReport:
    positions = lookup.span.positions
    in_span = {at - positions.start: score for at, score in recomputed.items()}
    return SpanReport(lookup.source, len(positions), len(positions) - len(lookup.stored), in_span)
