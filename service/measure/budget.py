"""What blending may cost in quality. `calibrate` searches within it, and `eval` says when a result is outside."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

KEPT_SHARE = 0.97  # of full prefill's right answers
_ENOUGH_RIGHT = 8


@dataclass(frozen=True)
class Tally:
    """Full prefill's right answers, and how the blend changed them."""

    full: int
    lost: int
    gained: int

    @classmethod
    def of(cls, pairs: Iterable[tuple[bool, bool]]) -> Self:
        """Each pair says whether full prefill's answer is right, and whether the blend's is."""
        found = list(pairs)
        lost = found.count((True, False))
        return cls(full=found.count((True, True)) + lost, lost=lost, gained=found.count((False, True)))

    @property
    def blend(self) -> int:
        return self.full - self.lost + self.gained


def excess(kl: float, kl_budget: float, tally: Tally, *, alike: bool) -> str | None:
    """How a result is outside the budget, if it is.

    Any rounding flips a few answers each way, so within the KL budget a loss counts only past its standard error.
    Among look-alike passages KL says little: the blend attends to the named one more sharply than full prefill does.
    There, enough right answers stand in for it.
    """
    is_close = kl <= kl_budget
    if max(tally.full, tally.blend) >= _ENOUGH_RIGHT:
        shortfall = KEPT_SHARE * tally.full - tally.blend
        tolerance = math.sqrt(tally.lost + tally.gained) if is_close else 0
        if shortfall > tolerance:
            return f"{tally.blend} right answers are under {KEPT_SHARE:.0%} of full prefill's {tally.full}"
        if alike:
            return None
    return None if is_close else f"KL {kl:.4f} is over {kl_budget:g}"
