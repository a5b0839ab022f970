"""Runs each of an evaluation's arms on a set of questions."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from blender.engine.runtime import Runtime
from blender.kvcache.segment_keys import Recipe
from blender.profile import NO_SHORTCUTS, Profile
from blender.settings import DEFAULT_SELECTOR, BlendSettings, Mode
from blender.work import finish
from service.measure.evaluation.alternatives import (
    ANOTHER_ORDER,
    FEWER_PASSAGES,
    FewerPassages,
    Ranker,
    in_another_order,
)
from service.measure.evaluation.outcome import Alternative, Outcome, Reply
from service.measure.questions.question import Question
from service.measure.settings import EvalSettings
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.trial import Case, Trial
from service.progress import progress_bar

_QUESTIONS_A_TURN = 32  # the arms take turns, so that a change in the machine's speed meets them all


@dataclass(frozen=True)
class Arm:
    method: str
    settings: BlendSettings
    runtime: Runtime


@dataclass(frozen=True)
class Asked:
    question: Question
    case: Case
    reordered: Case | None
    """None if the alternatives are not run for it."""


def prepare(laboratory: Laboratory, settings: EvalSettings, questions: Sequence[Question], label: str) -> list[Asked]:
    """Makes their prompts, and computes the references that are missing. Only labels can score an alternative."""
    prepared = []
    for question, case in zip(questions, laboratory.cases(questions), strict=True):
        reordered = None
        if settings.alternatives and question.answers:
            (reordered,) = laboratory.cases([in_another_order(question, laboratory.builder)])
        prepared.append(Asked(question, _partly_stored(case, settings.stored_share), reordered))
    laboratory.prepare([asked.case for asked in prepared], label)
    laboratory.prepare([asked.reordered for asked in prepared if asked.reordered], f"{label} in another order")
    return prepared


def _partly_stored(case: Case, share: float) -> Case:
    """The same passages are misses for all questions on a context, and in every run."""
    segments = list(dict.fromkeys(span.segment for span in case.prompt.spans))
    count = len(segments) - round(share * len(segments))
    return replace(case, unstored=tuple(random.Random(repr(segments)).sample(segments, count)))


def make_arms(laboratory: Laboratory, profile: Profile, settings: EvalSettings) -> list[Arm]:
    """Without a ratio or a selector, the one arm is what a server does by default."""
    kv_dtype = settings.study.model.kv_dtype or profile.kv_dtype
    ours = Runtime.assemble(laboratory.model, profile, laboratory.store, kv_dtype)
    arms = [Arm("auto", BlendSettings("auto", prefix_cache=settings.cached_prefix), ours)]
    if settings.selectors or settings.ratios:
        mode: Mode = "auto" if settings.cached_prefix else "blend"
        arms = [
            Arm(selector, BlendSettings(mode, ratio=ratio, selector=selector), ours)
            for selector in settings.selectors or [DEFAULT_SELECTOR]
            for ratio in settings.ratios or [None]
        ]
    if settings.qcfuse:
        remedies = {"shift": False, "correction": None}
        plain = profile.model_copy(update={"int8": False, **remedies, **NO_SHORTCUTS})
        theirs = Runtime.assemble(laboratory.model, plain, laboratory.store, kv_dtype, recipe=Recipe(""))
        arms.append(Arm("QCFuse", BlendSettings("blend", ratio=0.5, selector="digest"), theirs))
    return arms


class Runner:
    def __init__(
        self, laboratory: Laboratory, arms: Sequence[Arm], ranker: Ranker | None, settings: EvalSettings
    ) -> None:
        """Fewer passages get the first arm's time. Without a `ranker`, they are not run."""
        self._laboratory = laboratory
        self._arms = arms
        self._settings = settings
        self._fewer = FewerPassages(laboratory, arms[0].runtime, ranker, settings.answer_tokens) if ranker else None

    def run(self, questions: Sequence[Asked], label: str) -> list[Outcome]:
        full_seconds = self._time_full_prefill([asked.case for asked in questions[: self._settings.timed]])
        outcomes: dict[int, Outcome] = {}
        with_alternatives = [asked for asked in questions if asked.reordered is not None]
        total = len(questions) * len(self._arms) + len(with_alternatives)
        with progress_bar(label, total, "trials") as advance:
            for numbers in self._turns(questions):
                turn = [questions[number] for number in numbers]
                cases = [asked.case for asked in turn]
                by_arm = [
                    finish(self._laboratory.trials.get(arm.runtime, cases, arm.settings, advance=advance))
                    for arm in self._arms
                ]
                alternatives = self._alternatives(turn, by_arm[0], advance)
                for at, (number, asked) in enumerate(zip(numbers, turn, strict=True)):
                    trials = [arm_trials[at] for arm_trials in by_arm]
                    outcomes[number] = self._outcome(asked, full_seconds.get(number), trials, alternatives[at])
        return [outcomes[number] for number in sorted(outcomes)]

    def _time_full_prefill(self, cases: Sequence[Case]) -> dict[int, float]:
        """By the cases' numbers."""
        named = [((case.prompt, case.first_turn), partial(replace, case)) for case in cases]
        answers = finish(self._laboratory.trials.exact(self._arms[0].runtime, named, max_tokens=1))
        return {number: answer.seconds for number, answer in enumerate(answers)}

    def _turns(self, questions: Sequence[Asked]) -> list[Sequence[int]]:
        """The questions' numbers. With a cached prefix, a turn is a context."""
        numbers = range(len(questions))
        if not self._settings.cached_prefix:
            return [numbers[first : first + _QUESTIONS_A_TURN] for first in numbers[::_QUESTIONS_A_TURN]]
        contexts = defaultdict(list)
        for number, asked in enumerate(questions):
            contexts[asked.case.prompt.context].append(number)
        return list(contexts.values())

    def _alternatives(
        self, turn: Sequence[Asked], trials: Sequence[Trial], advance: Callable[[int], None]
    ) -> list[dict[str, Alternative]]:
        """For each question of the turn, by their methods. `trials` are the first arm's."""
        found: list[dict[str, Alternative]] = [{} for _ in turn]
        if not self._fewer:
            return found
        chosen = {at: asked.reordered for at, asked in enumerate(turn) if asked.reordered}
        answers = self._fewer.answers([(turn[at].question, turn[at].case, trials[at]) for at in chosen], advance)
        for (at, reordered), fewer in zip(chosen.items(), answers, strict=True):
            prompt = reordered.prompt
            reply = self._reply(reordered, self._laboratory.references.get(prompt).answer)
            found[at][ANOTHER_ORDER] = Alternative(
                reply, passages=len(prompt.spans), tokens=len(prompt.tokens), seconds=None
            )
            reply = self._reply(turn[at].case, fewer.answer)
            found[at][FEWER_PASSAGES] = Alternative(reply, fewer.passages, fewer.tokens, fewer.seconds)
        return found

    def _outcome(
        self, asked: Asked, full_seconds: float | None, trials: list[Trial], alternatives: dict[str, Alternative]
    ) -> Outcome:
        prompt = asked.case.prompt
        return Outcome(
            question=asked.question,
            context=hashlib.sha256(repr([span.segment for span in prompt.spans]).encode()).hexdigest()[:12],
            tokens=len(prompt.tokens),
            alike=prompt.needs.alike,
            full=self._reply(asked.case, self._laboratory.references.get(prompt).answer),
            full_seconds=full_seconds,
            trials=trials,
            replies=[self._reply(asked.case, trial.answer) for trial in trials],
            alternatives=alternatives,
        )

    def _reply(self, case: Case, tokens: list[int]) -> Reply:
        return Reply.parse(self._laboratory.model.tokenizer, case.prompt, tokens)
