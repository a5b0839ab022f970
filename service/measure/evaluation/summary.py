"""An evaluation's figures."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict

from service.measure import metrics
from service.measure.budget import Tally, excess
from service.measure.evaluation.outcome import Json, Outcome, Reply
from service.measure.questions.question import Question

POOLED = "all sets"

Arms = Sequence[tuple[str, float | None]]
"""Each is a method and its ratio, which is None for the profile's."""
Answered = Sequence[tuple[Outcome, Reply]]
"""Questions that have labels, each with one arm's reply."""


def summarize(sets: Mapping[str, Sequence[Outcome]], arms: Arms, kl_budget: float) -> list[Json]:
    if len(sets) > 1:
        sets = {**sets, POOLED: [outcome for outcomes in sets.values() for outcome in outcomes]}
    summaries = []
    for name, outcomes in sets.items():
        kinds = sorted({outcome.question.kind for outcome in outcomes if outcome.question.kind})
        by_kind = [
            _figures(kind, [outcome for outcome in outcomes if outcome.question.kind == kind], arms, kl_budget)
            for kind in kinds
        ]
        summaries.append(_figures(name, outcomes, arms, kl_budget) | {"kinds": by_kind})
    return summaries


def _figures(name: str, outcomes: Sequence[Outcome], arms: Arms, kl_budget: float) -> Json:
    alternatives = dict.fromkeys(method for outcome in outcomes for method in outcome.alternatives)
    return {
        "name": name,
        "questions": len(outcomes),
        "contexts": len({outcome.context for outcome in outcomes}),
        "tokens": round(statistics.mean(outcome.tokens for outcome in outcomes)),
        "retrieval": _retrieval(outcomes),
        "full": _full(outcomes),
        "arms": [
            _arm(outcomes, index, method, ratio) | {"outside_budget": _outside_budget(outcomes, index, kl_budget)}
            for index, (method, ratio) in enumerate(arms)
        ],
        "alternatives": [_alternative(outcomes, method) for method in alternatives],
    }


def _retrieval(outcomes: Sequence[Outcome]) -> Json | None:
    """Whether the search or the model has failed. The right answers are those to the questions whose label it found."""
    searched = [outcome for outcome in outcomes if outcome.question.retrieval_found_label is not None]
    if not searched:
        return None
    found = [outcome for outcome in searched if outcome.question.retrieval_found_label]
    return {
        "questions": len(searched),
        "found": len(found),
        "recall": len(found) / len(searched),
        "full_right": sum(outcome.is_right(outcome.full) for outcome in found),
        "missed": [outcome.question.id for outcome in searched if not outcome.question.retrieval_found_label],
    }


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _full(outcomes: Sequence[Outcome]) -> Json:
    def mean(score: Callable[[Question, str], float]) -> float | None:
        scores = [score(outcome.question, outcome.full.answer) for outcome in outcomes if outcome.question.answers]
        return statistics.fmean(scores) if scores else None

    return {
        "first_token_seconds": _median(outcome.full_seconds for outcome in outcomes),
        "containment": mean(Question.containment),
        "f1": mean(Question.f1),
        "only_thinking": sum(outcome.full.is_only_thinking for outcome in outcomes),
    }


def _arm(outcomes: Sequence[Outcome], index: int, method: str, ratio: float | None) -> Json:
    trials = [outcome.trials[index] for outcome in outcomes]
    contexts = [outcome.context for outcome in outcomes]
    speed_ups = [
        outcome.full_seconds / trial.seconds if trial.is_timed else 1.0
        for outcome, trial in zip(outcomes, trials, strict=True)
        if outcome.full_seconds
    ]
    return {
        "method": method,
        "ratio": round(statistics.fmean(trial.ratio for trial in trials), 3),
        "ratio_from_profile": ratio is None,
        "computed": round(statistics.fmean(trial.computed for trial in trials), 3),
        "exact": sum(trial.exact for trial in trials),
        "untimed": sum(not trial.is_timed for trial in trials),
        "first_token_seconds": statistics.median(trial.seconds for trial in trials),
        "speed_up": _median(speed_ups),
        "kl": asdict(metrics.mean([trial.kl for trial in trials], contexts)),
        "agreement": asdict(metrics.mean([trial.agreement for trial in trials], contexts)),
        "only_thinking": sum(outcome.replies[index].is_only_thinking for outcome in outcomes),
        **_scores([(outcome, outcome.replies[index]) for outcome in outcomes if outcome.question.answers]),
    }


def _alternative(outcomes: Sequence[Outcome], method: str) -> Json:
    tried = [outcome for outcome in outcomes if method in outcome.alternatives]
    alternatives = [outcome.alternatives[method] for outcome in tried]
    return {
        "method": method,
        "passages": round(statistics.fmean(alternative.passages for alternative in alternatives), 1),
        "tokens": round(statistics.fmean(alternative.tokens for alternative in alternatives)),
        "first_token_seconds": _median(alternative.seconds for alternative in alternatives),
        "only_thinking": sum(alternative.reply.is_only_thinking for alternative in alternatives),
        **_scores([(outcome, outcome.alternatives[method].reply) for outcome in tried]),
    }


def _scores(answered: Answered) -> Json:
    if not answered:
        return dict.fromkeys(("containment", "f1", "right_answers"))
    return {
        "containment": _against_full(answered, Question.containment),
        "f1": _against_full(answered, Question.f1),
        "right_answers": _right_answers(answered),
    }


def _against_full(answered: Answered, score: Callable[[Question, str], float]) -> Json:
    ours = [score(outcome.question, reply.answer) for outcome, reply in answered]
    full = [score(outcome.question, outcome.full.answer) for outcome, _ in answered]
    contexts = [outcome.context for outcome, _ in answered]
    share = metrics.paired_ratio(ours, full, contexts)
    difference = metrics.mean([a - b for a, b in zip(ours, full, strict=True)], contexts)
    return {
        "value": statistics.fmean(ours),
        "difference": asdict(difference),
        "share_of_full": asdict(share) if share else None,
    }


def _right_answers(answered: Answered) -> Json:
    lost: list[Json] = []
    gained: list[Json] = []
    for outcome, reply in answered:
        question = outcome.question
        was_right = outcome.is_right(outcome.full)
        if was_right != outcome.is_right(reply):
            text = question.follow_up[-1].content if question.follow_up else question.text
            answers = {"full_answer": outcome.full.answer, "answer": reply.answer}
            changed = lost if was_right else gained
            changed.append({"id": question.id, "question": text, "labels": list(question.answers), **answers})
    full = sum(outcome.is_right(outcome.full) for outcome, _ in answered)
    right = full - len(lost) + len(gained)
    return {"labelled": len(answered), "full": full, "blend": right, "lost": lost, "gained": gained}


def _outside_budget(outcomes: Sequence[Outcome], index: int, kl_budget: float) -> str | None:
    """Look-alike and ordinary passages are judged apart, so that neither hides the other's loss."""
    faults = []
    for alike in (False, True):
        group = [outcome for outcome in outcomes if outcome.alike == alike]
        if not group:
            continue
        kl = statistics.fmean(outcome.trials[index].kl for outcome in group)
        tally = Tally.of(
            (outcome.is_right(outcome.full), outcome.is_right(outcome.replies[index])) for outcome in group
        )
        fault = excess(kl, kl_budget, tally, alike=alike)
        if fault:
            kind = "look-alike" if alike else "ordinary"
            faults.append(f"on {len(group)} questions about {kind} text, {fault}")
    return "; ".join(faults) or None
