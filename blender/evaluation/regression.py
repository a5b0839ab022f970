"""Fits the correction: least squares of true less stored KV, for all layers and channels at once."""

from collections.abc import Iterable

import safetensors.torch
import torch
from torch import Tensor

from blender.engine.runtime import Runtime
from blender.kvcache.block_table import BlockTable
from blender.method.correction import as_matrix, interpolation, pack
from blender.method.selectors import Leading
from blender.profile import Correction, Knots
from blender.prompt import Prompt
from blender.runner import observe_kv
from storage.kv.quantization import decode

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
    position = [knot for knot in _FIRST_POSITIONS if knot * _POSITION_STEP <= tokens]
    while position and (knot := round(position[-1] * _POSITION_STEP, -1)) * _POSITION_STEP**0.5 <= tokens:
        position.append(int(knot))
    return Knots(position=(*position, tokens), from_start=_FROM_START, from_end=_FROM_END)


def measure(runtime: Runtime, prompt: Prompt, knots: Knots) -> Sums:
    """Runs an exact prefill beside the prompt's stored KV."""
    cache, sums = BlockTable.alone(runtime.model, len(prompt.tokens)), Sums()
    with runtime.prefiller.open_context(prompt, runtime.planner.look_up(prompt), Leading(), cache) as context:
        features = as_matrix(*interpolation(knots, prompt.spans, len(prompt.tokens)), knots.vectors)[context.stored]
        features, stored = features.to(cache.pool.device), context.stored.nonzero()[:, 0]

        def add(layer: int, true: Tensor) -> None:
            sums[str(layer)] = (features.T @ (true[:, :, stored].float() - decode(context.stored_kv(layer)))).cpu()

        observe_kv(runtime.model, torch.tensor(prompt.tokens), add)
    return sums | {"gram": (features.T @ features).cpu()}


def solve(knots: Knots, measured: Iterable[Sums]) -> Correction:
    identity, totals = torch.eye(knots.vectors, dtype=torch.float64), Sums()
    steps = torch.cat([axis.diff(dim=0) for axis in identity.split_with_sizes(list(map(len, knots.axes)))])
    for sums in measured:
        totals = {name: totals.get(name, 0) + part.double() for name, part in sums.items()}
    inverse = (totals.pop("gram") + _SMOOTHING * steps.T @ steps + _RIDGE * identity).inverse()
    return pack(knots, ((inverse @ totals[layer]).float() for layer in sorted(totals, key=int)))
