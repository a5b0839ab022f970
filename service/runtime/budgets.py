"""How much is added to a tenant's and a collection's ratios, as their audits go."""

from dataclasses import dataclass

from cachetools import LRUCache

from blender.method.verdict import Verdict

ADDED = (0, 0.1, 0.3, 1)
"""To the ratio, at each level. The last is exact prefill."""

# An audit costs its KL as a multiple of the profile's budget, up to _WORST, which a disagreement costs too. What the
# costs are over _ALLOWED is summed, and the sum never falls below zero: Page's cumulative sum.
_WORST = 6.0
_ALLOWED = 1.5
_RAISED_AT = 14.0
_LOWERED_AT = 20.0
_YOUNG = 3  # audits. So few cannot raise a level by themselves.
_MOST_COLLECTIONS = 1024  # of a tenant


def cost_of(verdict: Verdict, kl_budget: float, *, alike: bool) -> float:
    """Among look-alike passages KL says little, as in calibration."""
    return _WORST if verdict.disagrees else 0 if alike else min(_WORST, verdict.kl / max(kl_budget, 1e-9))


@dataclass
class Budget:
    level: int = 0
    audits: int = 0
    _over: float = 0
    _within: float = 0
    """The same sum the other way, for the level below."""

    def learn(self, level: int, served: float | None, milder: float | None) -> None:
        """The costs of an answer that was served at this level, and of the same answer at the level below."""
        self.audits += 1
        if level != self.level:
            return
        self._over = max(0, self._over + (served or 0) - _ALLOWED)
        self._within = self._within if milder is None else max(0, self._within + _ALLOWED - milder)
        if step := 1 if self._over >= _RAISED_AT else -(self._within >= _LOWERED_AT):
            self.level, self._over, self._within = level + step, 0, 0


class Budgets:
    """One tenant's. A collection follows the tenant's own budget until it has had a few audits.

    Only those count for the tenant. So one bad collection slows no other, and many small ones are judged together.
    """

    def __init__(self) -> None:
        self.own = Budget()
        self.collections = LRUCache[str, Budget](_MOST_COLLECTIONS)

    def level(self, collection: str) -> int:
        budget = self.collections.get(collection)
        return (budget if budget and budget.audits >= _YOUNG else self.own).level

    def learn(self, collection: str, level: int, served: float | None, milder: float | None) -> None:
        budget = self.collections[collection] = self.collections.get(collection) or Budget(self.own.level)
        if budget.audits < _YOUNG:
            self.own.learn(level, served, milder)
            if budget.level != self.own.level:
                budget = self.collections[collection] = Budget(self.own.level, budget.audits)
        budget.learn(level, served, milder)
