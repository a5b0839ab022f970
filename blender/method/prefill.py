"""Takes a prompt to its first token: from the prefix cache on, by blending stored segments or by exact prefill."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from blender.kvcache.block_table import GONE, BlockTable
from blender.kvcache.loader import Loader
from blender.kvcache.moving import Move, no_positions
from blender.kvcache.prefix_cache import PrefixCache, PrefixMatch, Provenance
from blender.kvcache.segment_keys import SegmentKeys
from blender.method.blend import blend
from blender.method.context import Context
from blender.method.costs import measure_rates
from blender.method.planning import Needed, PromptSize, choose_plan, choose_top_up, has_no_safe_blend
from blender.method.probe import question_of
from blender.method.remainder import Remainder
from blender.method.report import Report, Timings, report_spans
from blender.method.selectors import Selector, choose_tokens, edge_positions, make_selector
from blender.models.model import Model
from blender.profile import Profile
from blender.prompt import LEAD_TOKENS, Lookup, Needs, Prompt
from blender.runner import extend
from blender.settings import PROBES, BlendPlan, BlendSettings, TokenSelectorName
from blender.work import Stopwatch, Work
from storage.errors import DamagedSegmentError
from storage.kv.disk import read_rate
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
        self, model: Model, profile: Profile, store: SegmentStore, segment_keys: SegmentKeys, prefixes: PrefixCache
    ) -> None:
        self.model, self.profile, self.rates = model, profile, measure_rates(model, read_rate(store.disk.root))
        self._store, self._keys, self._prefixes = store, segment_keys, prefixes
        self._loader = Loader(store, segment_keys, model)
        self._disk_passed_over = False

    def prefill(
        self, prompt: Prompt, settings: BlendSettings, *, again: Provenance | None = None, room: int = 0
    ) -> Work[Prefill]:
        """Starts from as much of the prompt as the prefix cache knows. `again` is of an earlier prefill to do alike.

        If the pool cannot hold the prompt and `room` more tokens, it raises PoolFullError before any work is done.
        A segment that proves damaged is discarded, and the prefill starts again with it as a miss.
        """
        yield from self._loader.catch_up()
        settings = replace(settings, mode="full") if again and again.is_exact else settings
        cache, damaged = self._prefixes.take(known := self._match(prompt, settings, again)), set[str]()
        try:
            cache.reserve(known.tokens, len(prompt.tokens) + max(room, LEAD_TOKENS))
            while True:
                try:
                    return (yield from self._compute(self._remainder(prompt, settings, known, damaged, again), cache))
                except DamagedSegmentError as error:
                    self._store.discard(error)
                    damaged.add(error.key)
        except BaseException:
            cache.release()
            raise

    def expected_rows(self, prompt: Prompt, settings: BlendSettings) -> int:
        """How many tokens its prefill would compute."""
        return self._remainder(prompt, settings, self._match(prompt, settings)).rows

    def load_ahead(self, prompt: Prompt, settings: BlendSettings, begun: Iterable[Prompt]) -> None:
        """Starts to read the segments of the prompt that comes next, once those begun have taken theirs."""
        if not self._loader.is_ahead_for(prompt) and not any(map(self._loader.holds_for, begun)):
            self._loader.drop_ahead()
            rest = self._remainder(prompt, settings, self._match(prompt, settings))
            selector = self.selector(rest.plan.selector, prompt) if rest.plan and rest.reused else None
            self._loader.load_ahead(
                prompt, rest.lookups if selector else [], selector.first_parts() if selector else []
            )

    def drop_ahead(self) -> None:
        self._loader.drop_ahead()

    def selector(self, name: TokenSelectorName, prompt: Prompt) -> Selector:
        return make_selector(name, self.profile, self.model.geometry, prompt)

    def _match(self, prompt: Prompt, settings: BlendSettings, again: Provenance | None = None) -> PrefixMatch:
        known = self._prefixes.match(prompt, settings)
        if again and not again.is_exact:  # what later requests have made of its prefix must not change its answer
            is_same = np.array_equal(known.provenance.stale, again.stale[again.stale < len(prompt.tokens) - 1])
            return known if is_same else self._prefixes.longest(prompt.scope, prompt.tokens[: again.exact_until], None)
        needed = _needed(prompt, known.provenance.stale)
        # Top-ups would leave several look-alike passages fresh, and the one that is asked for must stand out.
        is_for_another = settings.follows_needs and needed.alike and needed.tokens
        if is_for_another or has_no_safe_blend(prompt, settings, self.profile):
            return self._prefixes.match(prompt, replace(settings, mode="full"))
        return known

    def _remainder(
        self,
        whole: Prompt,
        settings: BlendSettings,
        known: PrefixMatch,
        damaged: Collection[str] = (),
        again: Provenance | None = None,
    ) -> Remainder:
        lookups = self.look_up(prompt := whole.after(known.tokens), damaged)
        if has_no_safe_blend(whole, settings, self.profile):
            return Remainder(whole, settings, known, prompt, lookups, Move(), None, None, too_alike=True)
        history = self._prefixes.moved_history(prompt, settings) if whole.spans else Move()
        size = self._size(prompt, lookups, history)
        plan = again.plan if again else choose_plan(settings, size, self.profile, self.rates)
        # A prompt that is sent again has no new question, and a top-up reads all layers of the prefix.
        is_open = known.tokens < len(whole.tokens) - 1 and GONE not in known.blocks
        stale = known.provenance.stale
        top_up = choose_top_up(settings, len(stale), _needed(whole, stale), self.profile) if is_open else None
        return Remainder(whole, settings, known, prompt, lookups, history, plan, top_up)

    def _compute(self, rest: Remainder, cache: BlockTable) -> Work[Prefill]:
        if rest.plan and rest.reused:
            return (yield from self._blended(rest, rest.plan, cache))
        size = self._size(rest.prompt, rest.lookups, rest.history)
        if rest.settings.mode == "auto" and size.disk_bytes and not rest.too_alike:
            self._disk_passed_over = True
            if choose_plan(rest.settings, replace(size, disk_bytes=0), self.profile, self.rates):
                if reserving := self._loader.reserve(rest.lookups):
                    yield reserving
                self._loader.warm_up([lookup for lookup in rest.lookups if lookup.source == "disk"])
        return (yield from self._blended(rest, rest.top_up.plan, cache) if rest.top_up else self._exact(rest, cache))

    def _blended(self, rest: Remainder, plan: BlendPlan, cache: BlockTable) -> Work[Prefill]:
        prompt, earlier, started = rest.prompt, rest.known.provenance, time.perf_counter()
        lookups, history = (rest.lookups, rest.history) if rest.reused else ([], Move())
        if history:
            history.copy_to(cache)
        if reserving := self._loader.reserve(lookups):
            yield reserving
        # The digest probe saves reading, and the others score stored KV. Without any, there is only the cache to see.
        name = plan.selector if any(lookup.stored for lookup in lookups) else "full-view"
        selector, probing, blending = self.selector(name, rest.whole), Stopwatch(), Stopwatch()
        edges = edge_positions(lookups, self.profile.edges) if plan.ratio else []
        count = (rest.reusable - rest.reused if rest.reused else 0) + (rest.top_up.tokens if rest.top_up else 0)
        needs = prompt.needs if plan.by_passage else Needs()
        stale = np.union1d(earlier.stale, history.targets)
        with self.open_context(prompt, lookups, selector, cache, stale if rest.top_up else history.targets) as context:
            opening = time.perf_counter() - started
            yield from context.compute_prefix(rest.known.tokens)
            scores, picked = yield from probing.timed(choose_tokens(selector, context, count, edges, needs.passages))
            chosen = picked.index_fill(0, torch.tensor(edges, dtype=torch.long), True)
            self._prefixes.make_writable(cache, np.flatnonzero(chosen[: rest.known.tokens]))
            # Edges and the other selectors' tokens are unusual ones, so their error says little about the rest.
            samples = picked & context.stored & ((self.profile.shift or needs.alike) and plan.selector in PROBES)
            logits = yield from blending.timed(blend(context, chosen, samples, self.profile.full_layers))
        timings = Timings(opening + probing.waiting + blending.waiting, probing.running, blending.running)
        at = np.flatnonzero(chosen)
        recomputed: dict[int, float | None] = dict.fromkeys(() if rest.reused else _stored(rest.lookups))
        recomputed.update(zip(at.tolist(), scores[at].nan_to_num().tolist(), strict=True))
        stale = np.setdiff1d(np.union1d(stale, np.flatnonzero(context.stored)), at)
        provenance = Provenance(earlier.approximate_from(prompt.prefix), plan, stale)
        rows = prompt.prefix - rest.known.tokens + int((chosen | context.fresh).sum())
        return self._done(rest, cache, logits, provenance, plan, recomputed, rows, timings)

    def _exact(self, rest: Remainder, cache: BlockTable) -> Work[Prefill]:
        watch, start, end = Stopwatch(), rest.known.tokens, len(rest.prompt.tokens)
        logits = yield from watch.timed(extend(self.model, cache, rest.prompt.tokens[start:], start))
        if watch.paused < watch.running / 20:  # on a GPU, this work goes on during a pause
            self.rates.observe_compute(end - start, (end + start) / 2, watch.running)
        provenance, timings = rest.known.provenance, Timings(blend=watch.running)
        plan = provenance.plan or rest.plan
        recomputed = dict.fromkeys(_stored(rest.lookups) if plan else range(start, end))
        return self._done(rest, cache, logits, provenance, plan, recomputed, end - start, timings)

    def _done(
        self,
        rest: Remainder,
        cache: BlockTable,
        logits: Tensor,
        provenance: Provenance,
        plan: BlendPlan | None,
        recomputed: Mapping[int, float | None],
        rows: int,
        timings: Timings,
    ) -> Prefill:
        known, exact = rest.known, provenance.is_exact and cache.pool.config.dtype != torch.int8
        spans = report_spans(rest.whole, rest.lookups, recomputed, blending=plan is not None)
        report = Report(plan, rest.reason, exact, known.tokens, len(rest.whole.tokens) - rows, spans, timings)
        return Prefill(cache, logits, report, provenance, known.tokens if known.provenance.plan else 0)

    def look_up(self, prompt: Prompt, damaged: Collection[str] = ()) -> list[Lookup]:
        keys = [self._keys.key(prompt.scope, span.segment) for span in prompt.spans]
        return [
            Lookup(span, key, "miss" if key in damaged or not span.matched else self._store.locate(key))
            for span, key in zip(prompt.spans, keys, strict=True)
        ]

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
            yield Context(self.model, prompt, cache, hits, loading, staging, self.profile, stale)
            self._loader.finish(loading)
            for key, copy in staging.copies().items():
                self._store.remember(key, copy)
        self.rates.observe_load(loading.bytes_read, loading.seconds_reading)

    def _size(self, prompt: Prompt, lookups: Sequence[Lookup], history: Move) -> PromptSize:
        on_disk = {lookup.key: len(lookup.span.segment) for lookup in lookups if lookup.source == "disk"}
        return PromptSize(
            prompt=len(prompt.tokens),
            prefix=prompt.prefix,
            stored=sum(len(lookup.stored) for lookup in lookups) + len(history),
            question=len(question_of(prompt, self.model.geometry.max_model_len)[0]),
            disk_bytes=sum(self._keys.shape(tokens).file_bytes for tokens in on_disk.values()),
            layers=self.model.geometry.layers,
            edges=len(edge_positions(lookups, self.profile.edges)),
            needed=_needed(prompt, _stored(lookups)),
        )

    def refresh_rates(self) -> None:
        """For idle time, on any thread. `auto` reads nothing from a disk that seems slow, so it never learns better."""
        if self._disk_passed_over:
            self.rates.disk_bytes_per_second = read_rate(self._store.disk.root)
            self._disk_passed_over = False


def _needed(prompt: Prompt, among: Iterable[int]) -> Needed:
    return Needed(len(set(prompt.needs.positions).intersection(among)), prompt.needs.alike)


def _stored(lookups: Sequence[Lookup]) -> Iterator[int]:
    return (at for lookup in lookups for at in lookup.stored)
