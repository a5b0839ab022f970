"""How attention is cut into tiles. A *line* is one head of one row; the lines of a tile share a KV head."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from blender.kernels.gpu.launching import padded, tiles_for
from blender.kernels.interface import Scoring
from blender.specs import BLOCK_TOKENS

MOST_SPLITS = 32
_SMALLEST_SIDE = 16
_SPLIT_KEYS = 256


@dataclass(frozen=True)
class Hardware:
    """The defaults are an A10's, whose shared memory is the least since Ampere."""

    processors: int = 72
    shared_bytes: int = 99 * 1024

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type != "cuda":
            return cls()
        properties: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the opt-in limit.
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin)

    def splits(self, programs: int, keys: int) -> int:
        """Into how many parts to split the keys, so that few rows still keep each processor busy."""
        return max(1, min(2 * self.processors // programs, tiles_for(keys, _SPLIT_KEYS), MOST_SPLITS))


@dataclass(frozen=True)
class Tiling:
    """All that the attention kernels are compiled for.

    Keys are read as `front` and `back` channels, both powers of two, so that 576 is not padded to 1,024.
    `scale` takes a product of query and key to a base-2 exponent. `cap` bounds that product, unless it is 0.
    """

    kv_heads: int
    group: int
    width: int
    front: int
    back: int
    value_width: int
    value_span: int
    value_is_front: bool
    scale: float
    cap: float
    lines: int
    keys: int
    warps: int
    stages: int


@cache
def tiling_for(
    hardware: Hardware,
    heads: int,
    planes: int,
    kv_heads: int,
    width: int,
    item_bytes: int,
    scoring: Scoring,
    step: bool,
) -> Tiling:
    """It depends on no length, so a model compiles each kernel once."""
    front = max(_SMALLEST_SIDE, padded(width + 1) // 2)
    back = max(_SMALLEST_SIDE, padded(width - front)) if width > front else 0
    value_span = max(_SMALLEST_SIDE, padded(scoring.value_width))
    value_is_front = planes == 1 and value_span == front
    query_bytes = (front + back) * item_bytes
    token_bytes = query_bytes + (0 if value_is_front else value_span * item_bytes)
    # Registers bound the lines, whose sums they hold. Float32 takes three products, so its tiles stay small.
    lines = _SMALLEST_SIDE if item_bytes == 4 else max(_SMALLEST_SIDE, min(128, 16384 // value_span))
    if step:
        lines = min(lines, max(_SMALLEST_SIDE, padded(heads // kv_heads)))
    keys = 32 if item_bytes == 4 else BLOCK_TOKENS
    room = hardware.shared_bytes - lines * query_bytes
    while keys > _SMALLEST_SIDE and 2 * keys * token_bytes > room:
        keys //= 2
    buffers = max(1, min(3, room // (keys * token_bytes)))
    return Tiling(
        kv_heads=kv_heads,
        group=heads // kv_heads,
        width=width,
        front=front,
        back=back,
        value_width=scoring.value_width,
        value_span=value_span,
        value_is_front=value_is_front,
        scale=scoring.scale * math.log2(math.e),
        cap=(scoring.cap or 0.0) / scoring.scale,
        lines=lines,
        keys=keys,
        warps=8 if lines * value_span >= 16384 else 4,
        # Triton shares the stages between a table's entry and its page, so each further buffer takes two.
        stages=2 * buffers - 1,
    )
