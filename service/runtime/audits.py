"""Chooses the answers to audit, keeps the results, and applies what they show. It holds no text."""

import asyncio
import logging
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from blender.engine.auditor import Audit, AuditOrder
from service.answers.answering import Query
from service.runtime import logs
from service.runtime.budgets import ADDED, Budgets, cost_of
from service.runtime.metrics import Metrics
from storage.keys import Scope
from storage.search.bounds import parse_bounds

RECENT = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditEntry:
    created: int
    request_id: str | None
    collection: str
    prompt_tokens: int
    answer_tokens: int
    alike: bool
    kl: float
    disagrees: bool
    added_ratio: float


@dataclass(frozen=True)
class AuditList:
    """A tenant's, or a bound key's, since the server started."""

    data: list[AuditEntry]
    audits: int
    disagreements: int
    mean_kl: float | None
    added_ratio: float
    collections: dict[str, float]
    """Each one's added ratio."""

    @classmethod
    def merged(cls, parts: list[Self]) -> Self:
        """Of several replicas. Each has its own added ratios, and the highest are given."""
        data = sorted((entry for part in parts for entry in part.data), key=lambda entry: -entry.created)[:RECENT]
        audits, kl = sum(part.audits for part in parts), sum(part.audits * (part.mean_kl or 0) for part in parts)
        collections = dict(sorted((pair for part in parts for pair in part.collections.items()), key=lambda p: p[1]))
        disagreements, added = sum(part.disagreements for part in parts), max(part.added_ratio for part in parts)
        return cls(data, audits, disagreements, kl / audits if audits else None, added, collections)


@dataclass
class _Results:
    recent: deque[AuditEntry] = field(default_factory=lambda: deque(maxlen=RECENT))
    audits: int = 0
    disagreements: int = 0
    kl: float = 0

    def add(self, entry: AuditEntry) -> None:
        self.recent.appendleft(entry)
        self.audits += 1
        self.disagreements += entry.disagrees
        self.kl += entry.kl


@dataclass
class _Tenant:
    results: defaultdict[str, _Results] = field(default_factory=lambda: defaultdict(_Results))
    """By the bounds of the keys that may see them. Keys without bounds see all."""
    budgets: Budgets = field(default_factory=Budgets)


class Audits:
    """Use it on the event loop."""

    def __init__(self, share: float, kl_budget: Callable[[], float], metrics: Metrics) -> None:
        self._share, self._kl_budget, self._metrics = share, kl_budget, metrics
        self._tenants = defaultdict[str, _Tenant](_Tenant)

    def apply(self, query: Query) -> tuple[Query, AuditOrder | None]:
        """A request's own ratio is honoured, and so its audits steer nothing."""
        scope, settings = query.prompts[0].scope, query.blend
        tenant = self._tenants[scope.tenant]
        # A key must neither see nor move the ratio of a collection outside its bounds.
        collection = query.collection if parse_bounds(scope.bounds).covers(query.collection) else ""
        level = tenant.budgets.level(collection) if settings.leaves_ratio_open else None
        if level:
            query = replace(query, blend=replace(settings, added=ADDED[level]))
            self._metrics.count_raised()
        if random.random() >= self._share:
            return query, None
        loop, record = asyncio.get_running_loop(), partial(self._record, scope, collection, level)
        request_id = logs.request_id.get()

        def report(audit: Audit) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(record, request_id, audit)

        milder = replace(settings, mode="blend", prefix_cache=False, added=ADDED[level - 1]) if level else None
        return query, AuditOrder(report, milder)

    def _record(self, scope: Scope, collection: str, level: int | None, request_id: str | None, audit: Audit) -> None:
        tenant = self._tenants[scope.tenant]
        if served := audit.served:
            sizes = (audit.prompt_tokens, audit.answer_tokens, audit.alike)
            figures = (served.kl, served.disagrees, ADDED[level or 0])
            entry = AuditEntry(int(time.time()), request_id, collection, *sizes, *figures)
            for bounds in {"", scope.bounds}:
                tenant.results[bounds].add(entry)
            self._metrics.count_audit(served)
        if level is not None and (served or audit.milder):
            cost = partial(cost_of, kl_budget=self._kl_budget(), alike=audit.alike)
            costs = (cost(one) if one else None for one in (served, audit.milder))
            before = tenant.budgets.level(collection)
            tenant.budgets.learn(collection, level, *costs)
            if (after := tenant.budgets.level(collection)) != before:
                log.warning(
                    "After audits, a collection has %s added to its ratios, in place of %s.",
                    ADDED[after],
                    ADDED[before],
                )

    def of(self, scope: Scope) -> AuditList:
        tenant = self._tenants[scope.tenant]
        budgets, results = tenant.budgets, tenant.results[scope.bounds]
        names = list(budgets.collections)
        if scope.bounds:
            asked = {entry.collection for entry in results.recent}
            names = [name for name in names if name in asked]
        collections = {name: ADDED[budgets.level(name)] for name in names}
        mean_kl = results.kl / results.audits if results.audits else None
        totals = (results.audits, results.disagreements, mean_kl)
        return AuditList(list(results.recent), *totals, ADDED[budgets.own.level], collections)
