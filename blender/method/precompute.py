"""KVCOMPUTE: a segment's KV and digests, computed behind the lead-in."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from importlib import resources

import torch
from torch import Tensor

from blender.kvcache.block_table import KVCache
from blender.model.model import Geometry, Model
from blender.runner import Pulse, Rows, extend, no_pulse
from blender.settings import KVDtype
from blender.specs import BLOCK_TOKENS
from storage.keys import Scope, segment_key
from storage.kv.quantization import encode, stored_width
from storage.kv.segment import SegmentKV, SegmentShape

SEGMENT_TOKENS = 512
_ALWAYS_IN_DIGEST = 4


def _default_lead_in() -> str:
    return resources.files("blender").joinpath("texts/lead-in.txt").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Recipe:
    """How segments are precomputed. All of it goes into their keys."""

    lead_in: str = field(default_factory=_default_lead_in)
    """Opens a user's message ahead of the segment. If empty, the segment stands alone, without the chat template."""
    instruction: str = "\n\nRepeat the previous text exactly."
    digest_share: float = 0.1
    version: int = 1


class Addresses:
    """The key and the shape of a segment under one model, recipe and dtype. Any thread may ask."""

    def __init__(self, fingerprint: str, geometry: Geometry, recipe: Recipe, kv_dtype: KVDtype) -> None:
        self._fingerprint, self._geometry, self.recipe, self.kv_dtype = fingerprint, geometry, recipe, kv_dtype
        self._recipe_hash = hashlib.sha256(repr(astuple(recipe)).encode()).hexdigest()

    def key(self, scope: Scope, tokens: Sequence[int]) -> str:
        return segment_key(self._fingerprint, self._recipe_hash, self.kv_dtype, scope, tokens)

    def shape(self, tokens: int) -> SegmentShape:
        geometry, spec, dtype = self._geometry, self._geometry.specs[0], getattr(torch, self.kv_dtype)
        digest = math.ceil(round(self.recipe.digest_share * tokens, 6))
        return SegmentShape(geometry.layers, spec.planes, spec.kv_heads, tokens, digest, spec.width, dtype)


class Precomputer:
    def __init__(self, model: Model, addresses: Addresses) -> None:
        self._model, self._addresses, self._recipe = model, addresses, addresses.recipe
        self._instruction = model.tokenizer.encode(self._recipe.instruction).ids
        self._behind_lead_in: tuple[KVCache, int] | None = None

    def _run_lead_in(self, pulse: Pulse, room: int = SEGMENT_TOKENS) -> tuple[KVCache, int]:
        """A cache that holds the lead-in, and its length. Each segment overwrites the slots after it."""
        tokens: list[int] = []
        if lead_in := self._recipe.lead_in.strip():
            tokenizer = self._model.tokenizer
            opening = tokenizer.render_undated([{"role": "user", "content": lead_in}]).partition(lead_in)[0]
            # A word after the blank line makes it come out as the tokens that it has inside a prompt.
            tokens = tokenizer.encode(f"{opening}{lead_in}\n\nA", controls=True).ids[:-1]
            tokens = tokens[: self._model.geometry.window // 4]
        cache = KVCache.alone(self._model, len(tokens) + room + BLOCK_TOKENS)
        if tokens:
            extend(self._model, cache, tokens, 0, pulse, outputs=0)
        return cache, len(tokens)

    def _encoded(self, kv: Tensor, dtype: torch.dtype) -> Tensor:
        """For int8 the kernels take one pass where `encode` takes six."""
        if dtype != torch.int8:
            return encode(kv, dtype)
        encoded = kv.new_empty((*kv.shape[:-1], stored_width(kv.shape[-1], dtype)), dtype=dtype)
        self._model.kernels.place(kv, encoded[None], torch.arange(kv.shape[2], device=kv.device))
        return encoded

    def compute(self, tokens: Sequence[int], pulse: Pulse = no_pulse) -> SegmentKV:
        model, shape = self._model, self._addresses.shape(len(tokens))
        cache, start = self._behind_lead_in = self._behind_lead_in or self._run_lead_in(pulse)
        end = start + len(tokens) + len(self._instruction)
        if end > cache.pool.longest:  # a run that could not be cut
            cache, start = self._run_lead_in(pulse, end - start)
        rows = Rows(model, cache, torch.tensor([*tokens, *self._instruction]), torch.arange(start, end), pulse)
        kv, peaks = [], []
        for layer in range(shape.layers):
            kv.append(self._encoded(rows.write(layer)[:, :, : shape.tokens], shape.dtype))
            queries = rows.queries(layer)
            peaks.append(rows.attend_and_score(layer, queries[:, shape.tokens :].contiguous())[1])
            if layer < shape.layers - 1:
                rows.absorb(layer, rows.attend(layer, queries))
        whole, scores = torch.stack(kv).cpu(), torch.stack(peaks)[:, start : start + shape.tokens].cpu()
        scores[:, :_ALWAYS_IN_DIGEST] = torch.inf
        chosen = scores.argsort(descending=True, stable=True)[:, : shape.digest_tokens].sort().values
        digests = torch.stack([layer.index_select(2, own) for layer, own in zip(whole, chosen, strict=True)])
        return SegmentKV(whole, chosen.int(), digests)
