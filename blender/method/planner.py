"""Decides how a prompt gets to its first token. `make_plan` has the whole decision, and changes nothing."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from blender.kvcache.block_table import GONE
from blender.kvcache.moving import Move
from blender.kvcache.prefix_cache import PrefixMatch, Provenance
from blender.method.costs import PromptSize, Rates
from blender.method.digests import digest_layers
from blender.method.facts import Caches, Facts, Start
from blender.method.plan import Plan, Reason, Recompute, Shortcuts, stored_positions
from blender.method.policy import MOST_TIME, Needed, TopUp, choose_blend, choose_top_up, why_not_to_blend
from blender.method.probe import question_of
from blender.method.selectors import Selector, make_selector
from blender.models.model import Geometry
from blender.profile import Profile
from blender.prompt import Lookup, Needs, Prompt
from blender.settings import PROBES, BlendPlan, BlendSettings, TokenSelectorName
from blender.specs import BLOCK_TOKENS
from storage.kv.disk import read_rate


class Planner:
    """Gives `make_plan` the caches' facts, and the profile and the rates as they are now."""

    def __init__(self, geometry: Geometry, profile: Profile, caches: Caches, rates: Rates) -> None:
        self.profile = profile
        self.rates = rates
        self.caches = caches
        self._geometry = geometry
        self._disk_passed_over = False

    def plan(
        self, prompt: Prompt, settings: BlendSettings, replay: Provenance | None = None, damaged: Collection[str] = ()
    ) -> Plan:
        """The segments whose keys are in `damaged` count as misses.

        `replay` is the provenance of this prompt's earlier prefill, as when a preempted answer resumes. The plan then
        repeats that one's choices, so that the answer goes on from the same KV.
        """
        if replay and replay.is_exact:
            settings = replace(settings, mode="full")
        facts = self.caches.facts(prompt, settings, replay, damaged)
        plan = make_plan(prompt, settings, facts, self._geometry, self.profile, self.rates, replay)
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


@dataclass(frozen=True)
class _Inputs:
    """All that a plan is made from."""

    prompt: Prompt
    settings: BlendSettings
    facts: Facts
    geometry: Geometry
    profile: Profile
    rates: Rates
    replay: Provenance | None
    veto: Reason | None
    """Why the profile does not let `auto` blend this prompt, if it does not."""

    @property
    def may_choose(self) -> bool:
        """Whether it is up to the planner to weigh a blend against exact prefill."""
        return self.settings.mode == "auto" and not self.replay


def make_plan(
    prompt: Prompt,
    settings: BlendSettings,
    facts: Facts,
    geometry: Geometry,
    profile: Profile,
    rates: Rates,
    replay: Provenance | None = None,
) -> Plan:
    """Plans from the blended prefix if that is allowed and worth it, and else from the exact one.

    `replay` is as for `Planner.plan`.
    """
    replays_blend = replay is not None and replay.plan is not None
    inputs = _Inputs(
        prompt=prompt,
        settings=settings,
        facts=facts,
        geometry=geometry,
        profile=profile,
        rates=rates,
        replay=replay,
        veto=None if replays_blend else why_not_to_blend(prompt, settings, profile),
    )
    if inputs.veto or not _may_start_blended(inputs):
        return _plan_from(facts.exact, inputs)
    plan = _plan_from(facts.blended, inputs)
    exact_rows = len(prompt.tokens) - facts.exact.prefix.tokens
    if inputs.may_choose and plan.rows > MOST_TIME * exact_rows:
        return _plan_from(facts.exact, inputs)
    return plan


def _may_start_blended(inputs: _Inputs) -> bool:
    """Whether the cached prefix that was blended for an earlier request can serve this one."""
    prefix = inputs.facts.blended.prefix
    stale = prefix.provenance.stale
    worth_of_exact = BLOCK_TOKENS if inputs.may_choose else 0
    if prefix.tokens <= inputs.facts.exact.prefix.tokens + worth_of_exact:
        return False
    if inputs.replay:  # what later requests have made of its prefix must not change its answer
        stale_before = inputs.replay.stale
        return np.array_equal(stale, stale_before[stale_before < len(inputs.prompt.tokens) - 1])
    needed = _needed(inputs.prompt, stale)
    if not inputs.settings.follows_needs or needed.tokens == 0:
        return True
    # Top-ups would leave several look-alike passages fresh, and the one that is asked for must stand out.
    # A hybrid has no top-ups, since it has no state to start one from.
    return not needed.alike and not inputs.geometry.is_hybrid


def _plan_from(start: Start, inputs: _Inputs) -> Plan:
    """The plan for what is left of the prompt behind this cached prefix."""
    known = start.prefix
    sources = _sources_behind(start, inputs)
    blend, preload = _blend_or_preload(sources, inputs)
    top_up = _top_up(known, inputs)
    top_up_tokens = top_up.tokens if top_up else 0
    reused = sources.tokens - blend.recomputed(sources.tokens) if blend else 0

    if blend and reused:
        blended_with: BlendPlan | None = blend
        count = sources.tokens - reused + top_up_tokens
        recompute = _recompute(blend, count, sources, known, top_up, inputs.profile)
        # Shortcuts are calibrated with the profile's ratio, on segments alone.
        has_profile_ratio = inputs.settings.leaves_ratio_open and not inputs.settings.added
        if has_profile_ratio and not sources.history and not top_up:
            recompute = replace(recompute, shortcuts=_shortcuts(recompute, sources.rest.needs, inputs))
    elif top_up:
        blended_with = top_up.plan
        no_sources = _Sources(sources.rest, lookups=[], history=Move())
        recompute = _recompute(top_up.plan, top_up_tokens, no_sources, known, top_up, inputs.profile)
    else:
        blended_with = known.provenance.plan or blend
        recompute = None
    return Plan(
        prompt=inputs.prompt,
        known=known,
        rest=sources.rest,
        lookups=sources.lookups,
        history=sources.history if reused else Move(),
        reused=reused,
        recompute=recompute,
        blended_with=blended_with,
        rows=len(inputs.prompt.tokens) - known.tokens - reused + top_up_tokens,
        reason=_reason(inputs, known, sources, blend, reused),
        preload=preload,
    )


def _sources_behind(start: Start, inputs: _Inputs) -> _Sources:
    rest = inputs.prompt.after(start.prefix.tokens)
    history = Move() if inputs.veto else start.history
    sources = _one_source_each(rest, _lookups_of(rest, inputs.facts.lookups), history)
    if inputs.geometry.is_hybrid:
        return replace(sources, rest=_needing_whole_spans(sources.rest))
    return sources


def _lookups_of(rest: Prompt, lookups: Sequence[Lookup]) -> list[Lookup]:
    """Those of the rest's spans, of which the first may have lost its start to the prefix."""
    last = lookups[len(lookups) - len(rest.spans) :]
    return [
        Lookup(span, lookup.key, source=lookup.source if span.matched else "miss")
        for span, lookup in zip(rest.spans, last, strict=True)
    ]


def _one_source_each(rest: Prompt, lookups: Sequence[Lookup], history: Move) -> _Sources:
    """A span that its conversation has computed takes that KV, and other spans their stored KV."""
    in_history = np.zeros(len(rest.tokens), dtype=bool)
    in_history[history.targets[~history.stale]] = True
    lookups = [replace(lookup, used=False) if in_history[lookup.span.positions].all() else lookup for lookup in lookups]
    stored = np.zeros_like(in_history)
    stored[list(stored_positions(lookups))] = True
    history = history.where(~history.recompute & ~stored[history.targets])
    if not history:
        return _Sources(rest, lookups, history)

    first_moved = int(history.targets.min())
    history_end = max(rest.history.stop, int(history.targets.max()) + 1)
    # An exact prefix takes a pass of its own, which is not worth it for less than a block.
    extends_prefix = not rest.spans and first_moved - rest.prefix >= BLOCK_TOKENS
    prefix = first_moved if extends_prefix else min(rest.prefix, first_moved)
    passages = tuple(passage for passage in rest.needs.passages if not in_history[passage].all())
    needs = Needs(passages, alike=rest.needs.alike and bool(passages))
    rest = replace(rest, prefix=prefix, history=range(rest.history.start, history_end), needs=needs)
    return _Sources(rest, lookups, history)


def _needing_whole_spans(prompt: Prompt) -> Prompt:
    """Widens each needed passage to the spans that it overlaps, since a hybrid recomputes no part of a span alone."""
    overlapped = [
        span.positions
        for passage in prompt.needs.passages
        for span in prompt.spans
        if span.positions.start < passage.stop and passage.start < span.positions.stop
    ]
    return replace(prompt, needs=replace(prompt.needs, passages=tuple(dict.fromkeys(overlapped))))


def _needed(prompt: Prompt, among: Iterable[int]) -> Needed:
    """How many of the positions `among` lie in passages that the question needs."""
    positions = set(prompt.needs.positions).intersection(among)
    return Needed(tokens=len(positions), alike=prompt.needs.alike, several=prompt.needs.are_several)


def _blend_or_preload(sources: _Sources, inputs: _Inputs) -> tuple[BlendPlan | None, list[Lookup]]:
    """The blend of these sources, if there is to be one; else the segments to preload, if only the disk is too slow."""
    if inputs.replay:
        return inputs.replay.plan, []
    if inputs.veto:
        return None, []
    size = _size(sources, inputs)
    needed = sources.needed
    blend = choose_blend(inputs.settings, size, needed, inputs.profile, inputs.rates)
    if blend:
        return blend, []
    if choose_blend(inputs.settings, replace(size, disk_bytes=0), needed, inputs.profile, inputs.rates):
        return None, [lookup for lookup in sources.lookups if lookup.source == "disk"]
    return None, []


def _size(sources: _Sources, inputs: _Inputs) -> PromptSize:
    rest = sources.rest
    on_disk = {lookup.key for lookup in sources.lookups if lookup.stored and lookup.source == "disk"}
    question, _ = question_of(rest, inputs.geometry.max_model_len)
    return PromptSize(
        prompt=len(rest.tokens),
        prefix=rest.prefix,
        stored=sources.tokens,
        question=len(question),
        disk_bytes=sum(inputs.facts.file_bytes[key] for key in on_disk),
        layers=inputs.geometry.layers,
        history=int(np.count_nonzero(~sources.history.stale)),
    )


def _top_up(known: PrefixMatch, inputs: _Inputs) -> TopUp | None:
    """What this question recomputes inside the cached prefix, if that was blended for another."""
    if known.tokens == len(inputs.prompt.tokens) - 1:  # the same prompt has no new question
        return None
    if GONE in known.blocks or inputs.geometry.is_hybrid:  # a top-up has to read all layers of the prefix
        return None
    stale = known.provenance.stale
    return choose_top_up(inputs.settings, len(stale), _needed(inputs.prompt, stale), inputs.profile)


def _recompute(
    blend: BlendPlan, count: int, sources: _Sources, known: PrefixMatch, top_up: TopUp | None, profile: Profile
) -> Recompute:
    needs = sources.rest.needs if blend.by_passage else Needs()
    has_stored_kv = any(lookup.stored for lookup in sources.lookups)
    moved = sources.history.targets
    return Recompute(
        count=count,
        passages=needs.passages,
        # The other scorers need stored KV. Without any, there is only the cache to see.
        scorer=blend.selector if has_stored_kv else "full-view",
        in_cache=np.union1d(known.provenance.stale, moved) if top_up else moved,
        # The tokens that other scorers take are unusual ones, so their error says little about the rest.
        shifts_others=(profile.shift or needs.alike) and blend.selector in PROBES,
    )


def _shortcuts(recompute: Recompute, needs: Needs, inputs: _Inputs) -> Shortcuts:
    """Those of the profile's that suit this blend."""
    profile = inputs.profile
    # A look-alike has to see the others of its form, in every layer, to be told from them. So do passages to be joined.
    if needs.alike or needs.are_several:
        return Shortcuts(shares_separators=profile.share_separators)
    last_layer = None
    if profile.recompute_layers and not recompute.shifts_others:  # the shift needs their error in every layer
        last_layer = profile.recompute_layers - 1
    return Shortcuts(
        shares_separators=profile.share_separators,
        digest_layers=digest_layers(inputs.geometry, profile.first_digest_layer),
        last_layer=last_layer,
    )


def _reason(inputs: _Inputs, known: PrefixMatch, sources: _Sources, blend: BlendPlan | None, reused: int) -> Reason:
    """What the user is told: the first of these that holds."""
    settings = inputs.settings
    if settings.added and (sources.lookups or sources.history):
        return Reason.AUDITS
    if settings.is_exact and not settings.added:
        return Reason.ASKED_FOR_FULL
    if inputs.veto and sources.lookups:
        return inputs.veto
    if reused and settings.mode == "blend":
        return Reason.ASKED_FOR_BLEND
    if reused:
        return Reason.MOVED if sources.history else Reason.QUICKER
    if known.provenance.plan:
        return Reason.BLENDED_PREFIX
    if not inputs.prompt.spans:
        return Reason.NO_SEGMENT
    if not sources.lookups:
        return Reason.ALL_IN_PREFIX
    if not sources.tokens:
        return Reason.NOT_STORED
    if blend:
        return Reason.NOTHING_LEFT
    if settings.follows_needs and sources.needed.alike:
        return Reason.TOO_ALIKE
    return Reason.NO_QUICKER
