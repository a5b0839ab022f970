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
_FEWEST_AUDITS = 3  # for a collection to have a level of its own. So few cannot raise one by themselves.
_MOST_COLLECTIONS = 1024  # of a tenant


def cost_of(verdict: Verdict, kl_budget: float, *, alike: bool) -> float:
    if verdict.disagrees:
        return _WORST
    if alike:  # among look-alike passages KL says little, as in calibration
        return 0
    return min(_WORST, verdict.kl / max(kl_budget, 1e-9))


@dataclass
class Budget:
    level: int = 0
    audits: int = 0
    _over: float = 0
    """The cumulative sum of costs over what is allowed."""
    _within: float = 0
    """The same sum the other way, for the level below."""

    def learn(self, level: int, served_cost: float | None, cost_below: float | None) -> None:
        """The costs of an answer that was served at this level, and of the same answer at the level below."""
        self.audits += 1
        if level != self.level:
            return
        self._over = max(0, self._over + (served_cost or 0) - _ALLOWED)
        if cost_below is not None:
            self._within = max(0, self._within + _ALLOWED - cost_below)
        if self._over >= _RAISED_AT:
            self._change_level(+1)
        elif self._within >= _LOWERED_AT:
            self._change_level(-1)

    def _change_level(self, step: int) -> None:
        self.level += step
        self._over = 0
        self._within = 0


class Budgets:
    """One tenant's. A collection follows the tenant's own budget until it has had a few audits.

    Only those count for the tenant. So one bad collection slows no other, and many small ones are judged together.
    """

    def __init__(self) -> None:
        self.of_tenant = Budget()
        self.collections = LRUCache[str, Budget](_MOST_COLLECTIONS)

    def level(self, collection: str) -> int:
        budget = self.collections.get(collection)
        if budget and budget.audits >= _FEWEST_AUDITS:
            return budget.level
        return self.of_tenant.level

    def learn(self, collection: str, level: int, served_cost: float | None, cost_below: float | None) -> None:
        budget = self.collections.get(collection) or Budget(level=self.of_tenant.level)
        if budget.audits < _FEWEST_AUDITS:
            self.of_tenant.learn(level, served_cost, cost_below)
            if budget.level != self.of_tenant.level:
                budget = Budget(level=self.of_tenant.level, audits=budget.audits)
        budget.learn(level, served_cost, cost_below)
        self.collections[collection] = budget
