"""The forms that quantised weights take, and which matrix gets which. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Literal

from blender.settings import Quantization

GROUP = 256
"""Nested scales share a unit over so many of a row's weights."""

Role = Literal["head", "values", "down", "other"]


@dataclass(frozen=True)
class Form:
    """A row is cut into blocks, in each of which a weight is `scale * level - minimum`.

    Without `minimums`, the middle level stands for 0. If `nested`, a block's scale and minimum are int8 multiples of
    their group's float16 units. If not, each block has units of its own.
    """

    bits: int
    minimums: bool = False
    nested: bool = False

    @property
    def block(self) -> int:
        return 16 if self.bits == 6 else 32

    def row_bytes(self, inputs: int) -> int:
        blocks = -(-inputs // self.block)
        scales = blocks + 2 * inputs // GROUP if self.nested else 2 * blocks
        return blocks * self.block * self.bits // 8 + scales * (1 + self.minimums)


def form_for(quantization: Quantization, role: Role, inputs: int, layer: int, layers: int) -> Form:
    """int4 spends its bits where Q4_K_M does. Stored KV depends on this, so a change needs a new fingerprint.

    Errors cost most in the head, and in the values and the down projection at either end of the model and in every
    third layer between. Rows that are no whole groups are found in small models, which lose the most at 4 bits.
    """
    ends = layers // 8
    chosen = not ends <= layer < 7 * layers // 8 or (layer - ends) % 3 == 2
    sensitive = role == "head" or (chosen and role != "other")
    if quantization == "int8" or (sensitive and inputs % GROUP):
        return Form(8)
    if inputs % GROUP:
        return Form(5)
    return Form(6, nested=True) if sensitive else Form(4, minimums=True, nested=True)
