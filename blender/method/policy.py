"""The planner's figures: when `auto` may blend, and how much is recomputed."""

from dataclasses import dataclass

from blender.method.costs import PromptSize, Rates, blend_seconds
from blender.method.plan import Reason
from blender.profile import RATIO_DIGITS, Profile
from blender.prompt import Prompt
from blender.settings import PROBES, BlendPlan, BlendSettings
from blender.specs import BLOCK_TOKENS

MOST_TIME = 0.5  # of exact prefill's. A blend that saves less is not worth its risk.
# Times the profile's ratio, what the best-scored tokens get beside the passages that are taken whole.
_BESIDE, _BESIDE_ALIKE = 0.5, 2
_ENOUGH_BESIDE_ALIKE = 0.15  # of the context. More keeps no more answers.


@dataclass(frozen=True)
class Needed:
    """Of the tokens that are open to recomputing, those in passages that the question needs whole."""

    tokens: int = 0
    alike: bool = False


@dataclass(frozen=True)
class TopUp:
    """A new question's share of recomputation, among the stale tokens of a prefix that was blended for another."""

    plan: BlendPlan
    tokens: int


def why_unsafe(prompt: Prompt, settings: BlendSettings, profile: Profile) -> Reason | None:
    """Why `auto` must not blend this prompt, if there is a reason. A request's own ratio is its own risk."""
    if settings.mode != "auto" or settings.ratio is not None:
        return None
    selector, context = settings.selector or "passages", sum(len(span.positions) for span in prompt.spans)
    if not profile.ratios:
        return Reason.MODEL_UNMEASURED
    if not profile.has_measured(selector):
        return Reason.SELECTOR_UNMEASURED
    if profile.ratio(selector, context) == 1:
        return Reason.OVER_BUDGET
    return None


def plan_of(settings: BlendSettings, profile: Profile, stored: int, needed: Needed, history: int = 0) -> BlendPlan:
    """Fills in what the request left open."""
    named = settings.selector if settings.selector != "passages" else None
    scorer = named or profile.selector
    if settings.ratio is not None:
        return BlendPlan(scorer, settings.ratio, settings.by_passage)
    share = 1 - history / max(stored, 1)
    if named:
        return BlendPlan(scorer, min(1, share * profile.ratio(scorer, stored) + settings.added))
    least = profile.ratio("passages", stored)
    beside = _BESIDE * least
    if needed.alike:
        beside = max(beside, min(_BESIDE_ALIKE * least, _ENOUGH_BESIDE_ALIKE), profile.alike_ratio)
    ratio = max(share * least, round(needed.tokens / max(stored, 1) + share * beside, RATIO_DIGITS))
    return BlendPlan(scorer, min(1, ratio + settings.added), by_passage=True)


def choose_top_up(settings: BlendSettings, stale: int, needed: Needed, profile: Profile) -> TopUp | None:
    """Beyond the passages that the question needs, `auto` spends a block at most, and what audits have added."""
    plan = plan_of(settings, profile, stale, needed)
    most = BLOCK_TOKENS + needed.tokens * plan.by_passage + round(settings.added * stale)
    most = most if settings.mode == "auto" else stale
    tokens, heeds_question = min(plan.recomputed(stale), most), plan.by_passage or plan.selector in PROBES
    return TopUp(plan, tokens) if tokens and heeds_question else None


def choose_blend(
    settings: BlendSettings, work: PromptSize, needed: Needed, profile: Profile, rates: Rates
) -> BlendPlan | None:
    """None stands for exact prefill."""
    if settings.mode == "full":
        return None
    plan = plan_of(settings, profile, work.stored, needed, work.history)
    if settings.mode == "blend":
        return plan
    limit = MOST_TIME * rates.compute_seconds(work.prompt - work.prefix, (work.prompt + work.prefix) / 2)
    return plan if work.stored and blend_seconds(plan, work, profile, rates) < limit else None
