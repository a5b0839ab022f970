"""SmolLM3, some of whose layers have no rotation."""

from typing import Any

from blender.kernels.interface import Rotation
from blender.models.families.llama import Llama


class SmolLM3(Llama):
    model_types = ("smollm3",)

    def rotation(self, attention: Any) -> Rotation | None:
        return self.rotary_tables() if attention.use_rope else None
