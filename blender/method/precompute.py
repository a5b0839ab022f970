"""KVCOMPUTE: a segment's KV and digests, computed behind the lead-in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor

from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.kvcache.segment_keys import SegmentKeys
from blender.kvcache.stored_form import StoredForm
from blender.profile import Profile
from blender.runner import PrefillRows, Runner, extend
from blender.specs import BLOCK_TOKENS
from blender.work import Work
from storage.kv.segment import SegmentKV, SegmentShape

T = TypeVar("T")

SEGMENT_TOKENS = 512
_MOST_SEGMENTS = 8  # in a pass
_ALWAYS_IN_DIGEST = 4


def in_passes(segments: Iterable[T], length: Callable[[T], int]) -> Iterator[list[T]]:
    """Consecutive ones that can share a pass, which then takes no longer than that of one full segment."""
    group: list[T] = []
    for segment in segments:
        if group and (len(group) == _MOST_SEGMENTS or sum(map(length, [*group, segment])) > SEGMENT_TOKENS):
            yield group
            group = []
        group.append(segment)
    if group:
        yield group


class _SegmentRows(PrefillRows):
    """A segment, and the instruction whose attention picks its digests."""

    def __init__(
        self,
        cache: BlockTable,
        start: int,
        tokens: Sequence[int],
        shape: SegmentShape,
        form: StoredForm,
        profile: Profile,
    ) -> None:
        super().__init__(cache, torch.tensor(tokens), torch.arange(start, start + len(tokens)), **profile.arithmetic)
        self._start, self._shape, self._form = start, shape, form
        self._kv: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        self.write(layer, kv)
        queries, count = self.rotated(layer, queries), self._shape.tokens
        if kv is not None:
            peaks = self.scored_attention(layer, queries[:, count:].contiguous())[1][self._start : self._start + count]
            self._kv[layer] = self._form.encode(layer, kv[:, :, :count]), peaks
        return self.attention(layer, queries) if layer < len(self._shape.layers) - 1 else self.stop()

    def segment(self) -> SegmentKV:
        segment, scores = SegmentKV.blank(self._shape), torch.stack([peaks for _, peaks in self._kv.values()]).cpu()
        scores[:, :_ALWAYS_IN_DIGEST] = torch.inf
        chosen = scores.argsort(descending=True, stable=True)[:, : self._shape.digest_tokens].sort().values
        segment.digest_tokens[list(self._kv)] = chosen.int()
        for layer, (kv, _) in self._kv.items():
            segment.layer(layer).copy_(kv)
        return segment


class Precomputer:
    """It has a small pool of its own, and computes one pass at a time."""

    def __init__(self, form: StoredForm, segment_keys: SegmentKeys, profile: Profile) -> None:
        self.form, self.profile = form, profile
        self._model, self._segment_keys, self._recipe = form.model, segment_keys, segment_keys.recipe
        self._instruction = form.model.tokenizer.encode(self._recipe.instruction).ids
        self._behind_lead_in: tuple[BlockTable, int] | None = None

    def _run_lead_in(self, room: int = SEGMENT_TOKENS) -> Work[tuple[BlockTable, int]]:
        """A cache that holds the lead-in, in a pool with room for segments of so many tokens; and its length."""
        tokens: list[int] = []
        if lead_in := self._recipe.lead_in.strip():
            tokenizer = self._model.tokenizer
            header = tokenizer.render_undated([{"role": "user", "content": lead_in}]).partition(lead_in)[0]
            # A word after the blank line makes it come out as the tokens that it has inside a prompt.
            tokens = tokenizer.encode(f"{header}{lead_in}\n\nA", controls=True).ids[:-1]
            tokens = tokens[: self._model.geometry.max_model_len // 4]
        config, beside = KVCacheConfig(self._model), _MOST_SEGMENTS * (len(self._instruction) + 2 * BLOCK_TOKENS)
        blocks = config.blocks_to_hold(len(tokens) + room + beside) + 2 * _MOST_SEGMENTS * config.state_blocks
        cache = BlockTable(Pool(config, blocks))
        if tokens:
            yield from extend(cache, tokens, 0, outputs=0)
        return cache, len(tokens)

    def compute(self, *segments: Sequence[int]) -> Work[list[SegmentKV]]:
        """They are one of the groups that `in_passes` makes."""
        lead_in, start = self._behind_lead_in = self._behind_lead_in or (yield from self._run_lead_in())
        if (total := sum(map(len, segments))) > 2 * SEGMENT_TOKENS:  # a run that could not be cut
            lead_in, start = yield from self._run_lead_in(total)
        with ExitStack() as stack:
            caches = [stack.enter_context(lead_in.fork(start)) for _ in segments]
            shape = self._segment_keys.shape
            batch = [
                _SegmentRows(cache, start, [*tokens, *self._instruction], shape(len(tokens)), self.form, self.profile)
                for cache, tokens in zip(caches, segments, strict=True)
            ]
            yield from Runner(total + len(batch) * len(self._instruction)).run(*batch)
        return [rows.segment() for rows in batch]
