"""Chooses how a request reaches its first token: exact prefill, or blending with which selector and ratio."""

from dataclasses import dataclass

from blender.method.costs import Rates
from blender.profile import Profile
from blender.prompt import Prompt
from blender.settings import PROBES, BlendPlan, BlendSettings, TokenSelectorName
from blender.specs import BLOCK_TOKENS

# A prediction must beat the safer choice by this much, which covers its error and the cost of placing KV.
_MARGIN = 0.8
_MOST_NEEDED = 0.5  # of the context. Past it, a blend among look-alikes saves too little for its risk.
# Times the profile's ratio, what the best-scored tokens get beside the passages that are taken whole.
_BESIDE_ORDINARY, _BESIDE_ALIKE = 0.5, 2

TOO_ALIKE = "The passages look alike, and no cheap blend is safe for this question."


@dataclass(frozen=True)
class Needed:
    """Of the tokens that are open to recomputing, those in passages that the question needs whole."""

    tokens: int = 0
    alike: bool = False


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
    needed: Needed = Needed()
    settled: int = 0
    """The stored tokens that are history, and were computed there. The profile's ratio is not for them."""


@dataclass(frozen=True)
class TopUp:
    """A new question's share of recomputation, among the stale tokens of a prefix that was blended for another."""

    plan: BlendPlan
    tokens: int


def why_unsafe(prompt: Prompt, settings: BlendSettings, profile: Profile) -> str | None:
    """Why `auto` must not blend this prompt, if there is a reason. A request's own ratio is its own risk."""
    if settings.mode != "auto" or settings.ratio is not None:
        return None
    selector, context = settings.selector or "passages", sum(len(span.positions) for span in prompt.spans)
    if not profile.ratios:
        return "Blending has not been measured on this model yet."
    if not profile.has_measured(selector):
        return f"The selector {selector} has not been measured on this model. Give a ratio, or calibrate it."
    if profile.ratio(selector, context) == 1:
        return "No blend met the quality budget on this model."
    needs_most = len(prompt.needs.positions) > _MOST_NEEDED * context
    if settings.by_passage and prompt.needs.alike and (needs_most or profile.alike_ratio == 1):
        return TOO_ALIKE
    return None


def plan_of(
    settings: BlendSettings,
    profile: Profile,
    stored: int,
    needed: Needed,
    scorer: TokenSelectorName | None = None,
    settled: int = 0,
) -> BlendPlan:
    """Fills in what the request left open."""
    named = settings.selector if settings.selector != "passages" else None
    scorer = named or scorer or profile.selector
    if settings.ratio is not None:
        return BlendPlan(scorer, settings.ratio, settings.by_passage)
    share = 1 - settled / max(stored, 1)
    if named:
        return BlendPlan(scorer, min(1, share * profile.ratio(scorer, stored) + settings.added))
    least = profile.ratio("passages" if scorer == profile.selector else scorer, stored)
    beside = max(_BESIDE_ALIKE * least, profile.alike_ratio) if needed.alike else _BESIDE_ORDINARY * least
    ratio = max(share * least, round(needed.tokens / max(stored, 1) + share * beside, 3))
    return BlendPlan(scorer, min(1, ratio + settings.added), by_passage=True)


def choose_top_up(settings: BlendSettings, stale: int, needed: Needed, profile: Profile) -> TopUp | None:
    """Beyond the passages that the question needs, `auto` spends a block at most, and what audits have added."""
    plan = plan_of(settings, profile, stale, needed)
    most = BLOCK_TOKENS + needed.tokens * plan.by_passage + round(settings.added * stale)
    most = most if settings.mode == "auto" else stale
    tokens, heeds_question = min(plan.recomputed(stale), most), plan.by_passage or plan.selector in PROBES
    return TopUp(plan, tokens) if tokens and heeds_question else None


def choose_plan(settings: BlendSettings, work: PromptSize, profile: Profile, rates: Rates) -> BlendPlan | None:
    """None stands for exact prefill."""

    def plan_for(scorer: TokenSelectorName | None) -> BlendPlan:
        return plan_of(settings, profile, work.stored, work.needed, scorer, work.settled)

    def seconds(plan: BlendPlan) -> float:
        return _blend_seconds(plan, work, profile, rates)

    if settings.mode == "full":
        return None
    plan = plan_for(None)
    if settings.mode == "blend":
        return plan
    limit = _MARGIN * rates.compute_seconds(work.prompt - work.prefix, (work.prompt + work.prefix) / 2)
    probes = [name for name in PROBES if settings.ratio is not None or profile.has_measured(name)]
    quickest = min([plan, *map(plan_for, probes)], key=seconds)
    plan = quickest if seconds(quickest) < _MARGIN * seconds(plan) or seconds(plan) >= limit else plan
    return plan if work.stored and seconds(plan) < limit else None


def _blend_seconds(plan: BlendPlan, work: PromptSize, profile: Profile, rates: Rates) -> float:
    rows = work.prompt - work.prefix
    load = work.disk_bytes / rates.disk_bytes_per_second
    # Scoring goes over the keys a second time.
    probe = rates.compute_seconds(work.question, 2 * work.prompt) if plan.ratio else 0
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
