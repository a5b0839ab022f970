"""QCOMPUTE: runs the question over stored KV, and scores each token by the highest attention that it gets.

The question never sees a token that has no KV yet.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.functional import pad

from blender.method.context import Context, ContextRows
from blender.models.model import Geometry
from blender.prompt import LEAD_TOKENS, Prompt
from blender.work import Work


def question_of(prompt: Prompt, max_model_len: int) -> tuple[Tensor, Tensor]:
    """Where the question's tokens are in the prompt, and the positions that they are probed at: [rows] each.

    The lead could not see the segments from where it stands, so for the probe it moves behind them.
    """
    room = min(LEAD_TOKENS, max_model_len - len(prompt.tokens))
    taken = prompt.question(room)
    lead_tokens = min(room, len(prompt.lead))
    lead_positions = range(prompt.tail_start, prompt.tail_start + lead_tokens)
    tail_positions = [at + lead_tokens for at in taken[lead_tokens:]]
    return torch.tensor(taken), torch.tensor([*lead_positions, *tail_positions])


def seeing_layers(geometry: Geometry, tokens: int) -> tuple[int, ...]:
    """The layers that see so many tokens back, or if none does, those that see the furthest.

    Any other would score the early passages 0, and give the late ones all of its attention.
    """
    windows = {layer: min(geometry.specs[layer].sliding_window or tokens, tokens) for layer in geometry.attending}
    widest = max(windows.values(), default=0)
    return tuple(layer for layer, window in windows.items() if window == widest)


class FullViewProbe(ContextRows):
    """The question's rows, which see all stored KV and stop at the last scoring layer."""

    def __init__(self, context: Context, scoring_layers: Collection[int]) -> None:
        taken, positions = question_of(context.prompt, context.model.geometry.max_model_len)
        super().__init__(context, taken, positions)
        # The lead pushes the question so many positions past the prompt's end.
        self._overhang = int(positions[-1]) + 1 - len(context.fresh)
        self._visible = pad(~context.fresh, (0, self._overhang)).index_fill(0, positions, True)
        self._key_mask = ~self._visible.to(self.pool.device)
        self._scoring_layers = scoring_layers
        self._last_layer = max(scoring_layers)
        self._scores: list[Tensor] = []

    def run(self) -> Work[Tensor]:
        """[scoring layers, prompt tokens], in layer order."""
        yield from self.context.runner.run(self)
        return torch.stack(self._scores)[:, : len(self.context.stored)].cpu()

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        self.write(layer, kv)
        self.context.place(layer)
        if layer not in self._scoring_layers:
            return self.attention(layer, self.rotated(layer, queries), self._key_mask)
        attended, peaks = self.scored_attention(layer, self.rotated(layer, queries), self._key_mask)
        self._scores.append(peaks)
        return attended if layer < self._last_layer else self.stop()


class DigestProbe(FullViewProbe):
    """On its way from layer to layer, the question sees only the stored tokens' digests, or else a sliding window."""

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        self.write(layer, kv)
        self.context.place(layer)
        queries = self.rotated(layer, queries)
        if layer in self._scoring_layers:
            _, peaks = self.scored_attention(layer, queries, self._key_mask)
            self._scores.append(peaks)
        if layer == self._last_layer:
            return self.stop()
        if self.model.geometry.specs[layer].sliding_window:
            return self.attention(layer, queries, self._key_mask)
        left_out = self.context.stored & ~self.context.in_digests(layer)
        seen = self._visible & ~pad(left_out, (0, self._overhang))
        return self.attention_among(layer, queries, seen, len(self.positions))
