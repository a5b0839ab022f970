"""Takes a prompt to its first token: from the prefix cache on, by blending stored segments or by exact prefill."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from blender.kvcache.block_table import BlockTable
from blender.kvcache.loader import Loader
from blender.kvcache.prefix_cache import PrefixCache, PrefixMatch
from blender.kvcache.segment_keys import SegmentKeys
from blender.method.blend import blend
from blender.method.context import Context
from blender.method.costs import measure_rates
from blender.method.planning import PromptSize, choose_plan
from blender.method.probe import LEAD_TOKENS, question_of
from blender.method.report import Report, Timings, behind_prefix, report_blend, report_exact
from blender.method.selectors import Selector, choose_tokens, edge_positions, make_selector
from blender.model.model import Model
from blender.profile import Profile
from blender.prompt import Lookup, Prompt
from blender.runner import extend
from blender.settings import PROBES, BlendPlan, BlendSettings, SelectorName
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
    plan: BlendPlan | None
    """None stands for exact prefill."""
    blended_by: BlendPlan | None
    """None if all of the KV is exact, an earlier turn's too."""
    exact_until: int | None = None
    """Where KV begins that an earlier turn decoded sparsely."""

    @property
    def is_exact(self) -> bool:
        return self.blended_by is None and self.exact_until is None


class Prefiller:
    """Use it from one thread. Several of its prefills may be under way."""

    def __init__(
        self, model: Model, profile: Profile, store: SegmentStore, segment_keys: SegmentKeys, prefixes: PrefixCache
    ) -> None:
        self.model, self.profile, self.rates = model, profile, measure_rates(model, read_rate(store.disk.root))
        self._store, self._keys, self._prefixes = store, segment_keys, prefixes
        self._loader = Loader(store, segment_keys, model)
        # Under a sliding window a turn loses its start, so every prompt's prefix has to be kept apart.
        self._slides = any(spec.sliding_window for spec in model.geometry.specs)
        self._disk_passed_over = False

    def prefill(
        self, prompt: Prompt, settings: BlendSettings, *, again: Prefill | None = None, room: int = 0
    ) -> Work[Prefill]:
        """Starts from as much of the prompt as the prefix cache knows. `again` is an earlier prefill to do alike.

        If the pool cannot hold the prompt and `room` more tokens, it raises PoolFullError before any work is done.
        """
        yield from self._loader.catch_up()
        known = self._prefixes.find(prompt, settings)
        try:
            known.cache.reserve(known.tokens, len(prompt.tokens) + max(room, LEAD_TOKENS))
            rest = prompt.after(known.tokens)
            prefill = yield from self._prefill_rest(rest, settings, known, again)
            if (prompt.spans or self._slides) and not known.blended_by and known.exact_until is None:
                self._prefixes.keep_prefix(prompt, prefill.cache)
        except BaseException:
            known.cache.release()
            raise
        earlier = prompt.spans[: len(prompt.spans) - len(rest.spans)]
        return replace(
            prefill, report=behind_prefix(prefill.report, earlier, known.blended_by), exact_until=known.exact_until
        )

    def expected_rows(self, prompt: Prompt, settings: BlendSettings) -> int:
        """How many tokens its prefill would compute."""
        known, _, lookups, plan = self._foresee(prompt, settings)
        stored = sum(len(lookup.stored) for lookup in lookups)
        return len(prompt.tokens) - known - (stored - plan.recomputed(stored) if plan else 0)

    def load_ahead(self, prompt: Prompt, settings: BlendSettings, begun: Iterable[Prompt]) -> None:
        """Starts to read the segments of the prompt that comes next, once those begun have taken theirs."""
        if not self._loader.is_ahead_for(prompt) and not any(map(self._loader.holds_for, begun)):
            self._loader.drop_ahead()
            _, rest, lookups, plan = self._foresee(prompt, settings)
            selector = self.selector(plan.selector, rest) if plan and plan.ratio < 1 else None
            self._loader.load_ahead(prompt, lookups if selector else [], selector.first_parts() if selector else [])

    def drop_ahead(self) -> None:
        self._loader.drop_ahead()

    def _foresee(self, prompt: Prompt, settings: BlendSettings) -> tuple[int, Prompt, list[Lookup], BlendPlan | None]:
        known = self._prefixes.match(prompt, settings)[0]
        lookups = self.look_up(rest := prompt.after(known))
        return known, rest, lookups, choose_plan(settings, self._size(rest, lookups), self.profile, self.rates)

    def selector(self, name: SelectorName, prompt: Prompt) -> Selector:
        return make_selector(name, self.profile, self.model.geometry, prompt)

    def _prefill_rest(
        self, prompt: Prompt, settings: BlendSettings, known: PrefixMatch, again: Prefill | None
    ) -> Work[Prefill]:
        """A segment that proves damaged is discarded, and the prefill starts again with it as a miss."""
        damaged: set[str] = set()
        while True:
            lookups = self.look_up(prompt, damaged)
            size = self._size(prompt, lookups)
            plan = (again.plan or again.blended_by) if again else choose_plan(settings, size, self.profile, self.rates)
            if plan is None or plan.recomputed(size.stored) == size.stored:
                if settings.mode == "auto" and size.disk_bytes:
                    self._disk_passed_over = True
                    if choose_plan(settings, replace(size, disk_bytes=0), self.profile, self.rates):
                        self._loader.warm_up([lookup for lookup in lookups if lookup.source == "disk"])
                return (yield from self._exact(prompt, lookups, plan, known))
            try:
                return (yield from self._blended(prompt, lookups, plan, known))
            except DamagedSegmentError as error:
                self._store.discard(error)
                damaged.add(error.key)

    def _blended(self, prompt: Prompt, lookups: Sequence[Lookup], plan: BlendPlan, known: PrefixMatch) -> Work[Prefill]:
        selector, probing, blending = self.selector(plan.selector, prompt), Stopwatch(), Stopwatch()
        edges, started = edge_positions(lookups, self.profile.edges) if plan.ratio else [], time.perf_counter()
        with self.open_context(prompt, lookups, selector, known.cache) as context:
            opening, count = time.perf_counter() - started, plan.recomputed(int(context.stored.sum()))
            yield from context.compute_prefix(known.tokens)
            scores, picked = yield from probing.timed(choose_tokens(selector, context, count, edges))
            chosen = picked.index_fill(0, torch.tensor(edges, dtype=torch.long), True)
            # Edges and the other selectors' tokens are unusual ones, so their error says little about the rest.
            samples = picked & (self.profile.shift and plan.selector in PROBES)
            logits = yield from blending.timed(blend(context, chosen, samples, self.profile.full_layers))
        timings = Timings(opening + probing.waiting + blending.waiting, probing.running, blending.running)
        report = report_blend(plan, lookups, known.tokens, timings, chosen, scores)
        return Prefill(known.cache, logits, report, plan, plan)

    def _exact(
        self, prompt: Prompt, lookups: Sequence[Lookup], plan: BlendPlan | None, known: PrefixMatch
    ) -> Work[Prefill]:
        watch, tokens = Stopwatch(), prompt.tokens[known.tokens :]
        logits = yield from watch.timed(extend(self.model, known.cache, tokens, known.tokens))
        if watch.paused < watch.running / 20:  # on a GPU, this work goes on during a pause
            self.rates.observe_compute(len(tokens), (len(prompt.tokens) + known.tokens) / 2, watch.running)
        report = report_exact(plan, lookups, known.tokens, Timings(blend=watch.running))
        return Prefill(known.cache, logits, report, plan, known.blended_by)

    def look_up(self, prompt: Prompt, damaged: Collection[str] = ()) -> list[Lookup]:
        keys = [self._keys.key(prompt.scope, span.segment) for span in prompt.spans]
        return [
            Lookup(span, key, "miss" if key in damaged or not span.matched else self._store.locate(key))
            for span, key in zip(prompt.spans, keys, strict=True)
        ]

    @contextmanager
    def open_context(
        self, prompt: Prompt, lookups: Sequence[Lookup], selector: Selector, cache: BlockTable
    ) -> Iterator[Context]:
        """Starts the loading."""
        hits = [lookup for lookup in lookups if lookup.stored]
        with self._loader.load(hits, selector.first_parts()) as loading:
            staging = self._loader.stage(hits, loading)
            yield Context(self.model, prompt, cache, hits, loading, staging, self.profile)
            self._loader.finish(loading)
            for key, copy in staging.copies().items():
                self._store.remember(key, copy)
        self.rates.observe_load(loading.bytes_read, loading.seconds_reading)

    def _size(self, prompt: Prompt, lookups: Sequence[Lookup]) -> PromptSize:
        on_disk = {lookup.key: len(lookup.span.segment) for lookup in lookups if lookup.source == "disk"}
        return PromptSize(
            prompt=len(prompt.tokens),
            prefix=prompt.prefix,
            stored=sum(len(lookup.stored) for lookup in lookups),
            question=len(question_of(prompt, self.model.geometry.max_model_len)[0]) if prompt.spans else 0,
            disk_bytes=sum(self._keys.shape(tokens).file_bytes for tokens in on_disk.values()),
            layers=self.model.geometry.layers,
            edges=len(edge_positions(lookups, self.profile.edges)),
        )

    def refresh_rates(self) -> None:
        """For idle time, on any thread. `auto` reads nothing from a disk that seems slow, so it never learns better."""
        if self._disk_passed_over:
            self.rates.disk_bytes_per_second = read_rate(self._store.disk.root)
            self._disk_passed_over = False
