"""Chooses how a request reaches its first token: exact prefill, or blending with which selector and ratio."""

from dataclasses import dataclass

from blender.method.costs import Rates
from blender.profile import Profile
from blender.settings import PROBES, BlendPlan, BlendSettings, SelectorName
from blender.specs import BLOCK_TOKENS

# A prediction must beat the safer choice by this much, which covers its error and the cost of placing KV.
_MARGIN = 0.8


@dataclass(frozen=True)
class PromptSize:
    """A request's size in tokens, and the bytes of its KV that are not in memory."""

    prompt: int
    prefix: int
    stored: int
    """In segments and in moved history."""
    question: int
    disk_bytes: int
    layers: int
    edges: int = 0
    """The stored tokens that any ratio above 0 recomputes."""


@dataclass(frozen=True)
class TopUp:
    """A new question's share of recomputation, among the stale tokens of a prefix that was blended for another."""

    plan: BlendPlan
    tokens: int


def choose_top_up(settings: BlendSettings, stale: int, profile: Profile) -> TopUp | None:
    """`auto` spends a block at most, so that it costs little more than a plain prefix cache."""
    plan = _plan(settings, settings.selector or profile.selector, stale, profile)
    tokens = min(plan.recomputed(stale), BLOCK_TOKENS if settings.mode == "auto" else stale)
    return TopUp(plan, tokens) if tokens and plan.selector in PROBES else None  # other selectors ignore the question


def _plan(settings: BlendSettings, selector: SelectorName, stored: int, profile: Profile) -> BlendPlan:
    return BlendPlan(selector, profile.ratio(selector, stored) if settings.ratio is None else settings.ratio)


def choose_plan(settings: BlendSettings, work: PromptSize, profile: Profile, rates: Rates) -> BlendPlan | None:
    """None stands for exact prefill."""

    def plan_for(selector: SelectorName) -> BlendPlan:
        return _plan(settings, selector, work.stored, profile)

    def seconds(plan: BlendPlan) -> float:
        return _blend_seconds(plan, work, profile, rates)

    if settings.mode == "full":
        return None
    plan = plan_for(settings.selector or profile.selector)
    if settings.mode == "blend":
        return plan
    limit = _MARGIN * rates.compute_seconds(work.prompt - work.prefix, (work.prompt + work.prefix) / 2)
    if settings.selector is None:
        quickest = min([plan, *map(plan_for, PROBES)], key=seconds)
        plan = quickest if seconds(quickest) < _MARGIN * seconds(plan) or seconds(plan) >= limit else plan
    return plan if work.stored and seconds(plan) < limit else None


def _blend_seconds(plan: BlendPlan, work: PromptSize, profile: Profile, rates: Rates) -> float:
    rows = work.prompt - work.prefix
    load = work.disk_bytes / rates.disk_bytes_per_second
    probe = rates.compute_seconds(work.question, 2 * work.prompt)  # scoring goes over the keys a second time
    one_full_layer = rates.compute_seconds(rows, (work.prompt + work.prefix) / 2) / work.layers
    # The chosen tokens may all lie late in the prompt, where attention costs most.
    chosen = rows - work.stored + max(plan.ratio * work.stored, work.edges if plan.ratio else 0)
    blend = rates.compute_seconds(chosen, work.prompt - chosen / 2) + profile.full_layers * one_full_layer
    match plan.selector:
        case "full-view":  # the blend can start only when the probe has had its layers
            depth = min(1, (profile.probe_layers or work.layers) / work.layers)
            return max(depth * max(load, probe) + blend, load)
        case "digest":
            ahead = load * (profile.digest_share + len(profile.scoring_layers) / (2 * work.layers))
            return ahead + max(load, probe + blend)
        case "deviation":
            return max(load, 1.2 * one_full_layer + blend)
        case "leading":
            return max(load, blend)
