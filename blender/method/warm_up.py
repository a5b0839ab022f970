"""Places a few tokens in every way that a request will, so that on a GPU no request waits for a kernel to compile."""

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


def warm_up(pool: Pool, profile: Profile, form: StoredForm) -> None:
    positions = torch.arange(_TOKENS)
    corrected = 2 * len(profile.correction.knots.axes) if profile.correction else 0

    class EveryWay(PrefillRows):
        def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
            if kv is not None:
                stored = form.encode(layer, kv)
                for terms in {0, corrected, corrected + profile.shift}:
                    weights = torch.zeros(_TOKENS, terms, device=pool.device)
                    shift = Shift(kv.float().contiguous(), weights.long(), weights) if terms else None
                    form.place(cache, layer, stored, self.slot_mapping, shift)
            turned, key_mask = self.rotated(layer, queries), torch.zeros(_TOKENS, dtype=torch.bool, device=pool.device)
            self.attention(layer, turned, key_mask)
            self.scored_attention(layer, turned, key_mask)
            return super().attend(layer, queries, kv)

    with BlockTable(pool) as cache:
        finish(Runner().run(EveryWay(cache, positions, positions)))
