"""The one way through the model: chosen rows go through the layers at their true positions, over the pool.

Precompute, probe, blend, exact prefill and decode are each a kind of `Rows`, which says what happens at attention.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blender.kernels.interface import DeltaInputs, DeltaRule, PrefillMetadata, Runs
from blender.kvcache.block_table import BlockTable, SlotMapping, store_kv
from blender.kvcache.pool import Pool
from blender.models.model import Model
from blender.work import Work, finish

SPARE_ROWS = 256
"""Work in spare time runs no more at once, since a request that arrives waits for one layer of them."""


class Rows(ABC):
    """Tokens on their way through the layers. `layer` is the next that they meet."""

    def __init__(self, pool: Pool, tokens: Tensor, slot_mapping: SlotMapping, *, int8: bool = False) -> None:
        self.model = pool.config.model
        self.pool = pool
        self.slot_mapping = slot_mapping
        self.int8 = int8
        self.layer = 0
        self.tokens = tokens.to(pool.device)
        self.state = self.model.embed(self.tokens)
        """The hidden states: [rows, features]."""
        self.error: Exception | None = None
        self._order = torch.arange(len(tokens), device=pool.device)

    @abstractmethod
    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        """As `Batch.attend`."""

    @abstractmethod
    def through_states(self) -> Runs:
        """From which recurrent states the rows go to which."""

    def recur(self, layer: int, rule: DeltaRule, inputs: DeltaInputs) -> Tensor:
        """As `Batch.recur`."""
        first_head = self.pool.config.first_heads[layer]
        return self.model.kernels.recur(rule, inputs, self.pool.states, first_head, self.through_states())

    def pending(self) -> Future[Any] | None:
        """What the next layer has to wait for, if anything."""
        return None

    @property
    def is_done(self) -> bool:
        return self.layer == len(self.model.layers) or not self.state.shape[0]

    def stop(self) -> Tensor:
        """Drops all rows. Returns an empty tensor, for `attend` to return."""
        self.tokens = self.tokens[:0]
        self.state = self.state[:0]
        return self.state.new_empty(0)

    def write(self, layer: int, kv: Tensor | None) -> None:
        if kv is not None:
            store_kv(self.pool, layer, kv, self.slot_mapping)

    def rotated(self, layer: int, queries: Tensor) -> Tensor:
        """queries: [heads, rows, width]. The kernel that rotates and stores keys does it, with a buffer for pages."""
        attention = self.model.attending[layer]
        rotation = attention.query_rotation or attention.rotation
        if rotation is None:
            return queries.contiguous()
        rotated = queries.new_empty(queries.shape)
        slots = self._order[: queries.shape[1]]
        self.model.kernels.store_kv(queries[None], rotated[None, None], slots, (rotation, self.slot_mapping.positions))
        return rotated


class PrefillRows(Rows):
    """Rows of one sequence. Past the last layer that keeps KV, only the last `outputs` of them go on."""

    def __init__(
        self,
        cache: BlockTable,
        tokens: Tensor,
        positions: Tensor,
        outputs: int = 0,
        *,
        int8: bool = False,
        int8_attention: bool = False,
        part: range | None = None,
    ) -> None:
        """tokens, positions: [rows] on the CPU, with positions ascending.

        The rows stand for a `part` of the sequence, by default from their first to their last. Recurrent layers go
        over that part, and meet only these rows in it. Rows before it write to their blocks even if others share them.
        """
        self.cache = cache
        self.positions = positions
        self._end = int(positions[-1]) + 1
        part = part or range(int(positions[0]), self._end)
        snapshots = {at for at in cache.states.snapshots if part.start < at <= part.stop}
        self._stops = [part.start, *sorted(snapshots | {part.stop})]
        """The position of the recurrent state that the rows start from, and then of those that they write."""
        cache.reserve(max(int(positions[0]), part.start), self._end)
        cache.states.reserve(part.start, self._stops[1:])
        super().__init__(cache.pool, tokens, cache.slot_mapping(positions), int8=int8)
        self._outputs = outputs
        self._int8_attention = int8_attention
        self._firsts: dict[int | None, Tensor] = {}
        """For each size of sliding window, the first position that each row sees."""
        self._runs: Runs | None = None

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        self.write(layer, kv)
        if layer == self.model.geometry.cached_layers - 1:
            if not self._outputs:
                return self.stop()
            queries = self.keep(slice(-self._outputs, None), queries)
        return self.attention(layer, self.rotated(layer, queries))

    def through_states(self) -> Runs:
        if self._runs is None:
            ends = [*np.searchsorted(self.positions.numpy(), self._stops[1:-1]).tolist(), len(self.positions)]
            blocks = np.array(list(pairwise(self.cache.states.held[at] for at in self._stops)))
            self._runs = Runs(ends, torch.from_numpy(blocks).to(self.pool.device))
        return self._runs

    def keep(self, rows: Tensor | slice, queries: Tensor) -> Tensor:
        """Drops all other rows from here on, and returns these rows' queries. The last one must stay."""
        self.tokens = self.tokens[rows]
        self.state = self.state[rows]
        self.positions = self.positions[rows]
        self.slot_mapping = self.slot_mapping.of(rows)
        self._firsts = {}
        self._runs = None
        return queries[:, rows]

    def attention(
        self, layer: int, queries: Tensor, key_mask: Tensor | None = None, peaks: Tensor | None = None
    ) -> Tensor:
        """queries: [heads, rows, width], rotated, of the last so many rows. key_mask: [positions], true to hide one."""
        attention = self.model.attending[layer]
        window = attention.spec.sliding_window
        last = self.slot_mapping.positions
        if window not in self._firsts:
            self._firsts[window] = (last - (window or self._end) + 1).clamp_(min=0)
        first = self._firsts[window]
        rows = queries.shape[1]
        if rows < last.shape[0]:
            first, last = first[-rows:], last[-rows:]
        int8 = self._int8_attention and rows > 1
        table = self.cache.table(layer)
        metadata = PrefillMetadata(table, first=first, last=last, end=self._end, key_mask=key_mask, int8=int8)
        return self.model.kernels.attend(queries, self.pool.pages[layer], metadata, attention.scoring, peaks)

    def attention_among(self, layer: int, queries: Tensor, seen: Tensor, rows: int) -> Tensor:
        """As `attention`, in a layer without a window. The first so many rows see, and pay for, only some tokens.

        seen: [positions] on the CPU, true for those tokens, among which are the rows' own. Later rows see all.
        """
        positions = self.positions.numpy()
        is_seen = seen.numpy()[: positions[rows - 1] + 1]
        keys = np.flatnonzero(is_seen)
        last = np.concatenate([np.searchsorted(keys, positions[:rows]), positions[rows:]])
        if rows < len(positions):
            keys = np.concatenate([keys, np.flatnonzero(~is_seen), np.arange(len(is_seen), self._end)])
        last_keys = torch.from_numpy(last).to(self.pool.device)
        metadata = PrefillMetadata(
            table=self.cache.table(layer),
            first=torch.zeros_like(last_keys),
            last=last_keys,
            end=len(keys),
            int8=self._int8_attention,
            keys=torch.from_numpy(keys).to(self.pool.device),
        )
        return self.model.kernels.attend(queries, self.pool.pages[layer], metadata, self.model.attending[layer].scoring)

    def scored_attention(self, layer: int, queries: Tensor, key_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The attention's output, and each position's highest attention weight over heads and rows: [positions]."""
        peaks = torch.zeros(self.model.attending[layer].spec.kv_heads, self._end, device=self.pool.device)
        return self.attention(layer, queries, key_mask, peaks), peaks.amax(0)

    def logits(self) -> Tensor:
        """[outputs, vocabulary], on the CPU."""
        return self.model.logits(self.state).cpu() if self._outputs else torch.empty(0)


class _Together:
    """Several `Rows` as one batch, for one layer. A fault in one's attention is that one's alone."""

    def __init__(self, members: Sequence[Rows]) -> None:
        self._members = members
        self.int8 = members[0].int8
        self._join()

    def _join(self) -> None:
        """Each member's state becomes a view of the joint one, which the layer changes in place."""
        self._counts = [rows.state.shape[0] for rows in self._members]
        self.tokens = torch.cat([rows.tokens for rows in self._members])
        self.state = torch.cat([rows.state for rows in self._members])
        self._views = self.state.split(self._counts)
        for rows, view in zip(self._members, self._views, strict=True):
            rows.state = view

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        kvs = [None] * len(self._counts) if kv is None else kv.split(self._counts, 2)
        shares = zip(self._members, queries.split(self._counts, 1), kvs, strict=True)
        return self._each(partial(rows.attend, layer, its_queries, its_kv) for rows, its_queries, its_kv in shares)

    def recur(self, layer: int, rule: DeltaRule, inputs: DeltaInputs) -> Tensor:
        shares = zip(self._members, *(part.split(self._counts) for part in inputs), strict=True)
        return self._each(partial(rows.recur, layer, rule, DeltaInputs(*parts)) for rows, *parts in shares)

    def _each(self, steps: Iterable[Callable[[], Tensor]]) -> Tensor:
        """Runs a step for each member, and joins the results. Members that drop rows meanwhile are joined anew."""
        parts = []
        for rows, step in zip(self._members, steps, strict=True):
            try:
                parts.append(step())
            except Exception as error:
                rows.error = error
                parts.append(rows.stop())
        if any(rows.state is not view for rows, view in zip(self._members, self._views, strict=True)):
            self._join()
        return torch.cat(parts)


class Runner:
    """Use it from one thread. Rows that wait at the same layer share it, as long as they are within the `budget`."""

    def __init__(self, budget: int = 0) -> None:
        self.budget = budget
        self._under_way: list[Rows] = []

    def run(self, *given: Rows) -> Work[None]:
        """Takes the rows through their remaining layers, with a pause before each."""
        self._under_way += given
        try:
            for rows in given:
                while not rows.is_done:
                    yield rows.pending()
                    if not (rows.is_done or rows.pending()):  # another's turn may have taken it along
                        self._advance(rows)
                if rows.error:
                    raise rows.error
        finally:
            self._under_way = [rows for rows in self._under_way if rows not in given]

    def _advance(self, first: Rows) -> None:
        """Runs the rows' next layer, together with the others that wait at it and fit in the budget."""
        members = [first]
        room = self.budget - first.state.shape[0]
        for rows in self._under_way:
            is_beside = rows is not first and (rows.layer, rows.int8) == (first.layer, first.int8)
            if is_beside and 0 < rows.state.shape[0] <= room and not rows.pending():
                members.append(rows)
                room -= rows.state.shape[0]
        try:
            first.model.layers[first.layer](_Together(members) if len(members) > 1 else first)
        except Exception as error:
            for rows in members:
                rows.error = error
                rows.stop()
        for rows in members:
            rows.layer += 1


def extend(
    cache: BlockTable, tokens: Sequence[int], start: int, *, outputs: int = 1, runner: Runner | None = None
) -> Work[Tensor]:
    """Runs consecutive tokens from position `start` in exact arithmetic. Returns logits: [outputs, vocabulary]."""
    end = start + len(tokens)
    if end > cache.pool.config.model.geometry.max_model_len:
        raise ValueError(f"position {end} is past the model's window")
    rows = PrefillRows(cache, torch.tensor(tokens), torch.arange(start, end), outputs)
    yield from (runner or Runner()).run(rows)
    return rows.logits()


def extend_in_chunks(cache: BlockTable, tokens: Sequence[int], start: int) -> Work[None]:
    """As `extend`, for spare time."""
    for first in range(0, len(tokens), SPARE_ROWS):
        yield from extend(cache, tokens[first : first + SPARE_ROWS], start + first, outputs=0)


class ObservedRows(PrefillRows):
    """Consecutive tokens that show each layer's KV, free of position: [planes, kv_heads, tokens, width]."""

    def __init__(self, cache: BlockTable, tokens: Tensor, start: int, observe: Callable[[int, Tensor], object]) -> None:
        super().__init__(cache, tokens, torch.arange(start, start + len(tokens)))
        self._observe = observe

    def write(self, layer: int, kv: Tensor | None) -> None:
        super().write(layer, kv)
        if kv is not None:
            self._observe(layer, kv)


def observe_kv(model: Model, tokens: Tensor, observe: Callable[[int, Tensor], object]) -> None:
    """Prefills the tokens in a pool of their own, and shows each layer's KV as `ObservedRows` does."""
    cache = BlockTable.alone(model, len(tokens))
    finish(Runner().run(ObservedRows(cache, tokens, 0, observe)))
