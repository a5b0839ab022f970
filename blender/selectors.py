"""The ways to score stored tokens. The best-scored ones are recomputed."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from blender.context import Context
from blender.probe import probe_digests, probe_full_view
from blender.profile import Profile
from blender.settings import SelectorName
from storage.segment import DIGEST_PARTS, layer_parts


class Selector(Protocol):
    def first_parts(self) -> list[str]:
        """What to read from the segment files ahead of the layers."""
        return []

    def score(self, context: Context) -> Tensor:
        """[prompt tokens]. Only stored tokens' scores count."""


@dataclass(frozen=True)
class FullView(Selector):
    """After ProphetKV: the question's attention over all stored KV, in all layers."""

    def score(self, context: Context) -> Tensor:
        return probe_full_view(context).mean(0)


@dataclass(frozen=True)
class Digest(Selector):
    """After QCFuse: the question's attention in the scoring layers, having seen only digests on the way there."""

    scoring_layers: tuple[int, ...]

    def first_parts(self) -> list[str]:
        return [*DIGEST_PARTS, *(layer_parts(layer, 1)[0] for layer in sorted(self.scoring_layers))]

    def score(self, context: Context) -> Tensor:
        return probe_digests(context, self.scoring_layers).mean(0)


@dataclass(frozen=True)
class Deviation(Selector):
    """After CacheBlend: how far fresh values are from stored ones in the first layer that depends on the context."""

    def score(self, context: Context) -> Tensor:
        layer, length = min(1, context.model.geometry.layers - 1), len(context.stored)
        rows = context.rows(context.stored | context.fresh)
        for earlier in range(layer):
            rows.write(earlier)
            rows.advance(earlier)
        context.place(layer)
        stored = context.cache.read(layer, length)[-1].float()
        rows.write(layer)
        context.exact_layers = layer + 1
        return (context.cache.read(layer, length)[-1] - stored).square().sum((0, 2)).cpu()


@dataclass(frozen=True)
class Leading(Selector):
    """After EPIC: each segment's first tokens."""

    def score(self, context: Context) -> Tensor:
        scores = torch.zeros(len(context.stored))
        for span in context.prompt.spans:
            scores[span.positions.start : span.positions.stop] = 1 / torch.arange(1, len(span.positions) + 1)
        return scores


def make_selector(name: SelectorName, profile: Profile) -> Selector:
    selectors: dict[SelectorName, Selector] = {
        "full-view": FullView(),
        "digest": Digest(profile.scoring_layers),
        "deviation": Deviation(),
        "leading": Leading(),
    }
    return selectors[name]


def best_tokens(scores: Tensor, stored: Tensor, count: int) -> Tensor:
    """scores, stored: [prompt tokens]. The result is true for the `count` best-scored stored tokens."""
    order = scores.nan_to_num().masked_fill(~stored, -torch.inf).argsort(descending=True, stable=True)
    return torch.zeros_like(stored).index_fill_(0, order[:count], True)
