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
    """A tenant's, since the server started."""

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
class _Tenant:
    recent: deque[AuditEntry] = field(default_factory=lambda: deque(maxlen=RECENT))
    audits: int = 0
    disagreements: int = 0
    kl: float = 0
    budgets: Budgets = field(default_factory=Budgets)


class Audits:
    """Use it on the event loop."""

    def __init__(self, share: float, kl_budget: Callable[[], float], metrics: Metrics) -> None:
        self._share, self._kl_budget, self._metrics = share, kl_budget, metrics
        self._tenants = defaultdict[str, _Tenant](_Tenant)

    def apply(self, query: Query) -> tuple[Query, AuditOrder | None]:
        """A request's own ratio is honoured, and so its audits steer nothing."""
        tenant, settings = self._tenants[query.prompts[0].scope.tenant], query.blend
        level = tenant.budgets.level(query.collection) if settings.leaves_ratio_open else None
        if level:
            query = replace(query, blend=replace(settings, added=ADDED[level]))
            self._metrics.count_raised()
        if random.random() >= self._share:
            return query, None
        loop, record = asyncio.get_running_loop(), partial(self._record, tenant, query.collection, level)
        request_id = logs.request_id.get()

        def report(audit: Audit) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(record, request_id, audit)

        milder = replace(settings, mode="blend", prefix_cache=False, added=ADDED[level - 1]) if level else None
        return query, AuditOrder(report, milder)

    def _record(
        self, tenant: _Tenant, collection: str, level: int | None, request_id: str | None, audit: Audit
    ) -> None:
        if served := audit.served:
            sizes = (audit.prompt_tokens, audit.answer_tokens, audit.alike)
            figures = (served.kl, served.disagrees, ADDED[level or 0])
            tenant.recent.appendleft(AuditEntry(int(time.time()), request_id, collection, *sizes, *figures))
            tenant.audits += 1
            tenant.disagreements += served.disagrees
            tenant.kl += served.kl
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

    def of(self, name: str) -> AuditList:
        tenant = self._tenants[name]
        budgets, mean_kl = tenant.budgets, tenant.kl / tenant.audits if tenant.audits else None
        collections = {collection: ADDED[budgets.level(collection)] for collection in list(budgets.collections)}
        totals = (tenant.audits, tenant.disagreements, mean_kl)
        return AuditList(list(tenant.recent), *totals, ADDED[budgets.own.level], collections)
