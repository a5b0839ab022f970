"""Stops a model that would be silently wrong: KV that is computed at one place and moved must be transformers' own."""

from dataclasses import replace
from functools import partial

import torch
import transformers
from torch import Tensor

from blender.errors import ModelError
from blender.kernels.blocks import widen
from blender.kvcache.block_table import BlockTable
from blender.loading.weights import Weights
from blender.method.forms import trial_tokens
from blender.models.model import Geometry, Model
from blender.runner import observe_kv
from blender.tokenizer.tokenizer import Tokenizer

_LAYERS = 8  # every family has shown all its kinds of layer by then
_TOLERANCE = 0.15  # rounding to 16 bits stays under a third of this, and a wrong rotation gives several times as much


def _trial(tokenizer: Tokenizer, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Some tokens, and positions for them at the end of the window."""
    end = min(geometry.max_model_len, geometry.scaled_from or geometry.max_model_len)
    tokens = trial_tokens(tokenizer, geometry)[: end // 2]
    return tokens, torch.arange(end - len(tokens), end)


def check_against_source(model: Model, source: dict[int, Tensor]) -> None:
    """`source` is from `source_kv`."""
    tokens, far = _trial(model.tokenizer, model.geometry)
    moved = BlockTable.alone(model, len(tokens))
    slot_mapping = replace(moved.slot_mapping(torch.arange(len(tokens))), positions=far.to(model.kernels.device))
    observe_kv(model, tokens, lambda layer, kv: moved.store_kv(layer, kv, slot_mapping))
    for layer, expected in source.items():
        found = moved.read(layer, len(tokens)).float().cpu()
        # The median leaves out a token whose choice of experts was tipped by rounding.
        errors = ((found - expected).norm(dim=(1, 3)) / expected.norm(dim=(1, 3)).clamp(min=1e-9)).median(dim=1).values
        if not errors.max() < _TOLERANCE:
            raise ModelError(
                f"The model {model.name!r} fails its self-check: in layer {layer}, moved KV is {errors.max():.0%} off "
                "what transformers computes in that place. Its answers would be wrong."
            )


def source_kv(weights: Weights, tokenizer: Tokenizer, geometry: Geometry) -> dict[int, Tensor]:
    """What transformers computes on the weights as they are kept. By layer, [planes, kv_heads, tokens, width]."""
    decoder = weights.source.get_decoder()
    device = decoder.norm.weight.device
    tokens, positions = _trial(tokenizer, geometry)
    # Without a config, it keeps what has left a sliding window.
    cache = transformers.DynamicCache(config=decoder.config if geometry.is_hybrid else None)
    table = decoder.embed_tokens
    state = widen(weights.ahead(table.weight)[tokens]).to(device, table.weight.dtype)
    state *= getattr(table, "scalar_embed_scale", 1.0)
    inputs = {"inputs_embeds": state[None], **weights.family.stock_inputs(weights, tokens[None].to(device))}
    all_layers = decoder.layers
    decoder.layers = all_layers[:_LAYERS]
    try:
        with weights.in_source(decoder.layers):
            decoder(**inputs, position_ids=positions[None].to(device), cache=cache, use_cache=True)
    finally:
        decoder.layers = all_layers
    stock_kv = partial(weights.family.stock_kv, decoder.config)
    layers = {layer: own for layer, own in enumerate(cache.layers[:_LAYERS]) if layer in geometry.attending}
    return {layer: stock_kv(own.keys.float().cpu(), own.values.float().cpu()) for layer, own in layers.items()}
