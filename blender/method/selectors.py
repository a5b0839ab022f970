"""The ways to score stored tokens. The best-scored ones are recomputed."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from blender.method.context import Context, ContextRows
from blender.method.probe import DigestProbe, FullViewProbe, seeing_layers
from blender.models.model import Geometry
from blender.profile import Profile
from blender.prompt import LEAD_TOKENS, Prompt
from blender.settings import TokenSelectorName
from blender.work import Work


class Selector(Protocol):
    def score(self, context: Context) -> Work[Tensor]:
        """[prompt tokens]. Only stored and stale tokens' scores count."""


@dataclass(frozen=True)
class FullView(Selector):
    """After ProphetKV: the question's attention over all stored KV, averaged over layers."""

    layers: tuple[int, ...]

    def score(self, context: Context) -> Work[Tensor]:
        return (yield from FullViewProbe(context, self.layers).run()).mean(0)


@dataclass(frozen=True)
class Digest(Selector):
    """After QCFuse: the question's attention in the scoring layers, having seen only digests on the way there."""

    scoring_layers: tuple[int, ...]

    def score(self, context: Context) -> Work[Tensor]:
        return (yield from DigestProbe(context, self.scoring_layers).run()).mean(0)


@dataclass(frozen=True)
class Deviation(Selector):
    """After CacheBlend: how far fresh values are from stored ones in the first layer that depends on the context."""

    def score(self, context: Context) -> Work[Tensor]:
        yield from context.runner.run(rows := _DeviationRows(context, (context.stored | context.fresh).nonzero()[:, 0]))
        return rows.scores


class _DeviationRows(ContextRows):
    scores: Tensor

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        if layer < min(1, self.model.geometry.cached_layers - 1):
            return super().attend(layer, queries, kv)
        context, length = self.context, len(self.context.stored)
        context.place(layer)
        stored = context.cache.read(layer, length)[-1].float()
        self.write(layer, kv)
        context.exact_layers = layer + 1
        self.scores = (context.cache.read(layer, length)[-1] - stored).square().sum((0, 2)).cpu()
        return self.stop()


@dataclass(frozen=True)
class Leading(Selector):
    """After EPIC: each segment's first tokens."""

    def score(self, context: Context) -> Work[Tensor]:
        yield None
        scores = torch.zeros(len(context.stored))
        for span in context.prompt.spans:
            scores[span.positions.start : span.positions.stop] = 1 / torch.arange(1, len(span.positions) + 1)
        return scores


def make_selector(name: TokenSelectorName, profile: Profile, geometry: Geometry, prompt: Prompt) -> Selector:
    """A scoring layer whose sliding window hides a passage gives way to the nearest layer that sees them all."""
    first = prompt.prefix if prompt.spans else 0
    seeing = seeing_layers(geometry, len(prompt.tokens) + min(len(prompt.lead), LEAD_TOKENS) - first)
    scoring = [layer for layer in profile.scoring_layers if layer in seeing]
    for blind in sorted(set(profile.scoring_layers) - set(seeing)):
        scoring += sorted(set(seeing) - set(scoring), key=lambda layer: (abs(layer - blind), layer))[:1]
    depth = profile.probe_layers or geometry.layers
    selectors: dict[TokenSelectorName, Selector] = {
        "full-view": FullView(tuple(layer for layer in seeing if layer < depth) or seeing[:1]),
        "digest": Digest(tuple(scoring)),
        "deviation": Deviation(),
        "leading": Leading(),
    }
    return selectors[name]
