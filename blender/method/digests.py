"""Which tokens stand for the stored ones in each layer, where rows do not attend to them all."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from blender.models.model import Geometry
from blender.prompt import Span
from blender.specs import BLOCK_TOKENS
from storage.kv.segment import SegmentKV

NEAR_TOKENS = 16


def digest_layers(geometry: Geometry, first: int | None) -> list[int]:
    """The layers from `first` on in which digests save work.

    A sliding window sees few tokens anyway, and from the last layer with KV on, only the prompt's last token attends.
    """
    if first is None:
        return []
    layers = (layer for layer in geometry.attending if first <= layer < geometry.cached_layers - 1)
    return [layer for layer in layers if not geometry.specs[layer].sliding_window]


def digest_masks(hits: Sequence[tuple[Span, SegmentKV]], layers: int, tokens: int) -> Tensor:
    """[layers, prompt tokens], true for the tokens in a layer's digests, as far as the prompt matches them."""
    masks = np.zeros((layers, tokens + 1), dtype=bool)
    for span, segment in hits:
        places = np.full(len(span.segment), tokens)  # the spare last column takes the unmatched ones
        np.put(places, span.indices, span.matched)
        np.put_along_axis(masks, places[segment.digest_tokens.numpy()], True, axis=1)
    return torch.from_numpy(masks[:, :tokens])


def seen_in_full(stored: Tensor, rows: Tensor) -> Tensor:
    """What recomputed rows see beside the digests: the prompt's start, their neighbourhoods and all that is not stored.

    stored and the result: [prompt tokens]. rows: their positions.
    """
    seen = ~stored
    seen[:BLOCK_TOKENS] = True
    neighbours = rows[:, None] - torch.arange(NEAR_TOKENS + 1)
    seen[neighbours.clamp(min=0)] = True
    return seen
