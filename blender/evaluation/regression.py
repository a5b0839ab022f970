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
from blender.runner import PrefillBatch
from blender.work import finish
from storage.kv.quantization import decode

_FIRST_POSITIONS = (25, 100, 250, 500)
_POSITION_STEP = 1.5
_FROM_START = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)
_FROM_END = (0, 1, 2, 4, 16)
# Neighbouring knots are drawn together as if by so many tokens, so one that no token came near follows the others.
_SMOOTHING = 2.0
_RIDGE = 0.01  # the three functions could otherwise trade any constant among them

Sums = dict[str, Tensor]
"""A prompt's part of the normal equations. gram: [vectors, vectors]. errors: as the table."""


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
    model, positions = runtime.model, torch.arange(prompt.prefix, len(prompt.tokens))
    cache, errors = BlockTable.alone(model, len(prompt.tokens)), []
    with runtime.prefiller.open_context(prompt, runtime.prefiller.look_up(prompt), Leading(), cache) as context:
        finish(context.compute_prefix())
        features = as_matrix(*interpolation(knots, prompt.spans, len(prompt.tokens)), knots.vectors)[context.stored]
        features, among_rows = features.to(model.kernels.device), context.stored[positions].nonzero()[:, 0]
        rows = PrefillBatch(model, cache, torch.tensor(prompt.tokens)[positions], positions)
        for layer in range(model.geometry.layers):
            true = rows.write(layer)[:, :, among_rows].float()
            errors.append(features.T @ (true - decode(context.stored_kv(layer))))
            if layer < model.geometry.layers - 1:
                rows.advance(layer)
    return {"gram": (features.T @ features).cpu(), "errors": torch.stack(errors).cpu()}


def solve(knots: Knots, measured: Iterable[Sums]) -> Correction:
    identity, errors = torch.eye(knots.vectors, dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    steps = torch.cat([axis.diff(dim=0) for axis in identity.split_with_sizes(list(map(len, knots.axes)))])
    gram = _SMOOTHING * steps.T @ steps + _RIDGE * identity
    for sums in measured:
        gram, errors = gram + sums["gram"], errors + sums["errors"].double()
    return pack(knots, (gram.inverse() @ errors).float())
