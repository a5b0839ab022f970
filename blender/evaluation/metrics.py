"""Scores of an answer against its labels, and confidence intervals."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_RESAMPLES = 4000


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def words(text: str) -> list[str]:
    """Without case, punctuation or English articles. Each CJK character counts as a word."""
    bare = "".join(c for c in text.casefold() if not unicodedata.category(c).startswith("P"))
    spaced = re.sub(r"[\u3040-\u30ff\u3400-\u9fff]", r" \g<0> ", bare).split()
    return [word for word in spaced if word not in ("a", "an", "the")] or spaced


def contains(answer: str, label: str) -> bool:
    """Whether the label's words stand in the answer, whole and in order."""
    return f" {' '.join(words(label))} " in f" {' '.join(words(answer))} "


def f1(answer: str, label: str) -> float:
    given, wanted = Counter(words(answer)), Counter(words(label))
    return 2 * (given & wanted).total() / max(given.total() + wanted.total(), 1)


def mean(values: Sequence[float]) -> Estimate:
    return _estimate(float(np.mean(values)), _resampled_means(values))


def paired_ratio(values: Sequence[float], baseline: Sequence[float]) -> Estimate | None:
    """The ratio of two means over the same questions, which are resampled together. None if the baseline is 0."""
    if not any(baseline):
        return None
    above, below = _resampled_means(values), _resampled_means(baseline)
    return _estimate(sum(values) / sum(baseline), above[below > 0] / below[below > 0])


def _resampled_means(values: Sequence[float]) -> np.ndarray:
    """The seed is fixed, so lists of one length are resampled alike."""
    picks = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    means: np.ndarray = np.asarray(values, dtype=float)[picks].mean(axis=1)
    return means


def _estimate(value: float, resampled: np.ndarray) -> Estimate:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Estimate(value, float(low), float(high))
