"""The correction by position: the part of stored KV's error that follows from where a token stands.

It is a sum of three piecewise linear functions, of the token's position in the prompt and of its distance from each end
of its segment. Each has a vector at every knot, and is constant outside of its knots.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from blender.errors import ModelError
from blender.models.model import Geometry
from blender.profile import Correction, Knots
from blender.prompt import Span
from storage.kv.quantization import decode, encode, stored_width


def interpolation(knots: Knots, spans: Sequence[Span], tokens: int) -> tuple[Tensor, Tensor]:
    """Which of the table's vectors each of a prompt's tokens gets, and their weights: [tokens, 6] each.

    On each of the three axes a token gets the knot below it and the knot above it.
    """
    from_start, from_end = np.zeros((2, tokens))
    for span in spans:
        positions, in_segment = np.array([span.matched, span.indices], dtype=np.int64)
        from_start[positions] = in_segment
        from_end[positions] = len(span.segment) - 1 - in_segment
    indices = []
    weights = []
    first_vector = 0  # of the axis, in the table
    for axis, distances in zip(knots.axes, (np.arange(tokens), from_start, from_end), strict=True):
        knot = np.interp(np.log1p(distances), np.log1p(axis), np.arange(len(axis)))  # 1.5 is halfway from 1 to 2
        indices += [first_vector + np.floor(knot), first_vector + np.ceil(knot)]
        weights += [1 - knot % 1, knot % 1]
        first_vector += len(axis)
    return torch.from_numpy(np.stack(indices, axis=1)).long(), torch.from_numpy(np.stack(weights, axis=1)).float()


def as_matrix(indices: Tensor, weights: Tensor, vectors: int) -> Tensor:
    """indices, weights: [tokens, terms] -> [tokens, vectors]."""
    return weights.new_zeros(len(weights), vectors).scatter_add_(1, indices, weights)


def pack(knots: Knots, tables: Iterable[Tensor]) -> Correction:
    """tables: [planes, kv_heads, vectors, width], for each layer that has KV of its own."""
    encoded = (encode(table.cpu(), torch.int8).numpy().tobytes() for table in tables)
    return Correction(knots=knots, table=b"".join(encoded))


@lru_cache(maxsize=2)
def unpack(correction: Correction, geometry: Geometry, device: torch.device) -> dict[int, Tensor]:
    """The tables that `pack` was given, by layer, in float32. Keys are free of position."""
    shapes = {
        layer: (spec.planes, spec.kv_heads, correction.knots.vectors, stored_width(spec.width, torch.int8))
        for layer, spec in enumerate(geometry.specs)
        if spec.has_kv
    }
    sizes = [math.prod(shape) for shape in shapes.values()]
    if len(correction.table) != sum(sizes):
        raise ModelError("The profile's correction does not fit its knots and the model. Calibrate again.")
    parts = torch.frombuffer(bytearray(correction.table), dtype=torch.int8).split(sizes)
    tables = {layer: decode(part.view(shape)) for (layer, shape), part in zip(shapes.items(), parts, strict=True)}
    if not all(table.isfinite().all() for table in tables.values()):
        raise ModelError("The profile's correction is damaged. Calibrate again.")
    return {layer: table.to(device) for layer, table in tables.items()}
