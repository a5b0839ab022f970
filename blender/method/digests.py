"""A request's digests, brought to the device at once, so that no layer of the probe waits for a copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from blender.prompt import Span
from storage.kv.segment import SegmentKV


@dataclass(frozen=True)
class Digest:
    """One layer's.

    kv: [planes, kv_heads, tokens, width], as stored. among_stored: [tokens], which of the stored tokens each is.
    left_out: [prompt tokens], true for the other stored tokens.
    """

    kv: Tensor
    among_stored: Tensor
    left_out: Tensor


def gather_digests(hits: Sequence[tuple[Span, SegmentKV]], stored: Tensor, device: torch.device) -> dict[int, Digest]:
    """stored: [prompt tokens]. A digest's token that the prompt does not match is dropped."""
    parts = []
    for span, segment in hits:
        places = np.full(len(span.segment), -1)
        np.put(places, span.indices, span.matched)
        parts.append(torch.from_numpy(places)[segment.digest_tokens.long()])
    positions = torch.cat(parts, dim=1)
    layers, columns = (positions >= 0).nonzero().unbind(1)
    kept, counts = positions[layers, columns], (positions >= 0).sum(1).tolist()
    left_out = stored.repeat(len(positions), 1).index_put_((layers, kept), torch.tensor(False)).to(device)
    on_device = [replace(segment, digest_kv=segment.digest_kv.to(device)) for _, segment in hits]
    taken, among_stored = (part.to(device).split(counts) for part in (columns, stored.cumsum(0)[kept] - 1))

    def digest(layer: int) -> Digest:
        kv = torch.cat([segment.digest(layer) for segment in on_device], dim=2)
        return Digest(kv.index_select(2, taken[layer]), among_stored[layer], left_out[layer])

    return {layer: digest(layer) for layer, own in enumerate(hits[0][1].shape.digests) if own.end > own.start}
