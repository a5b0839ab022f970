"""An evaluation's figures."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from service.measure import metrics
from service.measure.budget import Tally, excess
from service.measure.questions.question import Question
from service.measure.trials.trial import Trial

POOLED = "all sets"

Json = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """One question under full prefill and under each arm."""

    question: Question
    context: str
    """The same for questions on the same passages."""
    tokens: int
    alike: bool
    """Whether it needs passages that look alike."""
    full_answer: str
    full_seconds: float | None
    trials: list[Trial]

    def rights(self, index: int) -> tuple[bool, bool]:
        """Whether full prefill's answer is right, and whether that arm's is."""
        return self.question.is_met_by(self.full_answer), self.question.is_met_by(self.trials[index].answer)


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
    labelled = [outcome for outcome in outcomes if outcome.question.answers]
    seconds = [outcome.full_seconds for outcome in outcomes if outcome.full_seconds]
    return {
        "first_token_seconds": statistics.median(seconds),
        "containment": statistics.fmean(o.question.containment(o.full_answer) for o in labelled) if labelled else None,
        "f1": statistics.fmean(o.question.f1(o.full_answer) for o in labelled) if labelled else None,
    }


def _arm(outcomes: Sequence[Outcome], index: int, method: str, ratio: float | None) -> Json:
    def against_full(score: Callable[[Question, str], float]) -> Json | None:
        labelled = [outcome for outcome in outcomes if outcome.question.answers]
        if not labelled:
            return None
        ours = [score(o.question, o.trials[index].answer) for o in labelled]
        full = [score(o.question, o.full_answer) for o in labelled]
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
        "containment": against_full(Question.containment),
        "f1": against_full(Question.f1),
        "right_answers": _right_answers([outcome for outcome in outcomes if outcome.question.answers], index),
    }


def _outside_budget(outcomes: Sequence[Outcome], index: int, kl_budget: float) -> str | None:
    """Look-alike and ordinary passages are judged apart, so that neither hides the other's loss."""
    faults = []
    for alike in (False, True):
        if own := [one for one in outcomes if one.alike == alike]:
            kl = statistics.fmean(one.trials[index].kl for one in own)
            if fault := excess(kl, kl_budget, Tally.of(one.rights(index) for one in own), alike=alike):
                faults.append(f"on {len(own)} questions about {'look-alike' if alike else 'ordinary'} text, {fault}")
    return "; ".join(faults) or None


def _right_answers(outcomes: Sequence[Outcome], index: int) -> Json | None:
    if not outcomes:
        return None
    lost, gained = list[Json](), list[Json]()
    for one in outcomes:
        (before, after), question = one.rights(index), one.question
        if before != after:
            text = question.follow_up[-1].content if question.follow_up else question.text
            answers = {"full_answer": one.full_answer, "answer": one.trials[index].answer}
            (lost if before else gained).append(
                {"id": question.id, "question": text, "labels": list(question.answers), **answers}
            )
    full = sum(one.question.is_met_by(one.full_answer) for one in outcomes)
    return {"full": full, "blend": full - len(lost) + len(gained), "lost": lost, "gained": gained}
