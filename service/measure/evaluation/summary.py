"""An evaluation's figures."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from blender.evaluation import metrics
from blender.evaluation.trial import Trial
from service.measure.evaluation.budget import Tally, excess

POOLED = "all sets"

Json = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """One question under full prefill and under each arm."""

    question: str
    text: str
    context: str
    """The same for questions on the same passages."""
    tokens: int
    alike: bool
    """Whether it needs passages that look alike."""
    labels: list[str]
    needs_all: bool
    full_answer: str
    full_seconds: float | None
    trials: list[Trial]

    def containment(self, answer: str) -> float:
        found = [metrics.contains(answer, label) for label in self.labels]
        return statistics.mean(found) if self.needs_all else any(found)

    def is_right(self, answer: str) -> bool:
        """Whether it contains a label, or all of them where all are asked for."""
        return bool(self.labels) and self.containment(answer) == 1

    def f1(self, answer: str) -> float:
        return max(metrics.f1(answer, label) for label in ([" ".join(self.labels)] if self.needs_all else self.labels))


def summarize(
    sets: Mapping[str, Sequence[Outcome]], arms: Sequence[tuple[str, float | None]], kl_budget: float
) -> list[Json]:
    """Each arm is a method and its ratio, which is None for the profile's."""
    if len(sets) > 1:
        sets = {**sets, POOLED: [outcome for outcomes in sets.values() for outcome in outcomes]}
    return [
        {
            "name": name,
            "questions": len(outcomes),
            "contexts": len({outcome.context for outcome in outcomes}),
            "tokens": round(statistics.mean(outcome.tokens for outcome in outcomes)),
            "full": _full(outcomes),
            "arms": [
                _arm(outcomes, index, *arm) | {"outside_budget": _outside_budget(outcomes, index, kl_budget)}
                for index, arm in enumerate(arms)
            ],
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
        contexts = [outcome.context for outcome in labelled]
        share = metrics.paired_ratio(ours, full, contexts)
        difference = metrics.mean([a - b for a, b in zip(ours, full, strict=True)], contexts)
        return {
            "value": statistics.fmean(ours),
            "difference": asdict(difference),
            "share_of_full": share and asdict(share),
        }

    trials, contexts = [outcome.trials[index] for outcome in outcomes], [outcome.context for outcome in outcomes]
    speed_ups = [o.full_seconds / o.trials[index].seconds for o in outcomes if o.full_seconds]
    return {
        "method": method,
        "ratio": round(statistics.fmean(trial.ratio for trial in trials), 3),
        "ratio_from_profile": ratio is None,
        "first_token_seconds": statistics.median(trial.seconds for trial in trials),
        "speed_up": statistics.median(speed_ups),
        "kl": asdict(metrics.mean([trial.kl for trial in trials], contexts)),
        "agreement": asdict(metrics.mean([trial.agreement for trial in trials], contexts)),
        "containment": against_full(Outcome.containment),
        "f1": against_full(Outcome.f1),
        "right_answers": _right_answers([outcome for outcome in outcomes if outcome.labels], index),
    }


def _outside_budget(outcomes: Sequence[Outcome], index: int, kl_budget: float) -> str | None:
    """Look-alike and ordinary passages are judged apart, so that neither hides the other's loss."""
    faults = []
    for alike in (False, True):
        if own := [one for one in outcomes if one.alike == alike]:
            pairs = ((one.is_right(one.full_answer), one.is_right(one.trials[index].answer)) for one in own)
            kl = statistics.fmean(one.trials[index].kl for one in own)
            if fault := excess(kl, kl_budget, Tally.of(pairs), alike=alike):
                faults.append(f"on {len(own)} questions about {'look-alike' if alike else 'ordinary'} text, {fault}")
    return "; ".join(faults) or None


def _right_answers(outcomes: Sequence[Outcome], index: int) -> Json | None:
    if not outcomes:
        return None
    lost, gained = list[Json](), list[Json]()
    for one in outcomes:
        answer = one.trials[index].answer
        before, after = one.is_right(one.full_answer), one.is_right(answer)
        if before != after:
            asked = {"id": one.question, "question": one.text, "labels": one.labels}
            (lost if before else gained).append(asked | {"full_answer": one.full_answer, "answer": answer})
    full = sum(one.is_right(one.full_answer) for one in outcomes)
    return {"full": full, "blend": full - len(lost) + len(gained), "lost": lost, "gained": gained}
