"""The method from end to end: precompute a segment, and prefill a prompt from stored segments."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from blender.engine.sparse import Sparsity
from blender.kvcache.block_table import BlockTable
from blender.kvcache.budget import make_pool
from blender.kvcache.loader import Loader
from blender.kvcache.pool import Codes, KVCacheConfig
from blender.kvcache.prefix_cache import PrefixCache, PrefixMatch
from blender.kvcache.segment_keys import Recipe, SegmentKeys
from blender.method.blend import blend
from blender.method.context import Context
from blender.method.costs import Stopwatch, measure_rates
from blender.method.planning import PromptSize, choose_plan
from blender.method.precompute import Precomputer
from blender.method.probe import LEAD_TOKENS, question_of
from blender.method.report import Report, Timings, behind_prefix, report_blend, report_exact
from blender.method.selectors import Selector, choose_tokens, edge_positions, make_selector
from blender.model.model import Model
from blender.profile import Profile
from blender.prompt import Lookup, Prompt
from blender.runner import Pulse, extend, no_pulse
from blender.settings import PROBES, BlendPlan, BlendSettings, KVDtype, MemorySettings, SelectorName
from storage.errors import DamagedSegmentError
from storage.keys import Scope
from storage.kv.disk import read_rate
from storage.kv.segment_store import SegmentStore


@dataclass(frozen=True)
class Prefill:
    cache: BlockTable
    """The caller releases it."""
    logits: Tensor
    """[1, vocabulary], for the answer's first token."""
    report: Report
    plan: BlendPlan | None
    """None stands for exact prefill."""
    blended_by: BlendPlan | None
    """None if all of the KV is exact, an earlier turn's too."""
    exact_until: int | None = None
    """Where KV begins that an earlier turn decoded sparsely."""


class Blender:
    """Use it from one thread."""

    def __init__(
        self,
        model: Model,
        profile: Profile,
        store: SegmentStore,
        kv_dtype: KVDtype,
        memory: MemorySettings | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        self.model, self.profile, self.store, memory = model, profile, store, memory or MemorySettings()
        self.rates = measure_rates(model, read_rate(store.disk.root))
        recipe = recipe or Recipe(digest_share=profile.digest_share)
        self.segment_keys = SegmentKeys(model.fingerprint, model.geometry, recipe, kv_dtype)
        self._precomputer = Precomputer(model, self.segment_keys)
        self.sparsity = Sparsity(model, profile.sparse) if profile.sparse else None
        codes = self.sparsity.codes if self.sparsity else Codes()
        config = KVCacheConfig(model, torch.int8 if memory.int8_pool else None, codes)
        self.pool = make_pool(config, memory.pool_size, store.room_beside_pool)
        self.longest = min(model.geometry.max_model_len, self.pool.longest)
        """The most tokens that a prompt and its answer may have."""
        self.prefixes = PrefixCache(self.pool, memory.prefix_cache_size)
        self._loader = Loader(store, self.segment_keys, model)
        # Under a sliding window a turn loses its start, so every prompt's prefix has to be kept apart.
        self._slides = any(spec.sliding_window for spec in model.geometry.specs)
        self._disk_passed_over = False

    def precompute(self, scope: Scope, tokens: Sequence[int], pulse: Pulse = no_pulse, *, verify: bool = False) -> str:
        """Stores a segment's KV unless its file is there, and with `verify` also sound. Returns its key."""
        key, disk = self.segment_keys.key(scope, tokens), self.store.disk
        if verify and disk.has(key) and disk.damage(key):
            disk.set_aside(key)
        if disk.has(key):
            disk.note_use(key)
        else:
            self.store.write(key, self._precomputer.compute(tokens, pulse))
        return key

    def prefill(
        self,
        prompt: Prompt,
        settings: BlendSettings,
        pulse: Pulse = no_pulse,
        *,
        again: Prefill | None = None,
        room: int = 0,
    ) -> Prefill:
        """Starts from as much of the prompt as the prefix cache knows. `again` is an earlier prefill to do alike.

        If the pool cannot hold the prompt and `room` more tokens, it raises PoolFullError before any work is done.
        """
        self._loader.catch_up()
        known = self.prefixes.find(prompt, settings)
        try:
            known.cache.reserve(known.tokens, len(prompt.tokens) + max(room, LEAD_TOKENS))
            rest = prompt.after(known.tokens)
            prefill = self._prefill_rest(rest, settings, known, pulse, again)
            if (prompt.spans or self._slides) and not known.blended_by and known.exact_until is None:
                self.prefixes.keep_prefix(prompt, prefill.cache)
        except BaseException:
            known.cache.release()
            raise
        earlier = prompt.spans[: len(prompt.spans) - len(rest.spans)]
        return replace(
            prefill, report=behind_prefix(prefill.report, earlier, known.blended_by), exact_until=known.exact_until
        )

    def load_ahead(self, request: tuple[Prompt, BlendSettings] | None) -> None:
        """Starts to read the segments of the request that comes next, or with None, lets go of what was read."""
        if not self._loader.is_ahead_for(request and request[0]):
            self._loader.drop_ahead()
            if request:
                prompt, settings = request
                rest = prompt.after(self.prefixes.match(prompt, settings)[0])
                lookups = self.look_up(rest)
                plan = choose_plan(settings, self._workload(rest, lookups), self.profile, self.rates)
                selector = self.selector(plan.selector, rest) if plan and plan.ratio < 1 else None
                self._loader.load_ahead(prompt, lookups if selector else [], selector.first_parts() if selector else [])

    def selector(self, name: SelectorName, prompt: Prompt) -> Selector:
        return make_selector(name, self.profile, self.model.geometry, prompt)

    def decodes_sparsely(self, settings: BlendSettings, tokens: int) -> bool:
        """A request that asks for exact prefill gets exact decoding too."""
        exact = settings.mode == "full" or settings.ratio == 1
        return self.sparsity is not None and not exact and tokens >= self.sparsity.settings.min_tokens

    def _prefill_rest(
        self, prompt: Prompt, settings: BlendSettings, known: PrefixMatch, pulse: Pulse, again: Prefill | None
    ) -> Prefill:
        """A segment that proves damaged is discarded, and the prefill starts again with it as a miss."""
        damaged: set[str] = set()
        while True:
            lookups = self.look_up(prompt, damaged)
            work = self._workload(prompt, lookups)
            plan = (again.plan or again.blended_by) if again else choose_plan(settings, work, self.profile, self.rates)
            if plan is None or plan.recomputed(work.stored) == work.stored:
                if settings.mode == "auto" and work.disk_bytes:
                    self._disk_passed_over = True
                    if choose_plan(settings, replace(work, disk_bytes=0), self.profile, self.rates):
                        self._loader.warm_up([lookup for lookup in lookups if lookup.source == "disk"])
                return self._exact(prompt, lookups, plan, known, pulse)
            try:
                return self._blended(prompt, lookups, plan, known, pulse)
            except DamagedSegmentError as error:
                self.store.discard(error)
                damaged.add(error.key)

    def _blended(
        self, prompt: Prompt, lookups: Sequence[Lookup], plan: BlendPlan, known: PrefixMatch, pulse: Pulse
    ) -> Prefill:
        selector = self.selector(plan.selector, prompt)
        with self.open_context(prompt, lookups, selector, known, pulse) as context:
            started, edges = context.clock(), edge_positions(lookups, self.profile.edges) if plan.ratio else []
            scores, picked = choose_tokens(selector, context, plan.recomputed(int(context.stored.sum())), edges)
            chosen, selected = picked.index_fill(0, torch.tensor(edges, dtype=torch.long), True), context.clock()
            # Edges and the other selectors' tokens are unusual ones, so their error says little about the rest.
            samples = picked & (self.profile.shift and plan.selector in PROBES)
            logits = blend(context, chosen, samples, self.profile.full_layers)
            timings = Timings(context.seconds_waited, selected - started, context.clock() - selected)
        return Prefill(
            context.cache, logits, report_blend(plan, lookups, known.tokens, timings, chosen, scores), plan, plan
        )

    def _exact(
        self, prompt: Prompt, lookups: Sequence[Lookup], plan: BlendPlan | None, known: PrefixMatch, pulse: Pulse
    ) -> Prefill:
        cache, watch = known.cache, Stopwatch(pulse)
        logits = extend(self.model, cache, prompt.tokens[known.tokens :], known.tokens, watch.pulse)
        seconds = watch.seconds()
        if watch.paused < seconds / 20:  # on a GPU, this work goes on during a pause
            self.rates.observe_compute(
                len(prompt.tokens) - known.tokens, (len(prompt.tokens) + known.tokens) / 2, seconds
            )
        report = report_exact(plan, lookups, known.tokens, Timings(blend=seconds))
        return Prefill(cache, logits, report, plan, known.blended_by)

    def look_up(self, prompt: Prompt, damaged: Collection[str] = ()) -> list[Lookup]:
        keys = [self.segment_keys.key(prompt.scope, span.segment) for span in prompt.spans]
        return [
            Lookup(span, key, "miss" if key in damaged or not span.matched else self.store.locate(key))
            for span, key in zip(prompt.spans, keys, strict=True)
        ]

    @contextmanager
    def open_context(
        self,
        prompt: Prompt,
        lookups: Sequence[Lookup],
        selector: Selector,
        known: PrefixMatch,
        pulse: Pulse = no_pulse,
    ) -> Iterator[Context]:
        """Starts the loading, and computes the rest of the prefix meanwhile."""
        hits = [lookup for lookup in lookups if lookup.stored]
        with self._loader.load(hits, selector.first_parts()) as loading:
            staging = self._loader.stage(hits, loading)
            if known.tokens < prompt.prefix:
                extend(
                    self.model, known.cache, prompt.tokens[known.tokens : prompt.prefix], known.tokens, pulse, outputs=0
                )
            yield Context(self.model, prompt, known.cache, hits, loading, staging, pulse, self.profile)
            self._loader.finish(loading)
            for key, copy in staging.copies().items():
                self.store.remember(key, copy)
        self.rates.observe_load(loading.bytes_read, loading.seconds_reading)

    def _workload(self, prompt: Prompt, lookups: Sequence[Lookup]) -> PromptSize:
        on_disk = {lookup.key: len(lookup.span.segment) for lookup in lookups if lookup.source == "disk"}
        return PromptSize(
            prompt=len(prompt.tokens),
            prefix=prompt.prefix,
            stored=sum(len(lookup.stored) for lookup in lookups),
            question=len(question_of(prompt, self.model.geometry.max_model_len)[0]) if prompt.spans else 0,
            disk_bytes=sum(self.segment_keys.shape(tokens).file_bytes for tokens in on_disk.values()),
            layers=self.model.geometry.layers,
            edges=len(edge_positions(lookups, self.profile.edges)),
        )

    def refresh_rates(self) -> None:
        """For idle time. `auto` reads nothing from a disk that it thinks slow, so it would never learn better."""
        if self._disk_passed_over:
            self.rates.disk_bytes_per_second = read_rate(self.store.disk.root)
            self._disk_passed_over = False
