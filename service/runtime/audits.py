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
        entries = [entry for part in parts for entry in part.data]
        entries.sort(key=lambda entry: -entry.created)
        audits = sum(part.audits for part in parts)
        total_kl = sum(part.audits * (part.mean_kl or 0) for part in parts)
        added_ratios = [pair for part in parts for pair in part.collections.items()]
        added_ratios.sort(key=lambda pair: pair[1])  # so that a collection's highest comes last, and stays
        return cls(
            data=entries[:RECENT],
            audits=audits,
            disagreements=sum(part.disagreements for part in parts),
            mean_kl=total_kl / audits if audits else None,
            added_ratio=max(part.added_ratio for part in parts),
            collections=dict(added_ratios),
        )


@dataclass
class _Results:
    recent: deque[AuditEntry] = field(default_factory=lambda: deque(maxlen=RECENT))
    audits: int = 0
    disagreements: int = 0
    kl: float = 0

    def add(self, entry: AuditEntry) -> None:
        self.recent.appendleft(entry)
        self.audits += 1
        if entry.disagrees:
            self.disagreements += 1
        self.kl += entry.kl


@dataclass
class _Tenant:
    results: defaultdict[str, _Results] = field(default_factory=lambda: defaultdict(_Results))
    """By the bounds of the keys that may see them. Keys without bounds see all."""
    budgets: Budgets = field(default_factory=Budgets)


class Audits:
    """Use it on the event loop."""

    def __init__(self, share: float, kl_budget: Callable[[], float], metrics: Metrics) -> None:
        self._share = share
        self._kl_budget = kl_budget
        self._metrics = metrics
        self._tenants = defaultdict[str, _Tenant](_Tenant)

    def apply(self, query: Query) -> tuple[Query, AuditOrder | None]:
        """The query with what audits have added to its ratio, and an order to audit it if it is drawn.

        A request's own ratio is honoured, and so its audits steer nothing.
        """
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
        loop = asyncio.get_running_loop()
        request_id = logs.request_id.get()

        def report(audit: Audit) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(self._record, scope, collection, level, request_id, audit)

        milder = replace(settings, mode="blend", prefix_cache=False, added=ADDED[level - 1]) if level else None
        return query, AuditOrder(report, milder)

    def _record(self, scope: Scope, collection: str, level: int | None, request_id: str | None, audit: Audit) -> None:
        tenant = self._tenants[scope.tenant]
        served = audit.served
        if served:
            entry = AuditEntry(
                created=int(time.time()),
                request_id=request_id,
                collection=collection,
                prompt_tokens=audit.prompt_tokens,
                answer_tokens=audit.answer_tokens,
                alike=audit.alike,
                kl=served.kl,
                disagrees=served.disagrees,
                added_ratio=ADDED[level or 0],
            )
            for bounds in {"", scope.bounds}:
                tenant.results[bounds].add(entry)
            self._metrics.count_audit(served)
        if level is not None and (served or audit.milder):
            self._adjust_level(tenant.budgets, collection, level, audit)

    def _adjust_level(self, budgets: Budgets, collection: str, level: int, audit: Audit) -> None:
        cost = partial(cost_of, kl_budget=self._kl_budget(), alike=audit.alike)
        served_cost = cost(audit.served) if audit.served else None
        cost_below = cost(audit.milder) if audit.milder else None
        before = budgets.level(collection)
        budgets.learn(collection, level, served_cost, cost_below)
        after = budgets.level(collection)
        if after != before:
            message = "After audits, a collection has %s added to its ratios, in place of %s."
            log.warning(message, ADDED[after], ADDED[before])

    def of(self, scope: Scope) -> AuditList:
        tenant = self._tenants[scope.tenant]
        budgets, results = tenant.budgets, tenant.results[scope.bounds]
        names = list(budgets.collections)
        if scope.bounds:
            asked = {entry.collection for entry in results.recent}
            names = [name for name in names if name in asked]
        return AuditList(
            data=list(results.recent),
            audits=results.audits,
            disagreements=results.disagreements,
            mean_kl=results.kl / results.audits if results.audits else None,
            added_ratio=ADDED[budgets.of_tenant.level],
            collections={name: ADDED[budgets.level(name)] for name in names},
        )
