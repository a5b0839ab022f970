"""The norm before a matrix product and the gate after it. The product itself is cuBLAS's."""

import triton.language as tl
from torch import Tensor
from torch.nn import functional

from blender.kernels.gpu.launching import kernel, launch, padded, tiles_for
from blender.kernels.interface import Gate, Norm
from blender.kernels.plain import PlainLinear

_TILE = 2048


class TritonLinear(PlainLinear):
    def __call__(self, x: Tensor, *, onto: Tensor | None = None, int8: bool = False) -> Tensor:
        if self.norm:
            source = x.contiguous()
            x = source.new_empty(source.shape)
            normalize(self.norm, source, x, 1, (0, x.shape[1]))
        if onto is not None and not self.gate:
            onto.addmm_(x, self.weight.T)
            return onto if self.bias is None else onto.add_(self.bias)
        y = functional.linear(x, self.weight, self.bias)
        if self.gate:
            y = _gated(y, self.gate)
        return y if onto is None else onto.add_(y)


def normalize(norm: Norm, source: Tensor, target: Tensor, heads: int, strides: tuple[int, ...]) -> None:
    """source, target: [..., rows, features], both with these strides between heads and between rows."""
    rows, features = source.shape[-2:]
    span = padded(features)
    tile = max(1, _TILE // span)
    grid = (tiles_for(heads * rows, tile),)
    launch(_normalize, grid, source, target, norm.weight, norm.epsilon, heads, rows, *strides, features, span, tile)


def _gated(stacked: Tensor, gate: Gate) -> Tensor:
    """stacked: [rows, 2 * outputs] -> [rows, outputs]."""
    rows, outputs = stacked.shape[0], stacked.shape[1] // 2
    out = stacked.new_empty((rows, outputs))
    launch(_gate, (rows, tiles_for(outputs, _TILE)), stacked, out, outputs, gate == "gelu", _TILE)
    return out


@kernel("heads", "rows")
def _normalize(
    source: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    features: tl.constexpr,
    span: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    lines, channels = tl.program_id(0) * tile + tl.arange(0, tile)[:, None], tl.arange(0, span)[None, :]
    offsets = (lines % heads).to(tl.int64) * head_stride + (lines // heads).to(tl.int64) * row_stride + channels
    inside = (lines < heads * rows) & (channels < features)
    x = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / features + epsilon)
    tl.store(target + offsets, x * tl.load(weight + channels, channels < features).to(tl.float32), inside)


@kernel()
def _gate(stacked: tl.tensor, out: tl.tensor, outputs: tl.constexpr, gelu: tl.constexpr, tile: tl.constexpr) -> None:
    start, channels = tl.program_id(0).to(tl.int64) * outputs, tl.program_id(1) * tile + tl.arange(0, tile)
    inside = channels < outputs
    gate = tl.load(stacked + 2 * start + channels, inside).to(tl.float32)
    up = tl.load(stacked + 2 * start + outputs + channels, inside).to(tl.float32)
    # GELU's (1 + tanh(y)) / 2 is sigmoid(2y), and the constant is 2 * sqrt(2 / pi).
    inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if gelu else gate
    tl.store(out + start + channels, gate * tl.sigmoid(inner) * up, inside)
