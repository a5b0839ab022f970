"""The one runner: chosen rows go through the layers at their true positions, reading and writing a cache.

Precompute, probe, blend and decode are each a loop of `write` and `advance` over a `Rows`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from blender.kernels.interface import Sight
from blender.model.cache import KVCache
from blender.model.model import Model

Pulse = Callable[[], None]
"""Called once a layer. It shows that the work is alive, and raises to cancel it."""

_MLP_ROWS = 1536  # bounds the widest temporary, whatever the prompt's length


def no_pulse() -> None:
    """For work that nobody watches."""


class Rows:
    def __init__(
        self, model: Model, cache: KVCache, tokens: Tensor, positions: Tensor, pulse: Pulse, *, int8: bool = False
    ) -> None:
        """tokens, positions: [rows], with positions ascending."""
        self._model, self._cache, self._pulse, self._int8 = model, cache, pulse, int8
        self.positions = positions.to(model.kernels.device)
        self._state = model.embedding[tokens.to(model.kernels.device)].to(model.kernels.activations)

    def project(self, layer: int) -> Tensor:
        """The rows' KV for a layer, free of position: [2, kv_heads, rows, head_dim]."""
        self._pulse()
        weights, geometry = self._model.layers[layer], self._model.geometry
        kv = weights.keys_values(self._state, int8=self._int8)
        kv = kv.view(-1, 2, geometry.kv_heads, geometry.head_dim).permute(1, 2, 0, 3)
        if weights.key_norm:
            kv[0] = weights.key_norm(kv[0])
        return kv

    def write(self, layer: int) -> Tensor:
        """Puts what `project` gives in the cache, and returns it."""
        kv = self.project(layer)
        self._cache.place(layer, kv, self.positions)
        return kv

    def keep(self, rows: Tensor | slice) -> None:
        """Drops all other rows from here on."""
        self._state, self.positions = self._state[rows], self.positions[rows]

    def advance(self, layer: int, hidden: Tensor | None = None) -> None:
        """Takes the rows through the rest of a layer. hidden: [positions], true for those that they must not see."""
        self.absorb(layer, self._attend(layer, hidden, None, slice(None)))

    def attend_and_score(
        self, layer: int, hidden: Tensor | None = None, rows: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """The attention's output, and each position's highest attention weight over heads and rows: [positions]."""
        peaks = torch.zeros(self._model.geometry.kv_heads, int(self.positions[-1]) + 1, device=self.positions.device)
        return self._attend(layer, hidden, peaks, rows), peaks.amax(0).cpu()

    def absorb(self, layer: int, attended: Tensor) -> None:
        """Ends a layer with the attention's output, [rows, heads * head_dim], and the MLP."""
        weights = self._model.layers[layer]
        weights.output(attended, onto=self._state, int8=self._int8)
        for state in self._state.split(_MLP_ROWS):
            weights.down(weights.gate_up(state, int8=self._int8), onto=state, int8=self._int8)

    def _attend(self, layer: int, hidden: Tensor | None, peaks: Tensor | None, rows: slice) -> Tensor:
        weights, geometry, kernels = self._model.layers[layer], self._model.geometry, self._model.kernels
        positions = self.positions[rows]
        free = weights.queries(self._state[rows], int8=self._int8)
        free = free.view(-1, geometry.heads, geometry.head_dim).transpose(0, 1)
        if weights.query_norm:
            free = weights.query_norm(free)
        queries, order = free.new_empty(free.shape), torch.arange(len(positions), device=kernels.device)
        kernels.place(free, queries, order, (self._model.rotation, positions))
        window = weights.sliding_window
        first = (positions - window + 1).clamp_(min=0) if window else torch.zeros_like(positions)
        sight = Sight(first, positions, None if hidden is None else hidden.to(kernels.device))
        keys, values = self._cache.kv[layer].unbind()
        return kernels.attend(queries, keys, values, sight, weights.scale, peaks)

    def finish(self, outputs: int) -> Tensor:
        """After the last layer's `write`: float32 logits of the last `outputs` rows, the only ones taken further."""
        if not outputs:
            return torch.empty(0)
        self.keep(slice(-outputs, None))
        self.advance(len(self._model.layers) - 1)
        return self._model.head(self._state).float().cpu()


def extend(
    model: Model, cache: KVCache, tokens: Sequence[int], start: int, pulse: Pulse = no_pulse, *, outputs: int = 1
) -> Tensor:
    """Runs consecutive tokens from position `start` in exact arithmetic. Returns logits: [outputs, vocabulary]."""
    end = start + len(tokens)
    if end > model.geometry.window:
        raise ValueError(f"position {end} is past the model's window")
    cache.reserve(end)
    rows = Rows(model, cache, torch.tensor(tokens), torch.arange(start, end), pulse)
    last = len(model.layers) - 1
    for layer in range(last):
        rows.write(layer)
        rows.advance(layer)
    rows.write(last)
    return rows.finish(outputs)
