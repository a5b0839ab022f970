"""What is left of a prompt behind its cached prefix, and how that is to be computed."""

from collections.abc import Sequence
from dataclasses import dataclass

from blender.kvcache.moving import Move
from blender.kvcache.prefix_cache import PrefixMatch
from blender.method.planning import TopUp
from blender.prompt import Lookup, Prompt
from blender.settings import BlendPlan, BlendSettings


@dataclass(frozen=True)
class Remainder:
    whole: Prompt
    settings: BlendSettings
    known: PrefixMatch
    prompt: Prompt
    """Without what is known."""
    lookups: Sequence[Lookup]
    history: Move
    plan: BlendPlan | None
    """For the stored KV and the history. None computes them."""
    top_up: TopUp | None
    too_alike: bool = False
    """Whether no cheap blend is safe."""

    @property
    def reusable(self) -> int:
        return sum(len(lookup.stored) for lookup in self.lookups) + len(self.history)

    @property
    def reused(self) -> int:
        return self.reusable - self.plan.recomputed(self.reusable) if self.plan else 0

    @property
    def rows(self) -> int:
        """How many tokens go through the model."""
        return len(self.prompt.tokens) - self.known.tokens - self.reused + (self.top_up.tokens if self.top_up else 0)

    @property
    def reason(self) -> str:
        """Why it goes this way, for the user."""
        mode = self.settings.mode
        reasons = {
            "The request asked for full prefill.": self.settings.is_exact,
            "The passages look alike, and no cheap blend is safe for this question.": self.too_alike and self.lookups,
            "The request asked for blending.": mode == "blend" and self.reused,
            "Blending was predicted to be quicker than full prefill.": self.reused,
            "The prefix cache had KV that was blended for an earlier request.": self.known.provenance.plan,
            "The prompt has no known segment.": not self.whole.spans,
            "The prefix cache had the KV of all segments.": not self.lookups,
            "The segments have no stored KV yet.": not self.reusable,
            "The ratio left no token to reuse.": self.plan,
        }
        return next(filter(reasons.get, reasons), "Full prefill was predicted to be as quick as blending.")
