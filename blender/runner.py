"""The one runner: chosen rows go through the layers at their true positions, reading and writing the pool.

Precompute, probe, blend and decode are each a loop of `write` and `advance` over rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from blender.kernels.interface import PrefillMetadata
from blender.kvcache.block_table import BlockTable, SlotMapping, store_kv
from blender.kvcache.pool import Pool
from blender.models.model import Model
from blender.work import Work


class ForwardBatch:
    """What rows do in a layer whichever sequences they belong to."""

    def __init__(
        self, model: Model, pool: Pool, tokens: Tensor, slot_mapping: SlotMapping, *, int8: bool = False
    ) -> None:
        self._model, self._pool, self.slot_mapping, self._int8 = model, pool, slot_mapping, int8
        self._state = model.embed(tokens)
        self._order = torch.arange(len(tokens), device=model.kernels.device)

    def project(self, layer: int) -> Tensor:
        """The rows' KV for a layer, free of position: [planes, kv_heads, rows, width]."""
        return self._model.layers[layer].attention.kv(self._state, self._int8)

    def write(self, layer: int) -> Tensor:
        """Puts what `project` gives in the pool, and returns it."""
        kv = self.project(layer)
        store_kv(self._pool, layer, kv, self.slot_mapping)
        return kv

    def queries(self, layer: int) -> Tensor:
        """[heads, rows, width], rotated."""
        weights = self._model.layers[layer]
        free = weights.attention.queries(self._state, self._int8)
        if weights.rotation is None:
            return free.contiguous()
        queries = free.new_empty(free.shape)
        self._model.kernels.store_kv(
            free[None], queries[None, None], self._order, (weights.rotation, self.slot_mapping.positions)
        )
        return queries

    def absorb(self, layer: int, attended: Tensor) -> None:
        """Ends a layer with the attention's output, [rows, heads * value width], and the feed-forward half."""
        weights = self._model.layers[layer]
        weights.attention.absorb(attended, self._state, self._int8)
        weights.feed_forward(self._state, self._int8)

    def logits(self) -> Tensor:
        """[rows, vocabulary], in float32."""
        logits, cap = self._model.head(self._state).float(), self._model.logit_cap
        return cap * (logits / cap).tanh() if cap else logits


class PrefillBatch(ForwardBatch):
    """Rows of one sequence."""

    def __init__(
        self,
        model: Model,
        cache: BlockTable,
        tokens: Tensor,
        positions: Tensor,
        *,
        int8: bool = False,
        int8_attention: bool = False,
        in_place: int = 0,
    ) -> None:
        """tokens, positions: [rows] on the CPU, with positions ascending.

        Rows before the position `in_place` write to the cache's blocks even if others share them.
        """
        self._cache, self.positions, self._end = cache, positions, int(positions[-1]) + 1
        cache.reserve(max(int(positions[0]), in_place), self._end)
        super().__init__(model, cache.pool, tokens, cache.slot_mapping(positions), int8=int8)
        self._firsts: dict[int | None, Tensor] = {}
        self._int8_attention = int8_attention

    def keep(self, rows: Tensor | slice) -> None:
        """Drops all other rows from here on. The last one must stay."""
        self._state, self.positions, self._firsts = self._state[rows], self.positions[rows], {}
        self.slot_mapping = SlotMapping(
            self.slot_mapping.positions[rows], tuple(slots[rows] for slots in self.slot_mapping.slots)
        )
        self._order = self._order[: len(self.positions)]

    def advance(self, layer: int, key_mask: Tensor | None = None) -> None:
        """Takes the rows through the rest of a layer. key_mask: [positions], true for those that they must not see."""
        self.absorb(layer, self.attend(layer, self.queries(layer), key_mask))

    def attend(
        self, layer: int, queries: Tensor, key_mask: Tensor | None = None, peaks: Tensor | None = None
    ) -> Tensor:
        """queries: [heads, rows, width], of the last so many rows."""
        kernels, window = self._model.kernels, self._model.geometry.specs[layer].sliding_window
        if window not in self._firsts:
            self._firsts[window] = (self.slot_mapping.positions - (window or self._end) + 1).clamp_(min=0)
        first, last = self._firsts[window], self.slot_mapping.positions
        if (rows := queries.shape[1]) < last.shape[0]:
            first, last = first[-rows:], last[-rows:]
        key_mask = None if key_mask is None else key_mask.to(kernels.device)
        metadata = PrefillMetadata(
            self._cache.table(layer), first, last, self._end, key_mask, self._int8_attention and rows > 1
        )
        return kernels.attend(queries, self._pool.pages[layer], metadata, self._model.layers[layer].scoring, peaks)

    def attend_and_score(self, layer: int, queries: Tensor, key_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The attention's output, and each position's highest attention weight over heads and rows: [positions]."""
        peaks = torch.zeros(self._model.geometry.specs[layer].kv_heads, self._end, device=self._model.kernels.device)
        return self.attend(layer, queries, key_mask, peaks), peaks.amax(0)

    def finish(self, outputs: int) -> Tensor:
        """After the last layer's `write`: the logits of the last `outputs` rows, on the CPU. No others go on."""
        if not outputs:
            return torch.empty(0)
        self.keep(slice(-outputs, None))
        self.advance(len(self._model.layers) - 1)
        return self.logits().cpu()


def extend(model: Model, cache: BlockTable, tokens: Sequence[int], start: int, *, outputs: int = 1) -> Work[Tensor]:
    """Runs consecutive tokens from position `start` in exact arithmetic. Returns logits: [outputs, vocabulary]."""
    end = start + len(tokens)
    if end > model.geometry.max_model_len:
        raise ValueError(f"position {end} is past the model's window")
    rows = PrefillBatch(model, cache, torch.tensor(tokens), torch.arange(start, end))
    last = len(model.layers) - 1
    for layer in range(last):
        rows.write(layer)
        rows.advance(layer)
        yield None
    rows.write(last)
    return rows.finish(outputs)
