"""Places a few tokens in every way that a request will, so that on a GPU no request waits for a kernel to compile."""

import torch

from blender.kernels.interface import Shift
from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import Pool
from blender.kvcache.stored_form import from_stored, to_stored
from blender.profile import Profile
from blender.runner import PrefillBatch

_TOKENS = 4


def warm_up(pool: Pool, profile: Profile, kv_dtype: torch.dtype) -> None:
    model, positions = pool.config.model, torch.arange(_TOKENS)
    corrected = 2 * len(profile.correction.knots.axes) if profile.correction else 0
    kinds = {(layer.rotation is None, layer.key_bias is None): number for number, layer in enumerate(model.layers)}
    with BlockTable(pool) as cache:
        rows = PrefillBatch(model, cache, positions, positions)
        for layer in kinds.values():
            stored = from_stored(model, layer, to_stored(model, layer, kv := rows.write(layer), kv_dtype))
            for terms in {0, corrected, corrected + profile.shift}:
                weights = torch.zeros(_TOKENS, terms, device=kv.device)
                shift = Shift(kv.float().contiguous(), weights.long(), weights) if terms else None
                cache.store_kv(layer, stored, rows.slot_mapping, shift)
            for key_mask in (None, torch.zeros(_TOKENS, dtype=torch.bool)):
                rows.attend(layer, rows.queries(layer), key_mask)
            rows.attend_and_score(layer, rows.queries(layer), key_mask)
