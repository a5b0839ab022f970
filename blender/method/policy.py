"""The planner's figures: when `auto` may blend, and how much is recomputed."""

from dataclasses import dataclass

from blender.method.costs import PromptSize, Rates, blend_seconds, exact_seconds
from blender.method.plan import Reason
from blender.profile import RATIO_DIGITS, Profile
from blender.prompt import Prompt
from blender.settings import PROBES, BlendPlan, BlendSettings
from blender.specs import BLOCK_TOKENS

MOST_TIME = 0.5  # of exact prefill's. A blend that saves less is not worth its risk.
# Times the profile's ratio, what the best-scored tokens get beside the passages that are taken whole.
_BESIDE = 0.5
_BESIDE_ALIKE = 2
_ENOUGH_BESIDE = 0.15  # of the context. More keeps no more answers.
_TOKENS_BESIDE_SEVERAL = 250  # A question that joins ordinary passages loses answers with fewer.


@dataclass(frozen=True)
class Needed:
    """Of the tokens that are open to recomputing, those in passages that the question needs whole."""

    tokens: int = 0
    alike: bool = False
    several: bool = False
    """Whether the question needs more than one passage."""


@dataclass(frozen=True)
class TopUp:
    """A new question's share of recomputation, among the stale tokens of a prefix that was blended for another."""

    plan: BlendPlan
    tokens: int


def why_not_to_blend(prompt: Prompt, settings: BlendSettings, profile: Profile) -> Reason | None:
    """Why `auto` must not blend this prompt, if there is a reason. A request's own ratio is its own risk."""
    if settings.mode != "auto" or settings.ratio is not None:
        return None
    selector = settings.selector or "passages"
    context_tokens = sum(len(span.positions) for span in prompt.spans)
    if not profile.ratios:
        return Reason.MODEL_UNMEASURED
    if not profile.has_measured(selector):
        return Reason.SELECTOR_UNMEASURED
    if profile.ratio(selector, context_tokens) == 1:
        return Reason.OVER_BUDGET
    return None


def plan_of(settings: BlendSettings, profile: Profile, stored: int, needed: Needed, history: int = 0) -> BlendPlan:
    """Fills in the selector and the ratio, if the request left them open.

    `stored` counts the tokens that are open to recomputing. Of those, `history` were computed in their conversation,
    and the profile's ratio is not for them.
    """
    token_selector = settings.selector if settings.selector != "passages" else None
    scorer = token_selector or profile.selector
    if settings.ratio is not None:
        return BlendPlan(scorer, settings.ratio, by_passage=settings.by_passage)
    stale_share = 1 - history / max(stored, 1)
    if token_selector:
        ratio = stale_share * profile.ratio(scorer, stored)
        return BlendPlan(scorer, min(1, ratio + settings.added))
    least = profile.ratio("passages", stored)
    beside = _BESIDE * least
    if needed.alike:
        beside = max(beside, min(_BESIDE_ALIKE * least, _ENOUGH_BESIDE), profile.alike_ratio)
    elif needed.several:
        beside = max(beside, min(_TOKENS_BESIDE_SEVERAL / max(stored, 1), _ENOUGH_BESIDE))
    needed_share = needed.tokens / max(stored, 1)
    ratio = max(stale_share * least, round(needed_share + stale_share * beside, RATIO_DIGITS))
    return BlendPlan(scorer, min(1, ratio + settings.added), by_passage=True)


def choose_top_up(settings: BlendSettings, stale: int, needed: Needed, profile: Profile) -> TopUp | None:
    """Beyond the passages that the question needs, `auto` spends a block at most, and what audits have added."""
    plan = plan_of(settings, profile, stale, needed)
    follows_question = plan.by_passage or plan.selector in PROBES
    if not follows_question:
        return None
    most = stale
    if settings.mode == "auto":
        most = BLOCK_TOKENS + round(settings.added * stale)
        if plan.by_passage:
            most += needed.tokens
    tokens = min(plan.recomputed(stale), most)
    return TopUp(plan, tokens) if tokens > 0 else None


def choose_blend(
    settings: BlendSettings, size: PromptSize, needed: Needed, profile: Profile, rates: Rates
) -> BlendPlan | None:
    """None stands for exact prefill."""
    if settings.mode == "full":
        return None
    plan = plan_of(settings, profile, size.stored, needed, size.history)
    if settings.mode == "blend":
        return plan
    if size.stored > 0 and blend_seconds(plan, size, profile, rates) < MOST_TIME * exact_seconds(size, rates):
        return plan
    return None
