"""Stops a model that would be silently wrong: KV that is computed at one place and moved must be transformers' own."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from blender.checkpoint.assembly import rotary_order
from blender.errors import ModelError
from blender.kvcache.block_table import BlockTable
from blender.model.model import Model
from blender.runner import PrefillBatch

_TEXT = "The ferry leaves the north pier at six, unless fog closes the harbour."
_LAYERS = 8  # every family has shown all its kinds of layer by then
_TOLERANCE = 0.15  # rounding to 16 bits stays under a third of this, and a wrong rotation gives several times as much


def check_against_source(model: Model, decoder: Any) -> None:
    tokens = torch.tensor(model.tokenizer.encode(_TEXT).ids[: model.geometry.max_model_len // 2])
    near, layers = torch.arange(len(tokens)), min(_LAYERS, model.geometry.layers)
    far = near + model.geometry.max_model_len - len(tokens)
    moved = BlockTable.alone(model, len(tokens))
    rows, slot_mapping = (
        PrefillBatch(model, BlockTable.alone(model, len(tokens)), tokens, near),
        moved.slot_mapping(near),
    )
    for layer, expected in enumerate(_source_kv(decoder, tokens, far, layers)):
        moved.store_kv(layer, rows.write(layer), replace(slot_mapping, positions=far.to(slot_mapping.positions.device)))
        rows.advance(layer)
        found = moved.read(layer, len(tokens)).float().cpu()
        # The median leaves out a token whose choice of experts was tipped by rounding.
        errors = ((found - expected).norm(dim=(1, 3)) / expected.norm(dim=(1, 3)).clamp(min=1e-9)).median(dim=1).values
        if not errors.max() < _TOLERANCE:
            raise ModelError(
                f"The model {model.name!r} fails its self-check: in layer {layer}, moved KV is {errors.max():.0%} off "
                "what transformers computes in that place. Its answers would be wrong."
            )


def _source_kv(decoder: Any, tokens: Tensor, positions: Tensor, layers: int) -> list[Tensor]:
    """Per layer, [planes, kv_heads, tokens, width]."""
    cache, whole, device = transformers.DynamicCache(), decoder.layers, decoder.embed_tokens.weight.device
    decoder.layers = whole[:layers]
    try:
        decoder(tokens[None].to(device), position_ids=positions[None].to(device), cache=cache, use_cache=True)
    finally:
        decoder.layers = whole
    pairs = [(layer.keys.float().cpu(), layer.values.float().cpu()) for layer in cache.layers]
    if not hasattr(decoder.config, "kv_lora_rank"):
        return [torch.cat(pair) for pair in pairs]
    # DeepSeek-V3 reorders its rotary channels as we do, and V2 does not.
    order = rotary_order(decoder.config) if decoder.config.model_type == "deepseek_v2" else slice(None)
    return [torch.cat([latent, rotary[..., order]], dim=3) for latent, rotary in pairs]
