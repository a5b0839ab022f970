"""KVCOMPUTE: a segment's KV and digests, computed behind the lead-in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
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
        fits = len(group) < _MOST_SEGMENTS and sum(map(length, [*group, segment])) <= SEGMENT_TOKENS
        if group and not fits:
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
        self._start = start
        self._shape = shape
        self._form = form
        self._encoded_kv: dict[int, Tensor] = {}
        self._peaks: list[Tensor] = []  # for each of those layers, the most attention that each token has got

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        self.write(layer, kv)
        queries = self.rotated(layer, queries)
        if kv is not None:
            count = self._shape.tokens
            instruction = queries[:, count:].contiguous()
            _, peaks = self.scored_attention(layer, instruction)
            self._peaks.append(peaks[self._start : self._start + count])
            self._encoded_kv[layer] = self._form.encode(layer, kv[:, :, :count])
        if layer < len(self._shape.layers) - 1:
            return self.attention(layer, queries)
        return self.stop()

    def segment(self) -> SegmentKV:
        """The result, once the rows have been through the layers."""
        scores = torch.stack(self._peaks).cpu()
        scores[:, :_ALWAYS_IN_DIGEST] = torch.inf
        best = scores.argsort(descending=True, stable=True)[:, : self._shape.digest_tokens]
        segment = SegmentKV.blank(self._shape)
        segment.digest_tokens[list(self._encoded_kv)] = best.sort().values.int()
        for layer, kv in self._encoded_kv.items():
            segment.layer(layer).copy_(kv)
        return segment


@dataclass(frozen=True)
class _LeadIn:
    cache: BlockTable
    tokens: int


class Precomputer:
    """Computes every segment's KV, whoever stores it. It has a small pool of its own, and runs one pass at a time."""

    def __init__(self, form: StoredForm, segment_keys: SegmentKeys, profile: Profile) -> None:
        self.form = form
        self.profile = profile
        self._model = form.model
        self._segment_keys = segment_keys
        self._instruction = form.model.tokenizer.encode(segment_keys.recipe.instruction).ids
        self._lead_in: _LeadIn | None = None

    def compute(self, *segments: Sequence[int]) -> Work[list[SegmentKV]]:
        """They are one of the groups that `in_passes` makes."""
        if self._lead_in is None:
            self._lead_in = yield from self._run_lead_in(room=SEGMENT_TOKENS)
        lead_in = self._lead_in
        total = sum(map(len, segments))
        if total > 2 * SEGMENT_TOKENS:  # a run that could not be cut needs a larger pool
            lead_in = yield from self._run_lead_in(room=total)
        with ExitStack() as stack:
            caches = [stack.enter_context(lead_in.cache.fork(lead_in.tokens)) for _ in segments]
            batch = [
                _SegmentRows(
                    cache,
                    start=lead_in.tokens,
                    tokens=[*segment, *self._instruction],
                    shape=self._segment_keys.shape(len(segment)),
                    form=self.form,
                    profile=self.profile,
                )
                for cache, segment in zip(caches, segments, strict=True)
            ]
            yield from Runner(total + len(batch) * len(self._instruction)).run(*batch)
        return [rows.segment() for rows in batch]

    def _run_lead_in(self, room: int) -> Work[_LeadIn]:
        """Computes the lead-in in a new pool, which has room behind it for segments of so many tokens in all."""
        tokens = self._lead_in_tokens()
        config = KVCacheConfig(self._model)
        overhead = _MOST_SEGMENTS * (len(self._instruction) + 2 * BLOCK_TOKENS)
        blocks = config.blocks_to_hold(len(tokens) + room + overhead) + 2 * _MOST_SEGMENTS * config.state_blocks
        cache = BlockTable(Pool(config, blocks))
        if tokens:
            yield from extend(cache, tokens, 0, outputs=0)
        return _LeadIn(cache, len(tokens))

    def _lead_in_tokens(self) -> list[int]:
        """The lead-in as the start of a user's message, in at most a quarter of the model's window."""
        text = self._segment_keys.recipe.lead_in.strip()
        if not text:
            return []
        tokenizer = self._model.tokenizer
        header = tokenizer.render_undated([{"role": "user", "content": text}]).partition(text)[0]
        # A word after the blank line makes it come out as the tokens that it has inside a prompt.
        tokens = tokenizer.encode(f"{header}{text}\n\nA", controls=True).ids[:-1]
        return tokens[: self._model.geometry.max_model_len // 4]
