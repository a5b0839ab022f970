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
        rows = _DeviationRows(context, (context.stored | context.fresh).nonzero()[:, 0])
        yield from context.runner.run(rows)
        return rows.scores


class _DeviationRows(ContextRows):
    """All tokens, which stop in the second layer and leave their fresh KV in both."""

    scores: Tensor

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        if layer < min(1, self.model.geometry.cached_layers - 1):
            return super().attend(layer, queries, kv)
        context = self.context
        length = len(context.stored)
        context.place(layer)
        stored_values = context.cache.read(layer, length)[-1].float()
        self.write(layer, kv)
        context.exact_layers = layer + 1
        fresh_values = context.cache.read(layer, length)[-1]
        self.scores = (fresh_values - stored_values).square().sum((0, 2)).cpu()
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
    match name:
        case "full-view":
            seeing = _layers_that_see_all(geometry, prompt)
            depth = profile.probe_layers or geometry.layers
            layers = tuple(layer for layer in seeing if layer < depth)
            return FullView(layers or seeing[:1])
        case "digest":
            return Digest(_scoring_layers(profile, _layers_that_see_all(geometry, prompt)))
        case "deviation":
            return Deviation()
        case "leading":
            return Leading()


def _layers_that_see_all(geometry: Geometry, prompt: Prompt) -> tuple[int, ...]:
    """Those in which the probed question sees back to the first passage."""
    first = prompt.prefix if prompt.spans else 0
    end = len(prompt.tokens) + min(len(prompt.lead), LEAD_TOKENS)
    return seeing_layers(geometry, end - first)


def _scoring_layers(profile: Profile, seeing: tuple[int, ...]) -> tuple[int, ...]:
    """The profile's. One whose sliding window hides a passage gives way to the nearest layer that sees them all."""
    scoring = [layer for layer in profile.scoring_layers if layer in seeing]
    for blind in sorted(set(profile.scoring_layers) - set(seeing)):
        unused = [layer for layer in seeing if layer not in scoring]
        if unused:
            scoring.append(min(unused, key=lambda layer: (abs(layer - blind), layer)))
    return tuple(scoring)
