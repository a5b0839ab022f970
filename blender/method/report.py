"""What a prefill did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from blender.prompt import Lookup, Span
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

    @property
    def cached_tokens(self) -> int:
        in_prefix = sum(span.tokens for span in self.spans if span.source == "prefix")
        return self.prefix_tokens + self.reused_tokens - in_prefix


def behind_prefix(report: Report, spans: Sequence[Span], blended_by: BlendPlan | None) -> Report:
    """Adds the spans that came with an earlier turn's KV. If that was blended, so is this."""
    report = replace(report, spans=[*(SpanReport("prefix", len(s.positions), 0, {}) for s in spans), *report.spans])
    if blended_by and not any(span.recomputed and report.mode == "blend" for span in report.spans):
        return replace(report, mode="blend", ratio=blended_by.ratio, selector=blended_by.selector)
    return report


def report_blend(
    plan: BlendPlan, lookups: Sequence[Lookup], prefix_tokens: int, timings: Timings, chosen: Tensor, scores: Tensor
) -> Report:
    """chosen, scores: [prompt tokens]."""
    is_chosen, score = chosen.tolist(), scores.nan_to_num().tolist()
    spans = [_report_span(lookup, {at: score[at] for at in lookup.stored if is_chosen[at]}) for lookup in lookups]
    return Report("blend", plan.ratio, plan.selector, prefix_tokens, spans, timings)


def report_exact(plan: BlendPlan | None, lookups: Sequence[Lookup], prefix_tokens: int, timings: Timings) -> Report:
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
