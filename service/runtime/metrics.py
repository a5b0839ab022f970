"""Prometheus metrics. One that means the same as a metric of vLLM's has its name, with `kvblend:` for `vllm:`."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from blender.method.verdict import Verdict
from service.answers.answering import Ending
from service.engine import EngineClient
from service.ingestion.demand import Demand
from service.ingestion.jobs import JobRunner
from service.ingestion.learning.learner import Learner
from service.ingestion.learning.prefix_saver import PrefixSaver
from service.ingestion.vectorizer import Vectorizer
from storage.catalog.catalog import Catalog
from storage.catalog.upkeep import catalog_bytes
from storage.errors import StoreError

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640)
_KLS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28)
_COUNTS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Those that did not go through the model.",
    "generation_tokens": "Generated tokens.",
    "audits": "Blended answers that were checked against exact prefill.",
    "audit_disagreements": "Those with a token that exact prefill clearly disagrees with.",
    "audit_raised_requests": "Requests that had more recomputed, because audits were over budget.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache.",
    "looked_up_tokens": "Tokens in prompts' segments: reused, recomputed or missed.",
    "reused_tokens": "Segments' tokens whose stored KV was used.",
    "recomputed_tokens": "Segments' tokens that were recomputed by choice.",
    "missed_tokens": "Segments' tokens that had no stored KV.",
}
_TIMES = {
    "request_queue_time": "Waiting for the engine.",
    "time_to_first_token": "From a request's arrival to its first token.",
    "e2e_request_latency": "From a request's arrival to its last token.",
    "request_prefill_time": "Loading, probing and blending, or exact prefill.",
    "request_decode_time": "From the first token to the last.",
    "request_load_time": "Waiting for the disk.",
    "request_probe_time": "Scoring the stored tokens.",
    "request_blend_time": "Computing the chosen tokens, or exact prefill.",
}


Figure = tuple[Any, str, str, float]
"""A metric's kind, name, description and value."""


@dataclass(frozen=True)
class StoreGauges:
    catalog: Catalog
    jobs: JobRunner
    vectorizer: Vectorizer

    def figures(self) -> Iterator[Figure]:
        """Those that need the catalog are left out while it is down."""
        disk = self.catalog.disk
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield counter, "store_evictions", "Segment files evicted for room.", disk.evictions
        yield counter, "job_documents_failed", "Documents of jobs that failed here.", self.jobs.failed_documents
        with suppress(StoreError):
            yield gauge, "store_kv_bytes", "Segment files on this disk.", disk.used_bytes()
            cap = disk.cap()
            if cap is not None:
                yield gauge, "store_max_bytes", "The cap on them.", cap
            yield gauge, "store_catalog_bytes", "The catalog's files on this disk.", catalog_bytes(self.catalog)
            yield gauge, "store_disk_free_bytes", "Free on the store's disk.", disk.headroom.free
            jobs = self.catalog.jobs.count()
            yield gauge, "jobs_unfinished", "Jobs that are queued or running.", jobs["queued"] + jobs["running"]
            yield gauge, "jobs_failed", "Failed jobs that are still listed.", jobs["failed"]
            yield gauge, "embedding_backlog", "Passages that wait for their vectors.", self.vectorizer.count_backlog()


class Metrics:
    def __init__(
        self,
        model: str,
        engine: EngineClient,
        admitted: Callable[[], int],
        learner: Learner,
        saver: PrefixSaver,
        demand: Demand,
        store: StoreGauges,
    ) -> None:
        self._model = model
        self._engine = engine
        self._admitted = admitted
        self._learner = learner
        self._saver = saver
        self._demand = demand
        self._store = store
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._requests = self._counter("http_requests", "Answered requests.", "route", "status")
        self._successes = self._counter("request_success", "Finished choices.", "finished_reason")
        self._prefills = self._counter("prefills", "Prompts, by what was done.", "mode")
        self._segments = self._counter("segments", "Segments in prompts, by where their KV was.", "source")
        self._counts = {name: self._counter(name, about)() for name, about in _COUNTS.items()}
        self._times = {name: self._histogram(f"{name}_seconds", about, _SECONDS) for name, about in _TIMES.items()}
        audit_kl = self._histogram("audit_kl", "An audited answer's mean KL from exact prefill.", _KLS)
        self._audit_kl = audit_kl.labels(model)
        about = "Prompts to learn from, and wanted passages to compute."
        self._backlog = Gauge("kvblend:learning_backlog", about, ["model_name"], registry=self._registry).labels(model)

    def _histogram(self, name: str, about: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"kvblend:{name}", about, ["model_name"], registry=self._registry, buckets=buckets)

    def _counter(self, name: str, about: str, *labels: str) -> Callable[..., Counter]:
        """Returns a function from the values of `labels` to their counter."""
        counter = Counter(f"kvblend:{name}", about, ["model_name", *labels], registry=self._registry)
        return lambda *values: counter.labels(self._model, *values)

    def collect(self) -> Iterator[Metric]:
        running = self._engine.thread.running if self._engine.loaded else 0
        figures: list[Figure] = [
            (GaugeMetricFamily, "num_requests_running", "Requests on the engine.", running),
            (GaugeMetricFamily, "num_requests_waiting", "Other admitted requests.", self._admitted() - running),
            (CounterMetricFamily, "learned_tokens", "Tokens precomputed from traffic.", self._learner.tokens),
        ]
        if self._engine.loaded:
            pool = self._engine.thread.pool_usage()
            active = pool.held_by_requests
            drafted, accepted = self._engine.thread.speculation
            figures += [
                (GaugeMetricFamily, "kv_blocks", "The pool's blocks.", pool.blocks),
                (GaugeMetricFamily, "kv_blocks_free", "Those that neither a request nor a prefix holds.", pool.free),
                (GaugeMetricFamily, "kv_cache_usage_perc", "The share that requests hold.", active / pool.blocks),
                (CounterMetricFamily, "num_preemptions", "Answers that gave up their blocks.", pool.preemptions),
                (CounterMetricFamily, "spec_decode_num_draft_tokens", "Tokens that prompt lookup drafted.", drafted),
                (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Those that were right.", accepted),
            ]
        for family, name, about, value in (*figures, *self._store.figures()):
            metric = family(f"kvblend:{name}", about, labels=["model_name"])
            metric.add_metric([self._model], max(0, value))
            yield metric

    async def families(self) -> list[Metric]:
        """The backlog is read on the event loop. Another thread could miss work that has just left its queue."""
        self._backlog.set(self._learner.backlog + self._saver.backlog + self._demand.backlog)
        return await asyncio.to_thread(lambda: list(self._registry.collect()))

    def count_request(self, route: str, status: int) -> None:
        self._requests(route, str(status)).inc()

    def count_audit(self, verdict: Verdict) -> None:
        self._counts["audits"].inc()
        if verdict.disagrees:
            self._counts["audit_disagreements"].inc()
        self._audit_kl.observe(verdict.kl)

    def count_raised(self) -> None:
        self._counts["audit_raised_requests"].inc()

    def count_answer(self, prompt_tokens: Sequence[int], ending: Ending) -> None:
        seconds = [
            ("request_queue_time", ending.queue_seconds),
            ("time_to_first_token", ending.first_token_seconds),
            ("e2e_request_latency", ending.seconds),
            ("request_decode_time", ending.seconds - ending.first_token_seconds),
        ]
        counts = [("generation_tokens", ending.tokens)]
        for tokens, report in zip(prompt_tokens, ending.reports, strict=True):
            phases = vars(report.timings)
            seconds += [(f"request_{phase}_time", value) for phase, value in phases.items()]
            seconds.append(("request_prefill_time", sum(phases.values())))
            counts += [
                ("prompt_tokens", tokens),
                ("cached_tokens", report.cached_tokens),
                ("prefix_cache_queries", tokens),
                ("prefix_cache_hits", report.prefix_tokens),
                ("looked_up_tokens", report.context_tokens),
                ("reused_tokens", report.reused_tokens),
                ("recomputed_tokens", report.recomputed_tokens),
                ("missed_tokens", report.missed_tokens),
            ]
            self._prefills(report.mode).inc()
            for span in report.spans:
                self._segments(span.source).inc()
        for name, value in seconds:
            self._times[name].labels(self._model).observe(value)
        for name, count in counts:
            self._counts[name].inc(count)
        for finish in ending.finishes:
            self._successes(finish).inc()


def merge(replicas: Mapping[str, Sequence[Metric]]) -> list[Metric]:
    """Each sample gets its replica's name as a label."""
    merged: dict[str, Metric] = {}
    for replica, families in replicas.items():
        for family in families:
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [one._replace(labels={**one.labels, "replica": replica}) for one in family.samples]
    return list(merged.values())


def exposition(families: Sequence[Metric]) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: families))
