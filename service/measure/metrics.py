"""Scores of an answer against its labels, and confidence intervals."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

_RESAMPLES = 4000


@dataclass(frozen=True)
class Interval:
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
    answer_words = Counter(words(answer))
    label_words = Counter(words(label))
    shared = (answer_words & label_words).total()
    return 2 * shared / max(answer_words.total() + label_words.total(), 1)


def standard_error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0


def mean(values: Sequence[float], contexts: Sequence[Hashable] | None = None) -> Interval:
    """`contexts` names each value's context. Questions on one context are not independent, so it is resampled whole."""
    sums, counts = _resampled_sums([values, [1] * len(values)], contexts)
    return _estimate(float(np.mean(values)), sums / counts)


def paired_ratio(
    values: Sequence[float], baseline: Sequence[float], contexts: Sequence[Hashable] | None = None
) -> Interval | None:
    """The ratio of two means over the same questions, which are resampled together. None if the baseline is 0."""
    if not any(baseline):
        return None
    above, below = _resampled_sums([values, baseline], contexts)
    return _estimate(sum(values) / sum(baseline), above[below > 0] / below[below > 0])


def context_numbers(contexts: Sequence[Hashable] | None, count: int) -> np.ndarray:
    """One context alone shows no spread, so then each of the `count` questions stands for itself."""
    numbers = {context: number for number, context in enumerate(dict.fromkeys(contexts or ()))}
    if len(numbers) <= 1:
        return np.arange(count)
    return np.array([numbers[context] for context in contexts or ()])


def _resampled_sums(columns: Sequence[Sequence[float]], contexts: Sequence[Hashable] | None) -> list[np.ndarray]:
    """The bootstrap: each column's sum in each resample of the contexts. All columns get the same resamples."""
    numbers = context_numbers(contexts, len(columns[0]))
    count = numbers.max() + 1
    picks = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    return [np.bincount(numbers, np.asarray(column, dtype=float))[picks].sum(axis=1) for column in columns]


def _estimate(value: float, resampled: np.ndarray) -> Interval:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Interval(value, float(low), float(high))
