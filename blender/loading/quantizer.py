"""Rounds a matrix to a form. It needs no calibration text, so the result depends on the weights alone."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from blender.forms import GROUP, Form
from blender.kernels.blocks import Blocks, in_runs

_STRETCHES = (-0.4, 0.2, 0.8)  # levels that are added to a block's range, each as a start for a least-squares fit
_TINY = 1e-12
_LEAST_UNIT = 2**-24  # of float16


def quantize(weight: Tensor, form: Form) -> Blocks:
    outputs, inputs = weight.shape
    return in_runs(outputs, inputs, lambda rows: _quantize(weight[rows].cpu(), form))


def _quantize(weight: Tensor, form: Form) -> Blocks:
    inputs = weight.shape[1]
    top = (1 << form.bits) - 1  # the highest level
    x = pad(weight.float(), (0, -inputs % form.block)).unflatten(1, (-1, form.block))
    ranges = _with_minimums(x, top) if form.minimums else _symmetric(x, top)
    if form.nested:
        groups = ranges.unflatten(1, (-1, GROUP // form.block))
        units = (groups.abs().amax(2) / 127).clamp_(min=_LEAST_UNIT).half()
        factors = (groups / units[:, :, None]).round_().clamp_(-127, 127).flatten(1, 2).to(torch.int8)
        blocks = Blocks(form, inputs, x, units, factors)
    else:
        blocks = Blocks(form, inputs, x, ranges.half())
    scales, minimums = blocks.ranges()
    levels = (x + minimums).mul_(_inverse(scales)).round_().clamp_(0, top)
    return replace(blocks, levels=levels.to(torch.int16).to(torch.uint8))


def _inverse(x: Tensor) -> Tensor:
    return x.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(2, keepdim=True)


def _best(fits: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Of some ranges, each with how much of its block's square it explains."""
    ranges, explained = fits[0]
    for other, more in fits[1:]:
        ranges = torch.where(more > explained, other, ranges)
        explained = explained.maximum(more)
    return ranges


def _symmetric(x: Tensor, top: int) -> Tensor:
    """x: [outputs, blocks, block] -> scales: [outputs, blocks, 1]. The largest weight gets the spare lowest level."""
    low = x.amin(2, keepdim=True)
    high = x.amax(2, keepdim=True)
    peak = torch.where(high > -low, high, low)
    half = (top + 1) // 2
    if top == 255:
        return peak / -half
    fits = []
    for stretch in _STRETCHES:
        levels = (x * (_inverse(peak) * -(half + stretch / 2))).round_().clamp_(-half, half - 1)
        dots = _dots(x, levels)
        scales = dots / _dots(levels, levels).clamp_(min=_TINY)
        fits.append((scales, scales * dots))
    return _best(fits)


def _with_minimums(x: Tensor, top: int) -> Tensor:
    """-> scales and minimums: [outputs, blocks, 2]."""
    low = x.amin(2, keepdim=True)
    high = x.amax(2, keepdim=True)
    mean = x.mean(2, keepdim=True)
    centred = x - mean
    spread = (x - (low + high) / 2).mul_(_inverse(high - low))  # from -0.5 to 0.5
    fits = []
    for stretch in _STRETCHES:
        levels = (spread * (top + stretch)).add_(top / 2).round_().clamp_(0, top)
        middle = levels.mean(2, keepdim=True)
        variance = _dots(levels, levels) - x.shape[2] * middle.square()
        dots = _dots(centred, levels)
        scales = dots / variance.clamp_(min=_TINY)
        fits.append((torch.cat([scales, scales * middle - mean], dim=2), scales * dots))
    return _best(fits)
