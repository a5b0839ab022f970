"""Runs a prompt's plan to its first token, by blending stored segments or by exact prefill."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blender.kvcache.block_table import BlockTable
from blender.kvcache.loader import Loader
from blender.kvcache.moving import no_positions
from blender.kvcache.prefix_cache import PrefixCache, Provenance
from blender.kvcache.stored_form import StoredForm
from blender.method.blend import blend
from blender.method.context import Context
from blender.method.plan import Plan, Recompute, stored_positions
from blender.method.planner import Planner
from blender.method.report import Report, Timings, report_spans
from blender.method.selection import choose_tokens
from blender.method.separators import SharedSeparators, share_separators
from blender.prompt import LEAD_TOKENS, Lookup, Prompt
from blender.runner import Runner, extend
from blender.settings import BlendSettings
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
        self._planner = planner
        self._loader = loader
        self._store = store
        self._prefixes = prefixes
        self.runner = Runner(planner.rates.shared_rows)

    def prefill(
        self, prompt: Prompt, settings: BlendSettings, *, replay: Provenance | None = None, room: int = 0
    ) -> Work[Prefill]:
        """Plans the prompt, and runs the plan. `replay` is as for `Planner.plan`.

        If the pool cannot hold the prompt and `room` more tokens, it raises PoolFullError before any work is done.
        It plans anew if making that room has evicted history, or if a segment proves damaged, which is then a miss.
        """
        damaged = set[str]()
        while True:
            plan = self._planner.plan(prompt, settings, replay, damaged)
            with ExitStack() as on_failure:
                cache = on_failure.enter_context(self._prefixes.take(plan.known))
                cache.reserve(plan.known.tokens, len(prompt.tokens) + max(room, LEAD_TOKENS))
                cache.states.want([*plan.snapshots, len(prompt.tokens)])
                if not plan.history.is_cached(cache.pool):
                    continue
                try:
                    prefill = yield from self._run(plan, cache)
                except DamagedSegmentError as error:
                    self._store.discard(error)
                    damaged.add(error.key)
                    continue
                on_failure.pop_all()
                return prefill

    def load_ahead(self, plan: Plan, begun: Iterable[Prompt]) -> None:
        """Starts to read the segments of the prompt that comes next, once those begun have taken theirs."""
        if self._loader.is_ahead_for(plan.prompt) or any(map(self._loader.holds_for, begun)):
            return
        self._loader.drop_ahead()
        self._loader.load_ahead(plan.prompt, plan.hits)

    def drop_ahead(self) -> None:
        self._loader.drop_ahead()

    def _run(self, plan: Plan, cache: BlockTable) -> Work[Prefill]:
        if plan.preload:
            yield from self._reserve_memory(plan.preload)
            self._loader.warm_up(plan.preload)
        if plan.recompute:
            return (yield from self._blend(plan, plan.recompute, cache))
        return (yield from self._compute_exactly(plan, cache))

    def _reserve_memory(self, lookups: Sequence[Lookup]) -> Work[None]:
        reserving = self._loader.reserve(lookups)
        if reserving:
            yield reserving

    def _blend(self, plan: Plan, recompute: Recompute, cache: BlockTable) -> Work[Prefill]:
        started = time.perf_counter()
        if plan.history:
            plan.history.copy_to(cache)
        yield from self._reserve_memory(plan.hits)
        selector = self._planner.selector(recompute.scorer, plan.prompt)
        probing = Stopwatch()
        blending = Stopwatch()
        with self.open_context(plan.rest, plan.hits, cache, stale=recompute.in_cache) as context:
            opening_seconds = time.perf_counter() - started
            yield from context.compute_prefix(plan.known.tokens)
            scores, chosen = yield from probing.timed(choose_tokens(selector, context, recompute))
            self._prefixes.make_writable(cache, np.flatnonzero(chosen[: plan.known.tokens]))
            samples = chosen & context.stored if recompute.shifts_others else torch.zeros_like(chosen)
            shared = SharedSeparators()
            if recompute.shortcuts.shares_separators:
                shared = share_separators(plan.rest, plan.hits, context.fresh, chosen)
            logits = yield from blending.timed(blend(context, chosen, samples, shared, recompute.shortcuts))
        timings = Timings(
            load=opening_seconds + probing.waiting + blending.waiting, probe=probing.running, blend=blending.running
        )
        positions = np.flatnonzero(chosen)
        recomputed: dict[int, float | None] = dict.fromkeys(_passed_over(plan))
        recomputed.update(zip(positions.tolist(), scores[positions].nan_to_num().tolist(), strict=True))
        exact_rows = plan.rest.prefix - plan.known.tokens
        blended_rows = int((chosen | context.fresh).sum()) - len(shared.targets)
        provenance = _provenance_of_blend(plan, positions)
        return _done(plan, cache, logits, provenance, recomputed, rows=exact_rows + blended_rows, timings=timings)

    def _compute_exactly(self, plan: Plan, cache: BlockTable) -> Work[Prefill]:
        start = plan.known.tokens
        end = len(plan.prompt.tokens)
        watch = Stopwatch()
        logits = yield from watch.timed(extend(cache, plan.prompt.tokens[start:], start, runner=self.runner))
        if watch.paused < watch.running / 20:  # on a GPU, this work goes on during a pause
            self._planner.rates.observe_compute(end - start, (end + start) / 2, watch.running)
        # A blend's report counts the tokens without stored KV as missed, and not as recomputed.
        recomputed = dict.fromkeys(stored_positions(plan.lookups) if plan.blended_with else range(start, end))
        timings = Timings(blend=watch.running)
        return _done(plan, cache, logits, plan.known.provenance, recomputed, rows=end - start, timings=timings)

    @contextmanager
    def open_context(
        self,
        prompt: Prompt,
        lookups: Sequence[Lookup],
        cache: BlockTable,
        stale: np.ndarray | None = None,
    ) -> Iterator[Context]:
        """Starts the loading. `stale` has the positions whose KV is in the cache, but may be recomputed."""
        hits = [lookup for lookup in lookups if lookup.stored]
        with self._loader.load(hits) as loading:
            staging = self._loader.stage(hits, loading)
            yield Context(
                runner=self.runner,
                prompt=prompt,
                cache=cache,
                hits=hits,
                loading=loading,
                staging=staging,
                profile=self._planner.profile,
                form=self._form,
                stale=no_positions() if stale is None else stale,
            )
            loading.finish()
            for key, copy in staging.copies().items():
                self._store.remember(key, copy)
        self._planner.rates.observe_load(loading.bytes_read, loading.seconds_reading)


def _passed_over(plan: Plan) -> list[int]:
    """The positions that a blend computes though they have stored KV, without having chosen them."""
    unused = [at for lookup in plan.lookups if not lookup.used for at in lookup.span.positions]
    unread = [] if plan.reused else list(stored_positions(plan.lookups))
    return [*unread, *np.setdiff1d(unused, plan.history.targets).tolist()]


def _provenance_of_blend(plan: Plan, recomputed: np.ndarray) -> Provenance:
    """What is approximate after a blend that has recomputed these positions."""
    earlier = plan.known.provenance
    history = plan.history
    stored = np.fromiter(stored_positions(plan.hits), dtype=np.int64)
    stale = np.concatenate([earlier.stale, history.targets[history.stale], stored])
    return Provenance(
        exact_until=earlier.approximate_from(plan.rest.prefix),
        plan=plan.blended_with,
        stale=np.setdiff1d(stale, recomputed),
        moved_from=history.origin if history else earlier.moved_from,
    )


def _done(
    plan: Plan,
    cache: BlockTable,
    logits: Tensor,
    provenance: Provenance,
    recomputed: Mapping[int, float | None],
    *,
    rows: int,
    timings: Timings,
) -> Prefill:
    """Adds the report. `recomputed` has each such position's score, if any, and `rows` tokens were computed in all."""
    moved = set(plan.history.targets.tolist()) if plan.lookups else set()
    report = Report(
        plan=plan.blended_with,
        reason=plan.reason.value,
        exact=provenance.is_exact and cache.pool.config.dtype != torch.int8,
        prefix_tokens=plan.known.tokens,
        cached_tokens=len(plan.prompt.tokens) - rows,
        spans=report_spans(plan.prompt, plan.lookups, recomputed, moved, blending=plan.blended_with is not None),
        timings=timings,
    )
    blended_prefix = plan.known.tokens if plan.known.provenance.plan else 0
    return Prefill(cache=cache, logits=logits, report=report, provenance=provenance, blended_prefix=blended_prefix)
