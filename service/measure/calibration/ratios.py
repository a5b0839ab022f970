"""Calibration's search for the smallest ratios that meet the budget."""

import bisect
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

from blender.engine.runtime import Runtime
from blender.profile import CAUTIOUS_RATIO, LONG_CONTEXT
from blender.settings import BlendSettings, SelectorName
from blender.work import Work
from service.measure import metrics
from service.measure.budget import Tally, excess
from service.measure.calibration.effort import Effort
from service.measure.calibration.groups import Group, ordinary, stored_tokens
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.trial import Trial

_FOR_LONG_CONTEXTS = (0.004, 0.0075, 0.01, 0.015, 0.02)
_USUAL = (0.03, 0.04, 0.05, 0.06, 0.07, 0.08, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
_RATIOS = (*_FOR_LONG_CONTEXTS, *_USUAL)
_ALIKE_RATIOS = (0, 0.2, 0.3, 0.5, 1)
_FIRST_GUESS = 0.06
_FALL = 1.5  # to halve KL, the ratio has to grow by about 2 to this power
_FURTHEST_STEP = 4
_NEAR = 1.25  # a quick search does not try a ratio that is within this factor of one that it has tried
_AT_ONCE = 4
_MOST_BUDGETS = 5  # what a question counts for at most, if its answer is unchanged

log = logging.getLogger(__name__)


def _at_length(ratio: float, tokens: int) -> float:
    """The ratio that gives a long context about as many tokens as this one gives a usual context."""
    scaled = ratio * min(1, LONG_CONTEXT / tokens)
    return min(_RATIOS, key=lambda candidate: abs(math.log(candidate / scaled)))


def first_guess(tokens: int) -> float:
    return _at_length(_FIRST_GUESS, tokens)


def flat_curve(ratio: float) -> dict[int, float]:
    """For a profile that is to give this ratio at every length."""
    return {1: ratio, 2**30: ratio}


def counted_kl(trial: Trial, budget: float) -> float:
    """A model that is very sure of itself can show a large KL and still choose every token alike.

    One such question must not decide the ratio for all. A changed answer counts in full.
    """
    if trial.agreement == 1:
        return min(trial.kl, _MOST_BUDGETS * budget)
    return trial.kl


def smallest_ratio(measure: Callable[[float], Work[float]], least: float, guess: float, near: float = 1) -> Work[float]:
    """The smallest from `least` on that meets the budget. All higher ones are taken to, and 1 always.

    `measure` gives a ratio's result as a share of the budget, from which the next to try is predicted. A bisection
    would try high ratios, which are slow. It leaves out those within a factor `near` of one that was tried.
    """
    found = 1.0
    left = [ratio for ratio in _RATIOS[:-1] if ratio >= least]
    while left:
        ratio = left[min(bisect.bisect_left(left, guess), len(left) - 1)]
        share = yield from measure(ratio)
        guess = ratio * min(max(share, 0) ** _FALL, _FURTHEST_STEP)
        if share <= 1:
            found = ratio
            may_go_lower = near == 1 or guess * near < ratio
            if not may_go_lower:
                break
            left = [candidate for candidate in left if candidate * near < ratio]
        else:
            left = [candidate for candidate in left if candidate > ratio * near]
    return found


class RatioSearch:
    """It leaves what it finds in the runtime's profile."""

    def __init__(
        self, laboratory: Laboratory, runtime: Runtime, groups: Sequence[Group], budget: float, effort: Effort
    ) -> None:
        self._laboratory = laboratory
        self._runtime = runtime
        self._groups = groups
        self._budget = budget
        self._is_thorough = effort.is_thorough
        self._near = 1 if effort.is_thorough else _NEAR

    def find_ratios(self, selector: SelectorName) -> Work[None]:
        """The longest prompts go first, and their ratio gives the first guess at the next ones'.

        A quick search has too few questions to go below the usual ratio, or for shorter prompts below that guess.
        """
        curve: dict[int, float] = {}
        groups = ordinary(self._groups)
        before = self._runtime.planner.profile
        for length_class in sorted({group.length_class for group in groups}, reverse=True):
            of_length = [group for group in groups if group.length_class == length_class]
            length = statistics.median_high(stored_tokens(case) for group in of_length for case in group.cases)
            if curve:
                shortest = min(curve)
                guess = min(curve[shortest] * math.sqrt(shortest / length), CAUTIOUS_RATIO)
            elif before.has_measured(selector):
                guess = before.ratio(selector, length)
            else:
                guess = first_guess(length)
            if self._is_thorough:
                ratio = _at_length(_USUAL[0], length)
            elif curve:
                ratio = max(guess, *curve.values())
            else:
                ratio = first_guess(length)
            for group in of_length:
                measure = partial(self._measure_at, group, selector)
                ratio = yield from smallest_ratio(measure, least=ratio, guess=guess, near=self._near)
                guess = ratio
            curve[length] = ratio
        self._set_curve(selector, dict(sorted(curve.items())))

    def find_alike_ratio(self) -> Work[None]:
        """Comes after the ratios. If no blend keeps the answers on look-alike passages, it ends at 1: exact prefill."""
        planner = self._runtime.planner
        left = [group for group in self._groups if group.alike]
        for ratio in _ALIKE_RATIOS:
            planner.profile = planner.profile.model_copy(update={"alike_ratio": float(ratio)})
            while left and ratio < 1:
                share = yield from self._measure(left[0], "passages", f"alike ratio {ratio}")
                is_met = share <= 1
                if not is_met:
                    break
                left.pop(0)
            if not left:
                return

    def _set_curve(self, selector: SelectorName, curve: dict[int, float]) -> None:
        profile = self._runtime.planner.profile
        self._runtime.planner.profile = profile.model_copy(update={"ratios": profile.ratios | {selector: curve}})

    def _measure_at(self, group: Group, selector: SelectorName, ratio: float) -> Work[float]:
        self._set_curve(selector, flat_curve(ratio))
        return self._measure(group, selector, f"{selector} at {ratio}")

    def _measure(self, group: Group, selector: SelectorName, setting: str) -> Work[float]:
        """As a share of the budget. KL counts with its standard error."""
        has_labels = any(question.answers for question in group.questions.values())
        is_labelled = has_labels and (self._is_thorough or group.alike)
        trials = yield from self._trials(group, selector, labelled=is_labelled)
        kls = [counted_kl(trial, self._budget) for trial in trials]
        kl = statistics.fmean(kls)
        error = metrics.standard_error(kls)
        figures = f"KL {kl:.4f}, standard error {error:.4f}"
        tally = Tally(full=0, lost=0, gained=0)
        if is_labelled:
            tally = self._tally(group, trials)
            figures += f", {tally.blend} right answers to full prefill's {tally.full}"
        log.info("%s: %s: %s, %s questions", group.name, setting, figures, len(trials))
        share = (kl + error) / max(self._budget, 1e-9)
        if excess(kl + error, self._budget, tally, alike=group.alike):
            return max(share, _NEAR)
        return min(share, 1)

    def _tally(self, group: Group, trials: Sequence[Trial]) -> Tally:
        """The trials may be of only the group's first questions."""
        decode = self._runtime.model.tokenizer.decode
        return Tally.of(
            (question.is_met_by(self._laboratory.full_answer(case)), question.is_met_by(decode(trial.answer)))
            for (case, question), trial in zip(group.questions.items(), trials, strict=False)
        )

    def _trials(self, group: Group, selector: SelectorName, *, labelled: bool) -> Work[list[Trial]]:
        """It stops once KL alone has decided against the setting."""
        cases = group.cases
        settings = BlendSettings("blend", selector=selector)
        trials: list[Trial] = []
        for first in range(0, len(cases), _AT_ONCE):
            batch = cases[first : first + _AT_ONCE]
            trials += yield from self._laboratory.trials.get(self._runtime, batch, settings, with_answer=labelled)
            kls = [counted_kl(trial, self._budget) for trial in trials]
            is_clearly_over = statistics.fmean(kls) - metrics.standard_error(kls) > self._budget
            if not (group.alike and labelled) and (is_clearly_over or sum(kls) > self._budget * len(cases)):
                break
        return trials
