"""KVCOMPUTE: a segment's KV and digests, computed behind the lead-in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blender.errors import ModelError
from blender.kvcache.block_table import BlockTable
from blender.kvcache.segment_keys import SegmentKeys
from blender.kvcache.stored_form import from_stored, to_stored
from blender.models.model import Geometry, Model
from blender.runner import PrefillBatch, extend
from blender.specs import BLOCK_TOKENS
from blender.tokenizer.tokenizer import Tokenizer
from blender.work import Work
from storage.kv.quantization import decode
from storage.kv.segment import SegmentKV

SEGMENT_TOKENS = 512
_TRIAL_TEXT = "The ferry leaves the north pier at six, unless fog closes the harbour."
_ALWAYS_IN_DIGEST = 4
_MOST_LOST = 0.25  # int8 loses a few hundredths


def trial_tokens(tokenizer: Tokenizer, geometry: Geometry) -> Tensor:
    """What the self-checks run."""
    return torch.tensor(tokenizer.encode(_TRIAL_TEXT).ids[: geometry.max_model_len // 2])


class Precomputer:
    """It needs no pool, and computes one segment at a time."""

    def __init__(self, model: Model, segment_keys: SegmentKeys) -> None:
        self._model, self._segment_keys, self._recipe = model, segment_keys, segment_keys.recipe
        self._instruction = model.tokenizer.encode(self._recipe.instruction).ids
        self._behind_lead_in: tuple[BlockTable, int] | None = None
        self._check_dtype()

    def _run_lead_in(self, room: int = SEGMENT_TOKENS) -> Work[tuple[BlockTable, int]]:
        """A cache that holds the lead-in, and its length. Each segment overwrites the slots after it."""
        tokens: list[int] = []
        if lead_in := self._recipe.lead_in.strip():
            tokenizer = self._model.tokenizer
            header = tokenizer.render_undated([{"role": "user", "content": lead_in}]).partition(lead_in)[0]
            # A word after the blank line makes it come out as the tokens that it has inside a prompt.
            tokens = tokenizer.encode(f"{header}{lead_in}\n\nA", controls=True).ids[:-1]
            tokens = tokens[: self._model.geometry.max_model_len // 4]
        cache = BlockTable.alone(self._model, len(tokens) + room + BLOCK_TOKENS)
        if tokens:
            yield from extend(self._model, cache, tokens, 0, outputs=0)
        return cache, len(tokens)

    def _check_dtype(self) -> None:
        """The self-check's part for the store. What all tokens have in common is no signal."""
        model, dtype = self._model, self._segment_keys.kv_dtype
        tokens = trial_tokens(model.tokenizer, model.geometry)
        rows = PrefillBatch(model, BlockTable.alone(model, len(tokens)), tokens, torch.arange(len(tokens)))
        for layer in range(model.geometry.layers):
            kv = rows.write(layer)
            kept = decode(from_stored(model, layer, to_stored(model, layer, kv, getattr(torch, dtype)))).float()
            signal = (kv.float() - kv.float().mean(2, keepdim=True)).norm(dim=(1, 3)).clamp(min=1e-9)
            if (lost := float(((kept - kv).norm(dim=(1, 3)) / signal).median(dim=1).values.max())) > _MOST_LOST:
                raise ModelError(
                    f"The model {model.name!r} fails its self-check: stored as {dtype}, its KV in layer {layer} loses "
                    f"{lost:.0%} of its signal. Use --kv-dtype {'float16' if dtype == 'int8' else 'float32'}."
                )
            rows.advance(layer)

    def compute(self, tokens: Sequence[int]) -> Work[SegmentKV]:
        model, shape = self._model, self._segment_keys.shape(len(tokens))
        cache, start = self._behind_lead_in = self._behind_lead_in or (yield from self._run_lead_in())
        end = start + len(tokens) + len(self._instruction)
        if end > cache.pool.longest:  # a run that could not be cut
            cache, start = yield from self._run_lead_in(end - start)
        rows = PrefillBatch(model, cache, torch.tensor([*tokens, *self._instruction]), torch.arange(start, end))
        kv, peaks = [], []
        for layer in range(shape.layers):
            kv.append(to_stored(model, layer, rows.write(layer)[:, :, : shape.tokens], shape.dtype))
            queries = rows.queries(layer)
            peaks.append(rows.attend_and_score(layer, queries[:, shape.tokens :].contiguous())[1])
            if layer < shape.layers - 1:
                rows.absorb(layer, rows.attend(layer, queries))
                yield None
        whole, scores = torch.stack(kv).cpu(), torch.stack(peaks)[:, start : start + shape.tokens].cpu()
        scores[:, :_ALWAYS_IN_DIGEST] = torch.inf
        chosen = scores.argsort(descending=True, stable=True)[:, : shape.digest_tokens].sort().values
        digests = torch.stack([layer.index_select(2, own) for layer, own in zip(whole, chosen, strict=True)])
        return SegmentKV(whole, chosen.int(), digests)
