"""Runs a prompt's plan to its first token, by blending stored segments or by exact prefill."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from blender.kvcache.block_table import BlockTable
from blender.kvcache.loader import Loader
from blender.kvcache.moving import Move, no_positions
from blender.kvcache.prefix_cache import PrefixCache, Provenance
from blender.kvcache.stored_form import StoredForm
from blender.method.blend import blend
from blender.method.context import Context
from blender.method.planner import Plan, Planner, stored_positions
from blender.method.report import Report, Timings, report_spans
from blender.method.selectors import Selector, choose_tokens, edge_positions
from blender.prompt import LEAD_TOKENS, Lookup, Needs, Prompt
from blender.runner import Runner, extend
from blender.settings import PROBES, BlendPlan, BlendSettings
from blender.work import Stopwatch, Work
from storage.errors import DamagedSegmentError
from storage.kv.segment_store import SegmentStore


@dataclass(frozen=True)
class Prefill:
    cache: BlockTable
    """The caller releases it."""
    logits: Tensor
    """[1, vocabulary], for the answer's first token."""
    report: Report
    provenance: Provenance
    blended_prefix: int
    """How many tokens came from the prefix cache, if those had been blended."""


class Prefiller:
    """Use it from one thread. Several of its prefills may be under way."""

    def __init__(
        self, planner: Planner, loader: Loader, store: SegmentStore, prefixes: PrefixCache, form: StoredForm
    ) -> None:
        self._form = form
        self._planner, self._loader, self._store, self._prefixes = planner, loader, store, prefixes
        self.runner = Runner(planner.rates.shared_rows)

    def prefill(
        self, prompt: Prompt, settings: BlendSettings, *, again: Provenance | None = None, room: int = 0
    ) -> Work[Prefill]:
        """Plans the prompt, and runs the plan. `again` is of an earlier prefill to do alike.

        If the pool cannot hold the prompt and `room` more tokens, it raises PoolFullError before any work is done.
        A segment that proves damaged is discarded, and the prefill starts again with it as a miss.
        """
        yield from self._loader.catch_up()
        damaged = set[str]()
        while True:
            plan = self._planner.plan(prompt, settings, again, damaged)
            try:
                return (yield from self._run(plan, room))
            except DamagedSegmentError as error:
                self._store.discard(error)
                damaged.add(error.key)

    def load_ahead(self, plan: Plan, begun: Iterable[Prompt]) -> None:
        """Starts to read the segments of the prompt that comes next, once those begun have taken theirs."""
        if not self._loader.is_ahead_for(plan.whole) and not any(map(self._loader.holds_for, begun)):
            self._loader.drop_ahead()
            selector = self._planner.selector(plan.blend.selector, plan.whole) if plan.blend and plan.reused else None
            lookups, first = (plan.lookups, selector.first_parts()) if selector else ([], [])
            self._loader.load_ahead(plan.whole, lookups, first)

    def drop_ahead(self) -> None:
        self._loader.drop_ahead()

    def _run(self, plan: Plan, room: int) -> Work[Prefill]:
        cache = self._prefixes.take(plan.known)
        try:
            cache.reserve(plan.known.tokens, len(plan.whole.tokens) + max(room, LEAD_TOKENS))
            cache.states.want([*plan.snapshots, len(plan.whole.tokens)])
            if plan.history:  # that may have evicted some of it
                plan = replace(plan, history=plan.history.where(cache.pool.in_cache[plan.history.blocks].all(0)))
            if plan.slow_disk:
                if reserving := self._loader.reserve(plan.lookups):
                    yield reserving
                self._loader.warm_up([lookup for lookup in plan.lookups if lookup.source == "disk"])
            return (yield from self._blended(plan, plan.blending, cache) if plan.blending else self._exact(plan, cache))
        except BaseException:
            cache.release()
            raise

    def _blended(self, plan: Plan, how: BlendPlan, cache: BlockTable) -> Work[Prefill]:
        prompt, earlier, started = plan.prompt, plan.known.provenance, time.perf_counter()
        lookups, history = (plan.lookups, plan.history) if plan.reused else ([], Move())
        if history:
            history.copy_to(cache)
        if reserving := self._loader.reserve(lookups):
            yield reserving
        # The digest probe saves reading, and the others score stored KV. Without any, there is only the cache to see.
        name = how.selector if any(lookup.stored for lookup in lookups) else "full-view"
        selector, probing, computing = self._planner.selector(name, plan.whole), Stopwatch(), Stopwatch()
        profile = self._planner.profile
        edges = edge_positions(lookups, profile.edges) if how.ratio else []
        count = (plan.reusable - plan.reused if plan.reused else 0) + (plan.top_up.tokens if plan.top_up else 0)
        needs = prompt.needs if how.by_passage else Needs()
        in_cache = np.union1d(earlier.stale, history.targets) if plan.top_up else history.targets
        with self.open_context(prompt, lookups, selector, cache, in_cache) as context:
            opening = time.perf_counter() - started
            yield from context.compute_prefix(plan.known.tokens)
            scores, picked = yield from probing.timed(choose_tokens(selector, context, count, edges, needs.passages))
            chosen = picked.index_fill(0, torch.tensor(edges, dtype=torch.long), True)
            self._prefixes.make_writable(cache, np.flatnonzero(chosen[: plan.known.tokens]))
            # Edges and the other selectors' tokens are unusual ones, so their error says little about the rest.
            samples = picked & context.stored & ((profile.shift or needs.alike) and how.selector in PROBES)
            logits = yield from computing.timed(blend(context, chosen, samples))
        timings = Timings(opening + probing.waiting + computing.waiting, probing.running, computing.running)
        at = np.flatnonzero(chosen)
        recomputed: dict[int, float | None] = dict.fromkeys(() if plan.reused else stored_positions(plan.lookups))
        passed_over = [at for lookup in plan.lookups if not lookup.used for at in lookup.span.positions]
        recomputed |= dict.fromkeys(np.setdiff1d(passed_over, history.targets).tolist())
        recomputed.update(zip(at.tolist(), scores[at].nan_to_num().tolist(), strict=True))
        stale = np.concatenate([earlier.stale, history.targets[history.stale], np.flatnonzero(context.stored)])
        moved_from = history.origin if history else earlier.moved_from
        provenance = Provenance(earlier.approximate_from(prompt.prefix), how, np.setdiff1d(stale, at), moved_from)
        rows = prompt.prefix - plan.known.tokens + int((chosen | context.fresh).sum())
        return self._done(plan, cache, logits, provenance, how, recomputed, rows, timings)

    def _exact(self, plan: Plan, cache: BlockTable) -> Work[Prefill]:
        watch, start, end = Stopwatch(), plan.known.tokens, len(plan.prompt.tokens)
        logits = yield from watch.timed(extend(cache, plan.prompt.tokens[start:], start, runner=self.runner))
        if watch.paused < watch.running / 20:  # on a GPU, this work goes on during a pause
            self._planner.rates.observe_compute(end - start, (end + start) / 2, watch.running)
        provenance, timings = plan.known.provenance, Timings(blend=watch.running)
        how = provenance.plan or plan.blend
        recomputed = dict.fromkeys(stored_positions(plan.lookups) if how else range(start, end))
        return self._done(plan, cache, logits, provenance, how, recomputed, end - start, timings)

    def _done(
        self,
        plan: Plan,
        cache: BlockTable,
        logits: Tensor,
        provenance: Provenance,
        how: BlendPlan | None,
        recomputed: Mapping[int, float | None],
        rows: int,
        timings: Timings,
    ) -> Prefill:
        known, exact = plan.known, provenance.is_exact and cache.pool.config.dtype != torch.int8
        moved = set(plan.history.targets.tolist()) if plan.reused and plan.lookups else set()
        spans = report_spans(plan.whole, plan.lookups, recomputed, moved, blending=how is not None)
        report = Report(how, plan.reason, exact, known.tokens, len(plan.whole.tokens) - rows, spans, timings)
        return Prefill(cache, logits, report, provenance, known.tokens if known.provenance.plan else 0)

    @contextmanager
    def open_context(
        self,
        prompt: Prompt,
        lookups: Sequence[Lookup],
        selector: Selector,
        cache: BlockTable,
        stale: np.ndarray | None = None,
    ) -> Iterator[Context]:
        """Starts the loading. `stale` has the positions whose KV is in the cache, but may be recomputed."""
        hits, stale = [lookup for lookup in lookups if lookup.stored], no_positions() if stale is None else stale
        with self._loader.load(hits, selector.first_parts()) as loading:
            staging = self._loader.stage(hits, loading)
            yield Context(self.runner, prompt, cache, hits, loading, staging, self._planner.profile, self._form, stale)
            self._loader.finish(loading)
            for key, copy in staging.copies().items():
                self._store.remember(key, copy)
        self._planner.rates.observe_load(loading.bytes_read, loading.seconds_reading)
