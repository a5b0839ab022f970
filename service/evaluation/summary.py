"""An evaluation's figures, and their table."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from blender.evaluation import metrics
from blender.evaluation.trial import Trial
from service.evaluation.tables import markdown_table

POOLED = "all sets"

Json = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """One question under full prefill and under each arm."""

    question: str
    tokens: int
    labels: list[str]
    needs_all: bool
    full_answer: str
    full_seconds: float | None
    trials: list[Trial]

    def containment(self, answer: str) -> float:
        found = [metrics.contains(answer, label) for label in self.labels]
        return statistics.mean(found) if self.needs_all else any(found)

    def f1(self, answer: str) -> float:
        return max(metrics.f1(answer, label) for label in ([" ".join(self.labels)] if self.needs_all else self.labels))


def summarize(sets: Mapping[str, Sequence[Outcome]], arms: Sequence[tuple[str, float | None]]) -> list[Json]:
    """Each arm is a method and its ratio, which is None for the profile's."""
    if len(sets) > 1:
        sets = {**sets, POOLED: [outcome for outcomes in sets.values() for outcome in outcomes]}
    return [
        {
            "name": name,
            "questions": len(outcomes),
            "tokens": round(statistics.mean(outcome.tokens for outcome in outcomes)),
            "full": _full(outcomes),
            "arms": [_arm(outcomes, index, *arm) for index, arm in enumerate(arms)],
        }
        for name, outcomes in sets.items()
    ]


def _full(outcomes: Sequence[Outcome]) -> Json:
    labelled = [outcome for outcome in outcomes if outcome.labels]
    seconds = [outcome.full_seconds for outcome in outcomes if outcome.full_seconds]
    return {
        "first_token_seconds": statistics.median(seconds),
        "containment": statistics.fmean(o.containment(o.full_answer) for o in labelled) if labelled else None,
        "f1": statistics.fmean(o.f1(o.full_answer) for o in labelled) if labelled else None,
    }


def _arm(outcomes: Sequence[Outcome], index: int, method: str, ratio: float | None) -> Json:
    def against_full(score: Callable[[Outcome, str], float]) -> Json | None:
        labelled = [outcome for outcome in outcomes if outcome.labels]
        if not labelled:
            return None
        ours, full = ([score(o, o.trials[index].answer) for o in labelled], [score(o, o.full_answer) for o in labelled])
        share = metrics.paired_ratio(ours, full)
        difference = metrics.mean([a - b for a, b in zip(ours, full, strict=True)])
        return {
            "value": statistics.fmean(ours),
            "difference": asdict(difference),
            "share_of_full": share and asdict(share),
        }

    trials = [outcome.trials[index] for outcome in outcomes]
    speed_ups = [o.full_seconds / o.trials[index].seconds for o in outcomes if o.full_seconds]
    return {
        "method": method,
        "ratio": round(statistics.fmean(trial.ratio for trial in trials), 3),
        "ratio_from_profile": ratio is None,
        "first_token_seconds": statistics.median(trial.seconds for trial in trials),
        "speed_up": statistics.median(speed_ups),
        "kl": asdict(metrics.mean([trial.kl for trial in trials])),
        "agreement": asdict(metrics.mean([trial.agreement for trial in trials])),
        "containment": against_full(Outcome.containment),
        "f1": against_full(Outcome.f1),
    }


def markdown(summary: Json) -> str:
    def interval(estimate: Json, style: str) -> str:
        return f"{estimate['value']:{style}} ({estimate['low']:{style}} to {estimate['high']:{style}})"

    def score(figures: Json | None) -> str:
        if figures is None:
            return ""
        share = figures["share_of_full"]
        return f"{figures['value']:.3f}" + (f", {interval(share, '.0%')}" if share else "")

    header = ["method", "ratio", "first token", "speed-up", "KL", "top-1", "containment, of full", "F1, of full"]
    parts = [
        f"{summary['model']} ({summary['setup']}) against {summary['reference_dtype']} full prefill; 95% intervals."
    ]
    for found in summary["sets"]:
        full = found["full"]
        scores = ["" if full[name] is None else f"{full[name]:.3f}" for name in ("containment", "f1")]
        rows = [["full", "", f"{full['first_token_seconds']:.2f} s", "", "", "", *scores]]
        for arm in found["arms"]:
            timing = [f"{arm['first_token_seconds']:.2f} s", f"{arm['speed_up']:.1f}x"]
            quality = [interval(arm["kl"], ".3f"), f"{arm['agreement']['value']:.1%}"]
            rows.append(
                [arm["method"], f"{arm['ratio']:.2f}", *timing, *quality, score(arm["containment"]), score(arm["f1"])]
            )
        parts.append(
            f"## {Path(found['name']).name}: {found['questions']} questions of about {found['tokens']:,} tokens"
        )
        parts.append(markdown_table(header, rows))
    return "\n\n".join(parts) + "\n"
