"""An answer's `usage`, and kvblend's account of the blend. Several prompts in one request are summed."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from blender.method.report import SpanReport, Timings
from service.answers.answering import Ending
from service.prompts.builder import Origin, TokenizedPrompt


def account(
    prompts: Sequence[TokenizedPrompt], ending: Ending, warnings: Sequence[str], *, explain: bool
) -> dict[str, Any]:
    if not ending.reports:
        return _without_model(warnings)
    reports = ending.reports
    prompt_tokens = sum(len(tokenized.prompt.tokens) for tokenized in prompts)
    leading = next((report for report in reports if report.mode == "blend"), reports[0])
    phases = {phase: sum(vars(report.timings)[phase] for report in reports) for phase in vars(leading.timings)}
    seconds = {"queue": ending.queue_seconds, **phases, "first_token": ending.first_token_seconds}
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": ending.tokens,
        "total_tokens": prompt_tokens + ending.tokens,
        "prompt_tokens_details": {"cached_tokens": sum(report.cached_tokens for report in reports)},
        "completion_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
    }
    blend = {
        "mode": leading.mode,
        "reason": leading.reason,
        "exact": all(report.exact for report in reports),
        "warnings": list(dict.fromkeys(warnings)),
        "ratio": leading.ratio,
        "selector": leading.selector,
        "context_tokens": sum(report.context_tokens for report in reports),
        "reused_tokens": sum(report.reused_tokens for report in reports),
        "recomputed_tokens": sum(report.recomputed_tokens for report in reports),
        "missed_tokens": sum(report.missed_tokens for report in reports),
        "segments": [
            _segment(origin, span, explain)
            for tokenized, report in zip(prompts, reports, strict=True)
            for origin, span in zip(tokenized.origins, report.spans, strict=True)
        ],
        "timings_ms": {name: round(1000 * value, 1) for name, value in seconds.items()},
    }
    return {"usage": usage, "blend": blend}


def _without_model(warnings: Sequence[str]) -> dict[str, Any]:
    usage = {
        **dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0),
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    blend = {
        "mode": "full",
        "reason": "Nothing was found, so the model did not run.",
        "exact": True,
        "warnings": list(dict.fromkeys(warnings)),
        "ratio": None,
        "selector": None,
        **dict.fromkeys(("context_tokens", "reused_tokens", "recomputed_tokens", "missed_tokens"), 0),
        "segments": [],
        "timings_ms": dict.fromkeys(("queue", *(phase.name for phase in fields(Timings)), "first_token"), 0.0),
    }
    return {"usage": usage, "blend": blend}


def _segment(origin: Origin, span: SpanReport, explain: bool) -> dict[str, Any]:
    passage = origin.piece.passage
    is_of_other_collection = origin.piece.foreign and passage.collection is not None
    segment: dict[str, Any] = {
        "document_id": None if is_of_other_collection else passage.document_id,
        "tokens": span.tokens,
        "recomputed": len(span.recomputed),
        "source": span.source,
    }
    if explain:
        segment |= {"text": origin.piece.text, "page": passage.page}
        segment["ranges"] = [
            {"start": origin.ranges[token][0], "end": origin.ranges[token][1], "score": score}
            for token, score in span.recomputed.items()
        ]
    return segment
