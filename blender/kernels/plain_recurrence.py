"""Gated DeltaNet in plain torch. A chunk's tokens are solved for together, so that a GPU gets matrix products."""

import torch
from torch import Tensor
from torch.nn import functional

from blender.kernels.interface import DeltaInputs, DeltaRule, Runs

_CHUNK = 64


def recur(rule: DeltaRule, inputs: DeltaInputs, states: Tensor, first_head: int, runs: Runs) -> Tensor:
    numbers = torch.arange(first_head, first_head + rule.heads, device=states.device)
    blocks, places = runs.blocks[:, :, numbers // states.shape[1]], numbers % states.shape[1]
    qkv, taps, size = _by_head(rule, inputs.qkv.float()), _by_head(rule, rule.taps), rule.key_width * rule.value_width
    b, a = inputs.steps.float().T.chunk(2)
    betas, decays = b.sigmoid(), -rule.decay_rates[:, None] * functional.softplus(a + rule.decay_bias[:, None])
    outputs, start = [], 0
    for (source, target), end in zip(blocks, runs.ends, strict=True):
        state = states[source, places]
        matrix = state[:, :size].unflatten(1, (rule.key_width, -1))
        last = state[:, size:].unflatten(1, (-1, qkv.shape[2]))
        for rows in (slice(first, min(first + _CHUNK, end)) for first in range(start, end, _CHUNK)):
            seen = torch.cat([last, qkv[:, rows]], dim=1)
            mixed = functional.silu((seen.unfold(1, taps.shape[1], 1) * taps.mT[:, None]).sum(3))
            output, matrix = _chunk(mixed, betas[:, rows, None], decays[:, rows, None], matrix)
            last = seen[:, mixed.shape[1] :]
            outputs.append(output)
        states[target, places], start = torch.cat([matrix.flatten(1), last.flatten(1)], dim=1), end
    normed = rule.norm(torch.cat(outputs, dim=1)).transpose(0, 1).flatten(1)
    return (normed * functional.silu(inputs.gates.float())).to(inputs.gates.dtype)


def _by_head(rule: DeltaRule, qkv: Tensor) -> Tensor:
    """[rows, all channels] -> [heads, rows, a head's query, key and value]."""
    shared, values = qkv.tensor_split([2 * rule.key_heads * rule.key_width], dim=1)
    shared = shared.unflatten(1, (2, rule.key_heads, -1)).permute(2, 0, 1, 3).flatten(2)
    own = values.unflatten(1, (rule.heads, -1)).transpose(0, 1)
    return torch.cat([shared.repeat_interleave(rule.heads // rule.key_heads, dim=0), own], dim=2)


def _chunk(qkv: Tensor, betas: Tensor, decays: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """betas, decays: [heads, rows, 1], the decays as logarithms. Returns the outputs and the new matrix."""
    *shared, values = qkv.tensor_split([width := matrix.shape[1], 2 * width], dim=2)
    queries, keys = (one * (one.square().sum(2, keepdim=True) + 1e-6).rsqrt() for one in shared)
    totals = decays.cumsum(1)
    since_start, between = totals.exp(), (totals - totals.mT).clamp(max=0).exp().tril()
    wanted = betas * (values - since_start * (keys @ matrix))
    deltas = torch.linalg.solve_triangular(betas * between * (keys @ keys.mT), wanted, upper=False, unitriangular=True)
    outputs = since_start * (queries @ matrix) + between * (queries @ keys.mT) @ deltas
    return outputs * width**-0.5, since_start[:, -1:] * matrix + keys.mT * between[:, -1:] @ deltas
