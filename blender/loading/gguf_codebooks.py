"""The GGUF types below four bits whose levels are in a codebook, or are ternary digits.

The gguf package decodes their weights, and a weight over its block's scale is its level.
"""

from collections.abc import Callable

import gguf
import torch
from torch import Tensor

from blender.forms import GROUP
from blender.gguf.file import HELD_AS

Scales = tuple[Tensor, Tensor]
"""Units: [groups, 1] in float32, and factors: [groups, the file's blocks in a group]. A group is a row of bytes."""

# These types' levels are 8, 25 and 43 for each 16 weights, which no form holds. They become 6, 18 and 31.
_INTO_SIX_BITS = 43 / 31


def decode(kind: str, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """raw: [groups, bytes] -> the levels, units and factors of the form that the type is held as."""
    form = HELD_AS[kind]
    units, factors = SCALES[kind](raw)
    factors = factors.repeat_interleave(GROUP // form.block // factors.shape[1], dim=1).to(torch.int8)
    weights = torch.from_numpy(gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType[kind]))
    levels = weights.view(len(raw), -1, form.block) / (units * factors)[..., None]
    levels = levels.nan_to_num_().round_().add_(1 << form.bits - 1)  # a unit of 0 gives no number
    return levels.to(torch.uint8), units.half(), factors


def _unit(pair: Tensor) -> Tensor:
    return pair.contiguous().view(torch.float16).float()


def _odd(fields: Tensor) -> Tensor:
    return 2 * fields + 1


def _nibbles(raw: Tensor) -> Tensor:
    return torch.stack([raw & 15, raw >> 4], dim=2).flatten(1)


def _iq2_with_small_blocks(raw: Tensor) -> Scales:
    return _unit(raw[:, :2]) / 8 * _INTO_SIX_BITS, _odd(_nibbles(raw[:, -8:]))


def _iq1_m(raw: Tensor) -> Scales:
    """Its last four words each have four factors, and then a quarter of the unit."""
    words = raw[:, -8:].contiguous().view(torch.int16).int()
    quarters = (words >> 12 & 15).to(torch.uint8)
    unit = _unit(quarters[:, ::2] | quarters[:, 1::2] << 4)
    fields = torch.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], dim=2)
    return unit / 8, _odd(fields.flatten(1))


def _ternary(raw: Tensor) -> Scales:
    return _unit(raw[:, -2:]), torch.ones(len(raw), 1)


SCALES: dict[str, Callable[[Tensor], Scales]] = {
    "IQ3_S": lambda raw: (_unit(raw[:, :2]), _odd(_nibbles(raw[:, -4:]))),
    "IQ3_XXS": lambda raw: (_unit(raw[:, :2]) / 2, _odd(raw[:, 69::4] >> 4)),
    "IQ2_S": _iq2_with_small_blocks,
    "IQ2_XS": _iq2_with_small_blocks,
    "IQ2_XXS": lambda raw: (_unit(raw[:, :2]) / 8, _odd(raw[:, 9::8] >> 4)),
    "IQ1_M": _iq1_m,
    "IQ1_S": lambda raw: (_unit(raw[:, :2]) / 8, _odd(raw[:, 35::2] >> 4 & 7)),
    "TQ1_0": _ternary,
    "TQ2_0": _ternary,
}
