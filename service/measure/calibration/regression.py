"""Fits the correction: least squares of true less stored KV, for all layers and channels at once."""

from functools import partial

import safetensors.torch
import torch
from torch import Tensor

from blender.engine.runtime import Runtime
from blender.kvcache.block_table import BlockTable
from blender.method.correction import as_matrix, interpolation, pack
from blender.profile import Correction, Knots
from blender.prompt import Prompt
from blender.runner import SPARE_ROWS, ObservedRows, Runner
from blender.work import Work

_FIRST_POSITIONS = (25, 100, 250, 500)
_POSITION_STEP = 1.5
_FROM_START = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)
_FROM_END = (0, 1, 2, 4, 16)
# Neighbouring knots are drawn together as if by so many tokens, so one that no token came near follows the others.
_SMOOTHING = 2.0
_RIDGE = 0.01  # the three functions could otherwise trade any constant among them

Sums = dict[str, Tensor]
"""A prompt's part of the normal equations. gram: [vectors, vectors]. By a layer's number: as its table."""


def serialize(sums: Sums) -> bytes:
    return safetensors.torch.save(sums)


def deserialize(content: bytes) -> Sums:
    return safetensors.torch.load(content)


def knots_up_to(tokens: int) -> Knots:
    """Positions lie ever further apart, and the last is `tokens`. None comes within half a step of that."""
    position = [knot for knot in _FIRST_POSITIONS if knot * _POSITION_STEP <= tokens]
    while position:
        knot = round(position[-1] * _POSITION_STEP, -1)
        if knot * _POSITION_STEP**0.5 > tokens:
            break
        position.append(int(knot))
    return Knots(position=(*position, tokens), from_start=_FROM_START, from_end=_FROM_END)


def measure(runtime: Runtime, prompt: Prompt, knots: Knots) -> Work[Sums]:
    """Runs an exact prefill beside the prompt's stored KV."""
    specs = runtime.model.geometry.specs
    device = runtime.pool.device
    length = len(prompt.tokens)
    sums = {  # made at once, or they would lie between the temporaries and keep their memory from being used again
        layer: torch.zeros(spec.planes, spec.kv_heads, knots.vectors, spec.width, device=device)
        for layer, spec in enumerate(specs)
        if spec.has_kv
    }

    def add(features: Tensor, layer: int, kv: Tensor) -> None:
        sums[layer] += features.T @ kv.float()

    with BlockTable(runtime.pool) as cache:
        cache.reserve(0, length)
        with runtime.prefiller.open_context(prompt, runtime.planner.look_up(prompt), cache) as context:
            features = as_matrix(*interpolation(knots, prompt.spans, length), knots.vectors) * context.stored[:, None]
            features = features.to(device)
            for start in range(0, length, SPARE_ROWS):
                rows = slice(start, start + SPARE_ROWS)
                yield from Runner().run(ObservedRows(cache, context.tokens[rows], start, partial(add, features[rows])))
            features = features[context.stored]
            for layer in sums:
                yield context.pending(layer)
                add(-features, layer, context.form.decode(layer, context.stored_kv(layer)))
    by_layer = {str(layer): total.cpu() for layer, total in sums.items()}
    return by_layer | {"gram": (features.T @ features).cpu()}


def add_up(first: Sums, second: Sums) -> Sums:
    return {name: first.get(name, 0) + part.double() for name, part in second.items()}


def solve(knots: Knots, totals: Sums) -> Correction:
    """Solves the normal equations, with a penalty on the steps between neighbouring knots."""
    identity = torch.eye(knots.vectors, dtype=torch.float64)
    steps = torch.cat([axis.diff(dim=0) for axis in identity.split_with_sizes(list(map(len, knots.axes)))])
    inverse = (totals["gram"].double() + _SMOOTHING * steps.T @ steps + _RIDGE * identity).inverse()
    layers = sorted(totals.keys() - {"gram"}, key=int)
    return pack(knots, ((inverse @ totals[layer].double()).float() for layer in layers))
