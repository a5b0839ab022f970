"""A prompt's plan: what is left of it behind its cached prefix, and how that is to be computed."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from blender.kvcache.block_table import GONE
from blender.kvcache.moving import Move
from blender.kvcache.prefix_cache import PrefixCache, PrefixMatch, Provenance
from blender.kvcache.segment_keys import SegmentKeys
from blender.method.costs import Rates
from blender.method.policy import TOO_ALIKE, Needed, PromptSize, TopUp, choose_plan, choose_top_up, why_unsafe
from blender.method.probe import question_of
from blender.method.selectors import Selector, edge_positions, make_selector
from blender.models.model import Model
from blender.profile import Profile
from blender.prompt import Lookup, Needs, Prompt
from blender.settings import BlendPlan, BlendSettings, TokenSelectorName
from blender.specs import BLOCK_TOKENS
from storage.kv.disk import read_rate
from storage.kv.segment_store import SegmentStore


@dataclass(frozen=True)
class Plan:
    """It holds no block, so it can be run only until the pool next gives one out."""

    whole: Prompt
    settings: BlendSettings
    known: PrefixMatch
    prompt: Prompt
    """Without what is known."""
    lookups: Sequence[Lookup]
    history: Move
    blend: BlendPlan | None
    """For the stored KV and the history. None computes them."""
    top_up: TopUp | None
    unsafe: str | None = None
    """Why it must not be blended."""
    slow_disk: bool = False
    """Whether it would be blended if its segments were in memory."""

    @property
    def reusable(self) -> int:
        return sum(len(lookup.stored) for lookup in self.lookups) + len(self.history)

    @property
    def reused(self) -> int:
        return self.reusable - self.blend.recomputed(self.reusable) if self.blend else 0

    @property
    def blending(self) -> BlendPlan | None:
        """What is run, for the segments or else for the top-up. None is exact prefill."""
        return self.blend if self.reused else self.top_up.plan if self.top_up else None

    @property
    def rows(self) -> int:
        """How many tokens go through the model."""
        return len(self.prompt.tokens) - self.known.tokens - self.reused + (self.top_up.tokens if self.top_up else 0)

    @property
    def snapshots(self) -> set[int]:
        """Where later prompts are likely to part from this one, and so recurrent layers leave their states.

        That is where one already has, where the question begins, and where the messages end, since a template may
        write the answer otherwise in the next turn. A blend's state suits only its own question.
        """
        whole, blended = self.whole, range(self.prompt.prefix + 1, self.whole.tail_start + 1)
        places = {self.known.branch, len(whole.tokens) - whole.header}
        places.add(self.prompt.prefix if self.blending else max(len(whole.context), whole.history.stop))
        return {at for at in places if at > self.known.tokens and not (self.blending and at in blended)}

    @property
    def reason(self) -> str:
        """Why it goes this way, for the user."""
        mode = self.settings.mode
        reasons = {
            "Audits of blended answers were over budget, so more is recomputed.": self.settings.added
            and (self.lookups or self.history),
            "The request asked for full prefill.": self.settings.is_exact and not self.settings.added,
            self.unsafe or "": self.unsafe and self.lookups,
            "The request asked for blending.": mode == "blend" and self.reused,
            "Text that this conversation had computed was reused where it now stands.": self.reused and self.history,
            "Blending was predicted to be quicker than full prefill.": self.reused,
            "The prefix cache had KV that was blended for an earlier request.": self.known.provenance.plan,
            "The prompt has no known segment.": not self.whole.spans,
            "The prefix cache had the KV of all segments.": not self.lookups,
            "The segments have no stored KV yet.": not self.reusable,
            "The ratio left no token to reuse.": self.blend,
        }
        return next(filter(reasons.get, reasons), "Full prefill was predicted to be as quick as blending.")


class Planner:
    def __init__(
        self,
        model: Model,
        profile: Profile,
        store: SegmentStore,
        segment_keys: SegmentKeys,
        prefixes: PrefixCache,
        rates: Rates,
    ) -> None:
        self.profile, self.rates = profile, rates
        self._geometry, self._store, self._keys, self._prefixes = model.geometry, store, segment_keys, prefixes
        self._disk_passed_over = False

    def plan(
        self, whole: Prompt, settings: BlendSettings, again: Provenance | None = None, damaged: Collection[str] = ()
    ) -> Plan:
        """`again` is of an earlier prefill to do alike. The `damaged` segments count as misses."""
        settings = replace(settings, mode="full") if again and again.is_exact else settings
        unsafe = None if again and again.plan else why_unsafe(whole, settings, self.profile)
        known = self._match(whole, settings, again, bool(unsafe))
        lookups = self.look_up(prompt := whole.after(known.tokens), damaged)
        is_barred = unsafe not in (None, TOO_ALIKE)
        history = Move() if is_barred else self._prefixes.moved_history(whole, known.tokens, settings)
        if unsafe:
            return self._without_stored_kv(Plan(whole, settings, known, prompt, lookups, history, None, None, unsafe))
        prompt, lookups, history = _with_history(prompt, lookups, history)
        prompt = _needed_whole(prompt) if self._geometry.is_hybrid else prompt
        size = self._size(prompt, lookups, history)
        blend = again.plan if again else choose_plan(settings, size, self.profile, self.rates)
        # A prompt that is sent again has no new question, and a top-up reads all layers of the prefix.
        is_open, stale = known.tokens < len(whole.tokens) - 1 and GONE not in known.blocks, known.provenance.stale
        is_open &= not self._geometry.is_hybrid
        top_up = choose_top_up(settings, len(stale), _needed(whole, stale), self.profile) if is_open else None
        plan = Plan(whole, settings, known, prompt, lookups, history, blend, top_up)
        if plan.reused or settings.mode != "auto" or not size.disk_bytes:
            return plan
        self._disk_passed_over = True
        return replace(
            plan, slow_disk=bool(choose_plan(settings, replace(size, disk_bytes=0), self.profile, self.rates))
        )

    def _without_stored_kv(self, plan: Plan) -> Plan:
        """History that was computed in its conversation has seen the other passages, so it may still be moved."""
        unused, settled = [replace(one, used=False) for one in plan.lookups], plan.history.where(~plan.history.stale)
        prompt, lookups, history = _with_history(replace(plan.prompt, needs=Needs()), unused, settled)
        size = self._size(prompt, lookups, history)
        if history and (blend := choose_plan(plan.settings, size, self.profile, self.rates)):
            return replace(plan, prompt=prompt, lookups=lookups, history=history, blend=blend, unsafe=None)
        return replace(plan, history=Move())

    def selector(self, name: TokenSelectorName, prompt: Prompt) -> Selector:
        return make_selector(name, self.profile, self._geometry, prompt)

    def look_up(self, prompt: Prompt, damaged: Collection[str] = ()) -> list[Lookup]:
        keys = [self._keys.key(prompt.scope_of(span), span.segment) for span in prompt.spans]
        return [
            Lookup(span, key, "miss" if key in damaged or not span.matched else self._store.locate(key))
            for span, key in zip(prompt.spans, keys, strict=True)
        ]

    def _match(self, prompt: Prompt, settings: BlendSettings, again: Provenance | None, is_unsafe: bool) -> PrefixMatch:
        known = self._prefixes.match(prompt, settings)
        if again and not again.is_exact:  # what later requests have made of its prefix must not change its answer
            is_same = np.array_equal(known.provenance.stale, again.stale[again.stale < len(prompt.tokens) - 1])
            return known if is_same else self._prefixes.longest(prompt.scope, prompt.tokens[: again.exact_until], None)
        needed = _needed(prompt, known.provenance.stale)
        # Top-ups would leave several look-alike passages fresh, and the one that is asked for must stand out.
        # A hybrid has no top-ups, since it has no state to start one from.
        is_for_another = settings.follows_needs and needed.tokens and (needed.alike or self._geometry.is_hybrid)
        return self._prefixes.match(prompt, replace(settings, mode="full")) if is_for_another or is_unsafe else known

    def _size(self, prompt: Prompt, lookups: Sequence[Lookup], history: Move) -> PromptSize:
        on_disk = {
            lookup.key: len(lookup.span.segment) for lookup in lookups if lookup.stored and lookup.source == "disk"
        }
        return PromptSize(
            prompt=len(prompt.tokens),
            prefix=prompt.prefix,
            stored=sum(len(lookup.stored) for lookup in lookups) + len(history),
            question=len(question_of(prompt, self._geometry.max_model_len)[0]),
            disk_bytes=sum(self._keys.shape(tokens).file_bytes for tokens in on_disk.values()),
            layers=self._geometry.layers,
            edges=len(edge_positions(lookups, self.profile.edges)),
            needed=_needed(prompt, stored_positions(lookups)),
            settled=int(np.count_nonzero(~history.stale)),
        )

    def refresh_rates(self) -> None:
        """For idle time, on any thread. `auto` reads nothing from a disk that seems slow, so it never learns better."""
        if self._disk_passed_over:
            self.rates.disk_bytes_per_second = read_rate(self._store.disk.root)
            self._disk_passed_over = False


def stored_positions(lookups: Sequence[Lookup]) -> Iterator[int]:
    return (at for lookup in lookups for at in lookup.stored)


def _with_history(prompt: Prompt, lookups: Sequence[Lookup], history: Move) -> tuple[Prompt, list[Lookup], Move]:
    """Gives each token one source. A span that its conversation has computed takes that KV, and others their own."""
    settled, stored = np.zeros((2, len(prompt.tokens)), dtype=bool)
    settled[history.targets[~history.stale]] = True
    lookups = [replace(one, used=False) if settled[one.span.positions].all() else one for one in lookups]
    stored[list(stored_positions(lookups))] = True
    if history := history.where(~history.due & ~stored[history.targets]):
        first, end = int(history.targets.min()), max(prompt.history.stop, int(history.targets.max()) + 1)
        # An exact prefix takes a pass of its own, which is not worth it for less than a block.
        prefix = min(prompt.prefix, first) if prompt.spans or first - prompt.prefix < BLOCK_TOKENS else first
        passages = tuple(passage for passage in prompt.needs.passages if not settled[passage].all())
        needs = Needs(passages, prompt.needs.alike and bool(passages))
        prompt = replace(prompt, prefix=prefix, history=range(prompt.history.start, end), needs=needs)
    return prompt, lookups, history


def _needed_whole(prompt: Prompt) -> Prompt:
    """A hybrid recomputes no part of a span without the rest."""
    spans = [span.positions for span in prompt.spans]
    touched = (
        span for one in prompt.needs.passages for span in spans if span.start < one.stop and one.start < span.stop
    )
    return replace(prompt, needs=replace(prompt.needs, passages=tuple(dict.fromkeys(touched))))


def _needed(prompt: Prompt, among: Iterable[int]) -> Needed:
    return Needed(len(set(prompt.needs.positions).intersection(among)), prompt.needs.alike)
