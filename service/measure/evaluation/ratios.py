"""Calibration's search for the smallest ratios that meet the budget."""

import bisect
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

from blender.engine.runtime import Runtime
from blender.evaluation import metrics
from blender.evaluation.trial import Trial
from blender.settings import BlendSettings, SelectorName
from service.measure.evaluation.budget import Tally, excess
from service.measure.evaluation.groups import SPOT_CHECKS, Group, ordinary, stored_tokens
from service.measure.evaluation.laboratory import Laboratory
from service.progress import progress_bar

_RATIOS = (0.03, 0.04, 0.05, 0.06, 0.07, 0.08, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
_ALIKE_RATIOS = (0, 0.2, 0.3, 0.5, 1)
_FIRST_GUESS = 0.06

log = logging.getLogger(__name__)


def first_that(meets: Callable[[float], bool], ratios: Sequence[float], guess: int) -> int:
    """The index of the first ratio that meets the test. All later ones are taken to, and the last one always.

    It steps outwards from the guess, since a bisection of the whole range would try high ratios, which are slow.
    """
    low, high, at, step = 0, len(ratios) - 1, min(guess, len(ratios) - 2), 1
    while low < high:
        at = at if low <= at < high else (low + high) // 2
        if meets(ratios[at]):
            high, at = at, at - step
        else:
            low, at = at + 1, at + step
        step *= 2
    return low


class RatioSearch:
    """It leaves what it finds in the runtime's profile."""

    def __init__(self, laboratory: Laboratory, runtime: Runtime, groups: Sequence[Group], budget: float) -> None:
        self._laboratory, self._runtime, self._groups, self._budget = laboratory, runtime, groups, budget

    def find_ratios(self, selector: SelectorName) -> None:
        """The longest prompts go first, and their ratio is the first guess at the next ones'."""
        curve, groups, before = dict[int, float](), ordinary(self._groups), self._runtime.planner.profile
        for length_class in sorted({group.length_class for group in groups}, reverse=True):
            own, index = [group for group in groups if group.length_class == length_class], 0
            length = statistics.median_high(stored_tokens(case) for group in own for case in group.cases)
            guess = before.ratio(selector, length) if before.ratios else _FIRST_GUESS
            guess = curve[min(curve)] * math.sqrt(min(curve) / length) if curve else guess
            for number, group in enumerate(own):
                start = index if number else bisect.bisect_left(_RATIOS, min(guess, 1))
                index += first_that(partial(self._meets_at, group, selector), _RATIOS[index:], start - index)
            curve[length] = float(_RATIOS[index])
        self._set_curve(selector, dict(sorted(curve.items())))

    def find_alike_ratio(self) -> None:
        """Comes after the ratios. If no blend keeps the answers on look-alike passages, it ends at 1: exact prefill."""
        planner, groups = self._runtime.planner, [group for group in self._groups if group.alike]
        for ratio in _ALIKE_RATIOS:
            planner.profile = planner.profile.model_copy(update={"alike_ratio": float(ratio)})
            if ratio == 1 or all(self._meets(group, "passages", f"alike ratio {ratio}") for group in groups):
                return

    def _set_curve(self, selector: SelectorName, curve: dict[int, float]) -> None:
        profile = self._runtime.planner.profile
        self._runtime.planner.profile = profile.model_copy(update={"ratios": profile.ratios | {selector: curve}})

    def _meets_at(self, group: Group, selector: SelectorName, ratio: float) -> bool:
        self._set_curve(selector, {1: ratio})
        return self._meets(group, selector, f"{selector} at {ratio}")

    def _meets(self, group: Group, selector: SelectorName, setting: str) -> bool:
        """KL counts with its standard error."""
        label = f"{group.name}: {setting}"
        trials = self._trials(group, selector, label)
        tally = Tally.of(
            (question.is_met_by(self._laboratory.full_answer(case)), question.is_met_by(trial.answer))
            for (case, question), trial in zip(group.questions.items(), trials, strict=False)
        )
        kls = [trial.kl for trial in trials]
        kl, error = statistics.fmean(kls), metrics.standard_error(kls)
        figures = f"KL {kl:.4f}, standard error {error:.4f}, {tally.blend} right answers to full prefill's {tally.full}"
        log.info("%s: %s, %s questions", label, figures, len(trials))
        return not excess(kl + error, self._budget, tally, alike=group.alike)

    def _trials(self, group: Group, selector: SelectorName, label: str) -> list[Trial]:
        """It stops once KL alone has decided against the setting."""
        cases, settings, trials = group.cases, BlendSettings("blend", None, selector), list[Trial]()
        labelled = any(question.answers for question in group.questions.values())
        with progress_bar(label, len(cases), "questions") as advance:
            for first in range(0, len(cases), SPOT_CHECKS):
                some = cases[first : first + SPOT_CHECKS]
                trials += self._laboratory.trials.get(
                    self._runtime, some, settings, with_answer=labelled, advance=advance
                )
                if not (group.alike and labelled) and sum(trial.kl for trial in trials) > self._budget * len(cases):
                    break
        return trials
