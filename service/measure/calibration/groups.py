"""Calibration's questions, in groups that must each meet the budget."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from service.measure.questions.question import Question
from service.measure.trials.trial import Case

SPOT_CHECKS = 8
_ENOUGH_QUESTIONS = 16
_ENOUGH_CONTEXTS = 2

log = logging.getLogger(__name__)


def stored_tokens(case: Case) -> int:
    return max(1, sum(len(span.matched) for span in case.prompt.spans))


@dataclass(frozen=True)
class Group:
    """Prompts from one source, of like length."""

    name: str
    length_class: int
    alike: bool
    """Whether their questions need passages that look alike."""
    questions: dict[Case, Question]

    @property
    def cases(self) -> list[Case]:
        return list(self.questions)

    @property
    def tokens(self) -> int:
        return statistics.median_high(map(stored_tokens, self.questions))


def make_groups(name: str, questions: Mapping[Case, Question]) -> list[Group]:
    """Splits prompts by likeness, and by the nearest power of 4 to their length.

    Too few to judge by join the nearest larger group, of their own kind if there is one.
    """
    kinds = {case: (case.prompt.needs.alike, round(math.log(stored_tokens(case), 4))) for case in questions}
    counts = Counter(kinds.values())
    enough = min(SPOT_CHECKS, max(counts.values(), default=0))
    kept = sorted(kind for kind, count in counts.items() if count >= enough)
    groups = [Group(name, length_class, alike, questions={}) for alike, length_class in kept]
    for case, (alike, length_class) in kinds.items():
        nearest = min(groups, key=lambda group: (group.alike != alike, abs(group.length_class - length_class)))
        nearest.questions[case] = questions[case]
    return groups


def ordinary(groups: Sequence[Group]) -> Sequence[Group]:
    """Those whose passages do not look alike, if there are any."""
    return [group for group in groups if not group.alike] or groups


def warn_of_few(groups: Sequence[Group]) -> None:
    for group in groups:
        contexts = len({case.prompt.context for case in group.cases})
        if len(group.cases) < _ENOUGH_QUESTIONS or contexts < _ENOUGH_CONTEXTS:
            log.warning(
                "%s has too few questions for a ratio to rely on: %s, on %s contexts of about %s tokens. "
                "Give at least %s, on %s contexts or more.",
                group.name,
                len(group.cases),
                contexts,
                group.tokens,
                _ENOUGH_QUESTIONS,
                _ENOUGH_CONTEXTS,
            )
