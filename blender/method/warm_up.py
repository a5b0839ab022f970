"""Spares the first request its waits: for the pool's memory, and on a GPU for the kernels to compile.

For the second, a few tokens are placed in every way that a request will.
"""

import torch
from torch import Tensor

from blender.kernels.interface import Shift
from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import Pool
from blender.kvcache.stored_form import StoredForm
from blender.profile import Profile
from blender.runner import PrefillRows, Runner
from blender.work import finish

_TOKENS = 4
_READY_BYTES = 256 << 20  # of the pool. Faulting memory in takes longer than reading a saved prefix into it.


def warm_up(pool: Pool, profile: Profile, form: StoredForm) -> None:
    config = pool.config
    longest_sequence = config.blocks_to_hold(config.model.geometry.max_model_len)
    pool.fault_in(min(_READY_BYTES // config.block_bytes, longest_sequence))
    positions = torch.arange(_TOKENS)
    # A kernel is compiled for each number of vectors that are added to a token: none, the correction's, and the shift.
    correction_terms = 2 * len(profile.correction.knots.axes) if profile.correction else 0
    term_counts = {0, correction_terms}
    if profile.shift:
        term_counts.add(correction_terms + 1)

    class EveryWay(PrefillRows):
        def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
            if kv is not None:
                stored = form.encode(layer, kv)
                for terms in term_counts:
                    weights = torch.zeros(_TOKENS, terms, device=pool.device)
                    shift = Shift(kv.float().contiguous(), weights.long(), weights) if terms else None
                    form.place(cache, layer, stored, self.slot_mapping, shift)
            rotated = self.rotated(layer, queries)
            key_mask = torch.zeros(_TOKENS, dtype=torch.bool, device=pool.device)
            self.attention(layer, rotated, key_mask)
            self.scored_attention(layer, rotated, key_mask)
            return super().attend(layer, queries, kv)

    with BlockTable(pool) as cache:
        finish(Runner().run(EveryWay(cache, positions, positions)))
