"""Decides how a prompt gets to its first token. `make_plan` has the whole decision, and changes nothing."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from blender.kvcache.block_table import GONE
from blender.kvcache.moving import Move
from blender.kvcache.prefix_cache import PrefixMatch, Provenance
from blender.method.costs import PromptSize, Rates
from blender.method.digests import digest_layers
from blender.method.facts import Caches, Facts, Start
from blender.method.plan import Plan, Reason, Recompute, Shortcuts, stored_positions
from blender.method.policy import MOST_TIME, Needed, TopUp, choose_blend, choose_top_up, why_unsafe
from blender.method.probe import question_of
from blender.method.selectors import Selector, make_selector
from blender.models.model import Geometry
from blender.profile import Edges, Profile
from blender.prompt import Lookup, Needs, Prompt
from blender.settings import PROBES, BlendPlan, BlendSettings, TokenSelectorName
from blender.specs import BLOCK_TOKENS
from storage.kv.disk import read_rate


class Planner:
    """Gives `make_plan` the caches' facts, and the profile and the rates as they are now."""

    def __init__(self, geometry: Geometry, profile: Profile, caches: Caches, rates: Rates) -> None:
        self.profile, self.rates, self.caches = profile, rates, caches
        self._geometry = geometry
        self._disk_passed_over = False

    def plan(
        self, prompt: Prompt, settings: BlendSettings, again: Provenance | None = None, damaged: Collection[str] = ()
    ) -> Plan:
        """`again` is of an earlier prefill to do alike. The `damaged` segments count as misses."""
        if again and again.is_exact:
            settings = replace(settings, mode="full")
        facts = self.caches.facts(prompt, settings, again, damaged)
        plan = make_plan(prompt, settings, facts, self._geometry, self.profile, self.rates, again)
        if plan.preload:
            self._disk_passed_over = True
        return plan

    def look_up(self, prompt: Prompt) -> list[Lookup]:
        return self.caches.look_up(prompt)

    def selector(self, name: TokenSelectorName, prompt: Prompt) -> Selector:
        return make_selector(name, self.profile, self._geometry, prompt)

    def refresh_rates(self) -> None:
        """For idle time, on any thread. `auto` reads nothing from a disk that seems slow, so it never learns better."""
        if self._disk_passed_over:
            self.rates.disk_bytes_per_second = read_rate(self.caches.store.disk.root)
            self._disk_passed_over = False


@dataclass(frozen=True)
class _Sources:
    """What is left of a prompt behind its cached prefix, and the KV that could serve it. No token has two sources."""

    rest: Prompt
    lookups: Sequence[Lookup]
    history: Move

    @property
    def tokens(self) -> int:
        return sum(len(lookup.stored) for lookup in self.lookups) + len(self.history)

    @property
    def needed(self) -> Needed:
        return _needed(self.rest, stored_positions(self.lookups))


def make_plan(
    prompt: Prompt,
    settings: BlendSettings,
    facts: Facts,
    geometry: Geometry,
    profile: Profile,
    rates: Rates,
    again: Provenance | None = None,
) -> Plan:
    """`again` is of an earlier prefill to do alike."""
    unsafe = None if again and again.plan else why_unsafe(prompt, settings, profile)
    plan_from = partial(_plan_from, prompt, settings, facts, geometry, profile, rates, again, unsafe)
    if unsafe or not _may_start_blended(prompt, settings, facts, geometry, again):
        return plan_from(facts.exact)
    plan = plan_from(facts.blended)
    saves_too_little = plan.rows > MOST_TIME * (len(prompt.tokens) - facts.exact.prefix.tokens)
    if settings.mode == "auto" and not again and saves_too_little:
        return plan_from(facts.exact)
    return plan


def _plan_from(
    prompt: Prompt,
    settings: BlendSettings,
    facts: Facts,
    geometry: Geometry,
    profile: Profile,
    rates: Rates,
    again: Provenance | None,
    unsafe: Reason | None,
    start: Start,
) -> Plan:
    known = start.prefix
    rest = prompt.after(known.tokens)
    sources = _with_history(_Sources(rest, _behind(facts.lookups, rest), Move()), Move() if unsafe else start.history)
    if geometry.is_hybrid:
        sources = replace(sources, rest=_needed_whole(sources.rest))
    size = _size(sources, facts, geometry, profile)

    blend, preload = None, []
    if again:
        blend = again.plan
    elif not unsafe:
        blend = choose_blend(settings, size, sources.needed, profile, rates)
        if not blend and choose_blend(settings, replace(size, disk_bytes=0), sources.needed, profile, rates):
            preload = [lookup for lookup in sources.lookups if lookup.source == "disk"]
    top_up = _top_up(prompt, settings, known, geometry, profile)

    reused = sources.tokens - blend.recomputed(sources.tokens) if blend else 0
    reason = _reason(prompt, settings, known, sources, unsafe, blend, reused)
    top_up_tokens = top_up.tokens if top_up else 0
    recompute = None
    if blend and reused:
        recompute = _recompute(blend, sources.tokens - reused + top_up_tokens, sources, known, top_up, profile)
        # Shortcuts are calibrated with the profile's ratio, on segments alone.
        if settings.leaves_ratio_open and not (settings.added or sources.history or top_up):
            recompute = replace(recompute, shortcuts=_shortcuts(recompute, sources.rest.needs, geometry, profile))
    elif top_up:
        blend = top_up.plan
        recompute = _recompute(blend, top_up_tokens, _Sources(sources.rest, [], Move()), known, top_up, profile)
    return Plan(
        whole=prompt,
        known=known,
        rest=sources.rest,
        lookups=sources.lookups,
        history=sources.history if reused else Move(),
        reused=reused,
        recompute=recompute,
        blend=blend if recompute else known.provenance.plan or blend,
        rows=len(prompt.tokens) - known.tokens - reused + top_up_tokens,
        reason=reason,
        preload=preload,
    )


def _may_start_blended(
    prompt: Prompt, settings: BlendSettings, facts: Facts, geometry: Geometry, again: Provenance | None
) -> bool:
    stale = facts.blended.prefix.provenance.stale
    worth_of_exact = BLOCK_TOKENS if settings.mode == "auto" and not again else 0
    if facts.blended.prefix.tokens <= facts.exact.prefix.tokens + worth_of_exact:
        return False
    if again:  # what later requests have made of its prefix must not change its answer
        return np.array_equal(stale, again.stale[again.stale < len(prompt.tokens) - 1])
    # Top-ups would leave several look-alike passages fresh, and the one that is asked for must stand out.
    # A hybrid has no top-ups, since it has no state to start one from.
    needed = _needed(prompt, stale)
    return not (settings.follows_needs and needed.tokens and (needed.alike or geometry.is_hybrid))


def _behind(lookups: Sequence[Lookup], rest: Prompt) -> list[Lookup]:
    """Those of the rest's spans, of which the first may have lost its start to the prefix."""
    last = lookups[len(lookups) - len(rest.spans) :]
    return [
        Lookup(span, lookup.key, lookup.source if span.matched else "miss")
        for span, lookup in zip(rest.spans, last, strict=True)
    ]


def _with_history(sources: _Sources, history: Move) -> _Sources:
    """A span that its conversation has computed takes that KV, and other spans their own."""
    rest = sources.rest
    in_history = np.zeros(len(rest.tokens), dtype=bool)
    in_history[history.targets[~history.stale]] = True
    lookups = [replace(one, used=False) if in_history[one.span.positions].all() else one for one in sources.lookups]
    stored = np.zeros_like(in_history)
    stored[list(stored_positions(lookups))] = True
    history = history.where(~history.recompute & ~stored[history.targets])
    if not history:
        return _Sources(rest, lookups, history)
    first = int(history.targets.min())
    end = max(rest.history.stop, int(history.targets.max()) + 1)
    # An exact prefix takes a pass of its own, which is not worth it for less than a block.
    prefix = min(rest.prefix, first) if rest.spans or first - rest.prefix < BLOCK_TOKENS else first
    passages = tuple(passage for passage in rest.needs.passages if not in_history[passage].all())
    needs = Needs(passages, rest.needs.alike and bool(passages))
    return _Sources(replace(rest, prefix=prefix, history=range(rest.history.start, end), needs=needs), lookups, history)


def _needed_whole(prompt: Prompt) -> Prompt:
    """A hybrid recomputes no part of a span without the rest."""
    spans = [span.positions for span in prompt.spans]
    touched = (
        span for one in prompt.needs.passages for span in spans if span.start < one.stop and one.start < span.stop
    )
    return replace(prompt, needs=replace(prompt.needs, passages=tuple(dict.fromkeys(touched))))


def _needed(prompt: Prompt, among: Iterable[int]) -> Needed:
    return Needed(len(set(prompt.needs.positions).intersection(among)), prompt.needs.alike)


def _size(sources: _Sources, facts: Facts, geometry: Geometry, profile: Profile) -> PromptSize:
    rest = sources.rest
    on_disk = {lookup.key for lookup in sources.lookups if lookup.stored and lookup.source == "disk"}
    return PromptSize(
        prompt=len(rest.tokens),
        prefix=rest.prefix,
        stored=sources.tokens,
        question=len(question_of(rest, geometry.max_model_len)[0]),
        disk_bytes=sum(facts.file_bytes[key] for key in on_disk),
        layers=geometry.layers,
        edges=len(_edge_positions(sources.lookups, profile.edges)),
        history=int(np.count_nonzero(~sources.history.stale)),
    )


def _edge_positions(lookups: Sequence[Lookup], edges: Edges) -> list[int]:
    """Of the stored tokens at the start and the end of each span."""
    ends = ((one.stored[: edges.start], one.stored[edges.start :][::-1][: edges.end]) for one in lookups)
    return [at for first, last in ends for at in (*first, *last)]


def _top_up(
    prompt: Prompt, settings: BlendSettings, known: PrefixMatch, geometry: Geometry, profile: Profile
) -> TopUp | None:
    """A prompt that is sent again has no new question, and a top-up has to read all layers of the prefix."""
    if known.tokens == len(prompt.tokens) - 1 or GONE in known.blocks or geometry.is_hybrid:
        return None
    stale = known.provenance.stale
    return choose_top_up(settings, len(stale), _needed(prompt, stale), profile)


def _recompute(
    blend: BlendPlan, count: int, sources: _Sources, known: PrefixMatch, top_up: TopUp | None, profile: Profile
) -> Recompute:
    needs = sources.rest.needs if blend.by_passage else Needs()
    has_stored_kv = any(lookup.stored for lookup in sources.lookups)
    moved = sources.history.targets
    return Recompute(
        count=count,
        edges=_edge_positions(sources.lookups, profile.edges) if blend.ratio else [],
        passages=needs.passages,
        # The other scorers need stored KV. Without any, there is only the cache to see.
        scorer=blend.selector if has_stored_kv else "full-view",
        in_cache=np.union1d(known.provenance.stale, moved) if top_up else moved,
        # The tokens that other scorers take are unusual ones, so their error says little about the rest.
        shifts_others=(profile.shift or needs.alike) and blend.selector in PROBES,
    )


def _shortcuts(recompute: Recompute, needs: Needs, geometry: Geometry, profile: Profile) -> Shortcuts:
    if needs.alike:  # a look-alike has to see the others of its form, in every layer, to be told from them
        return Shortcuts(profile.share_separators)
    last_layer = None
    if profile.recompute_layers and not recompute.shifts_others:  # the shift needs their error in every layer
        last_layer = profile.recompute_layers - 1
    return Shortcuts(profile.share_separators, digest_layers(geometry, profile.first_digest_layer), last_layer)


def _reason(
    prompt: Prompt,
    settings: BlendSettings,
    known: PrefixMatch,
    sources: _Sources,
    unsafe: Reason | None,
    blend: BlendPlan | None,
    reused: int,
) -> Reason:
    """The first that holds."""
    if settings.added and (sources.lookups or sources.history):
        return Reason.AUDITS
    if settings.is_exact and not settings.added:
        return Reason.ASKED_FOR_FULL
    if unsafe and sources.lookups:
        return unsafe
    if reused and settings.mode == "blend":
        return Reason.ASKED_FOR_BLEND
    if reused:
        return Reason.MOVED if sources.history else Reason.QUICKER
    if known.provenance.plan:
        return Reason.BLENDED_PREFIX
    if not prompt.spans:
        return Reason.NO_SEGMENT
    if not sources.lookups:
        return Reason.ALL_IN_PREFIX
    if not sources.tokens:
        return Reason.NOT_STORED
    if blend:
        return Reason.NOTHING_LEFT
    return Reason.TOO_ALIKE if settings.follows_needs and sources.needed.alike else Reason.NO_QUICKER
